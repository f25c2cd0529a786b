"""NCCL: what it refuses, the stream on which a group's collectives run, and when it opens a link."""

import functools

import torch
import torch.distributed as dist

from helpers.strict import frames, memory, operators, report
from helpers.strict.streams import Stream, current_stream

# The methods of a process group that write their first argument, and only read any other.
_WRITING = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "recv", "gather", "scatter", "alltoall"),
    *("allgather", "_allgather_base", "all_gather_single", "all_gather_single_coalesced"),
    *("allgather_into_tensor_coalesced", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("alltoall_base", "all_to_all_single"),
)
_LACKING_DTYPES = (torch.int16, torch.uint16, torch.float8_e8m0fnu)


class _GroupStream(Stream):
    keeps_tensors_alive = True


class _Work:
    """A collective under way. To wait for it holds back the current stream, and not the host."""

    def __init__(self, work, clock):
        self._work, self._clock = work, clock

    def wait(self, *args):
        current_stream().follow(self._clock)
        return self._work.wait(*args)

    def __getattr__(self, name):
        return getattr(self._work, name)


@functools.cache
def _stream_of(group):
    return _GroupStream(name=f"the stream of {_name_of(group)}")


@functools.cache
def _name_of(group):
    return f"group {group.group_name} ({group.group_desc})"


def _check(name, tensor):
    if memory.side_of(tensor) == memory.HOST:
        report.violation("nccl", f"a host tensor in {name}")
    if tensor.dtype in _LACKING_DTYPES:
        report.violation("nccl", f"{tensor.dtype} in {name}")
    if not tensor.is_contiguous():
        report.violation("nccl", f"a strided tensor in {name}")


def _own_part(group, output, inputs):
    """Returns the input that is already in its place in a gather's output, which NCCL does not change."""
    place = output.data_ptr() + group.rank() * output.nbytes // group.size()
    return next((one for one in operators.tensors_in([inputs]) if one.data_ptr() == place), None)


def _collective(name):
    method = getattr(dist.ProcessGroup, name)

    def call(group, *args, **kwargs):
        report.count("collectives")
        if group.size() > 1:
            peer = f" {args[1]}" if name in ("send", "recv") else ""
            report.note_use(f"{name}{peer} in {_name_of(group)}")
        stream = _stream_of(group)
        stream.wait_stream(current_stream())
        stream.start_work()
        for position, argument in enumerate(args):
            for tensor in operators.tensors_in([argument]):
                _check(name, tensor)
                if memory.side_of(tensor) != memory.HOST:
                    writes = position == 0 and name in _WRITING
                    own = _own_part(group, tensor, args[1]) if writes and "gather" in name else None
                    memory.use(tensor, stream, writes=writes, but_for=own)
        # Gloo's threads would inherit the dispatch mode.
        with torch._C._DisableTorchDispatch():
            return _Work(method(group, *args, **kwargs), dict(stream.clock))

    return call


def install():
    for name in (*_WRITING, "send"):
        # The names differ between releases of torch.
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _collective(name))
    start = dist.init_process_group
    frames.answer_plugin(dist, "init_process_group", lambda backend, **options: start("gloo", **options))
    frames.answer_plugin(dist, "get_backend", lambda group=None: "nccl")
    # CPU mode skips these in a group of one rank.
    for name in ("all_reduce", "broadcast"):
        frames.answer_plugin(dist, name, getattr(dist.distributed_c10d, name))
