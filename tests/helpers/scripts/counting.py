"""Counts what the plugin itself asks of the device and the network on each step. A quirk for `train.py`.

On a GPU, CUDA reports the host's waits. On CPU the device is imagined: a tensor is on the host if it was made
with no device, copied by `cpu()` or computed from such tensors alone. Reading any other one is a wait, and so
is a blocking copy to the device. A kernel's CPU stand-in counts as the one launch that it is on a GPU.
"""

import functools
import gc
import json
import os
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.training import get_args, training
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_sdc.kernels import checksum, fingerprint_cpu, update_sums
from megatron_sdc.mcore.compat.state import steps_done

_NOT_THE_PLUGIN = (
    "/megatron/",
    "/torch/optim/",
    "/lab/demo/",
    "/emulation/",
    "/lab/cpu/engine/",
    "/lab/cpu/graphs.py",
    "/transformer_engine/",
)
# They only pass on what their caller asked for.
_WRAPPERS = ("mode.py", "collective_hooks.py")
_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "barrier", "gather")
_NO_WORK = (
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "lift_fresh",
    "record_stream",
    "_unsafe_view",
)
_counts = defaultdict(lambda: defaultdict(list))
_inside_kernels = []


@functools.cache
def _is_the_plugins(path):
    """None for a file that leaves the question to its caller."""
    if any(part in path for part in _NOT_THE_PLUGIN):
        return False
    return ("/megatron_sdc/" in path and Path(path).name not in _WRAPPERS) or None


def _note(kind, what):
    frame = sys._getframe(1)
    while frame and (is_ours := _is_the_plugins(frame.f_code.co_filename)) is None:
        frame = frame.f_back
    # This function only passes on the all-reduce of Megatron's norm.
    is_megatrons = kind == "collectives" and is_ours and frame.f_code.co_name == "noting_term"
    if is_ours and not (_inside_kernels or is_megatrons):
        place = f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"
        _counts[steps_done() + 1][kind].append([what, place])


def _is_on_host(tensor):
    return tensor.is_cpu if torch.cuda.is_available() else hasattr(tensor.untyped_storage(), "is_on_host")


def _to_host(tensor):
    tensor.untyped_storage().is_on_host = True
    return tensor


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and not value.is_meta]


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name, given, made = function.overloadpacket.__name__, _tensors([args, kwargs]), _tensors(result)
        if function.namespace != "aten" or not (given or made):
            return result
        if given and all(map(_is_on_host, given)) and not any(tensor.is_cuda for tensor in made):
            for tensor in made:
                _to_host(tensor)
            return result
        if name in ("_local_scalar_dense", "equal", "nonzero") and not torch.cuda.is_available():
            _note("waits", name)
        if not function.is_view and name not in _NO_WORK:
            _note("launches", name)
        old = {tensor.untyped_storage()._cdata for tensor in given}
        for storage in (tensor.untyped_storage() for tensor in made):
            if storage._cdata not in old:
                _note("allocations", storage.nbytes())
        if name == "_foreach_copy_":
            _note("copies", "asynchronous" if [*args[2:], *(kwargs or {}).values()] == [True] else "blocking")
        return result


def _around(owner, names, wrapper):
    def wrapped(function, name):
        return lambda *args, **kwargs: wrapper(function, name, *args, **kwargs)

    for name in names:
        setattr(owner, name, wrapped(getattr(owner, name), name))


def _collective(function, name, *args, **kwargs):
    _note("collectives", sum(tensor.nbytes for tensor in _tensors([args, kwargs])))
    return function(*args, **kwargs)


def _transfer(function, name, operations):
    _note("transfers", operations[0].tensor.nbytes)
    return function(operations)


def _read(function, name, tensor, *args, **kwargs):
    if not _is_on_host(tensor):
        _note("waits", name)
    result = function(tensor, *args, **kwargs)
    return _to_host(result.clone()) if name == "cpu" else result


def _make(function, name, *args, **kwargs):
    result = function(*args, **kwargs)
    if not isinstance(kwargs.get("device"), torch.device) and name != "new_tensor":
        return _to_host(result) if kwargs.get("device") in (None, "cpu") else result
    if name in ("tensor", "as_tensor", "new_tensor"):
        _note("waits", name)
    return result


def _move(function, name, tensor, *args, **kwargs):
    if args and isinstance(args[0], torch.device) and _is_on_host(tensor):
        _note("waits", name)
    return function(tensor, *args, **kwargs)


def _kernel(function, name, *args):
    _note("launches", name)
    _inside_kernels.append(name)
    try:
        result = function(*args)
        return torch.empty(result.shape, dtype=result.dtype, device=result.device).copy_(result)
    finally:
        _inside_kernels.pop()


def _imagine_a_device():
    _around(Tensor, ("tolist", "cpu"), _read)
    _around(Tensor, ("to",), _move)
    _around(Tensor, ("new_tensor",), _make)
    makers = ("tensor", "as_tensor", "zeros", "ones", "empty", "from_numpy", "frombuffer", "get_rng_state")
    _around(torch, makers, _make)
    for module, name in ((fingerprint_cpu, "hash_spans"), (checksum, "_on_cpu"), (update_sums, "tile_sums")):
        _around(module, (name,), _kernel)


def _listen_to_cuda():
    from triton.runtime import JITFunction

    def launch(function, name, kernel, *args, **kwargs):
        _note("launches", kernel.__name__)
        return function(kernel, *args, **kwargs)

    _around(JITFunction, ("run",), launch)
    warnings.filterwarnings("always", ".*synchronizing CUDA operation")
    warnings.showwarning = lambda message, *_: "synchronizing" in str(message) and _note("waits", "cuda")
    torch.cuda.set_sync_debug_mode("warn")


def _count_from(first_step):
    """Counting makes a step several times slower."""
    _listen_to_cuda() if torch.cuda.is_available() else _imagine_a_device()
    _around(dist, _COLLECTIVES, _collective)
    _around(dist, ("batch_isend_irecv",), _transfer)

    def step(function, name, *args, **kwargs):
        if steps_done() + 1 < first_step:
            return function(*args, **kwargs)
        with _Operations():
            result = function(*args, **kwargs)
        Path(f"counts-{os.environ['RANK']}.json").write_text(json.dumps(_counts))
        return result

    _around(training, ("train_step",), step)


def python_counted(context):
    """Counts the calls to and from the plugin's Python, the Triton kernels' wrappers included."""
    from megatron_sdc.lab.bench.host_sampler import HostSampler

    sampler, calls = HostSampler(), defaultdict(Counter)

    def step(function, name, *args, **kwargs):
        own = calls[steps_done() + 1]

        def note(frame, event, _):
            caller = frame.f_back if event == "call" else frame
            if event.endswith("call") and not sampler.is_left_out:
                paths = filter(_is_the_plugins, (f.f_code.co_filename for f in (frame, caller) if f))
                own.update([Path(path).name for path in paths][:1])

        with sampler.as_on_a_gpu():
            sys.setprofile(note)
            try:
                return function(*args, **kwargs)
            finally:
                sys.setprofile(None)
                Path(f"counts-{os.environ['RANK']}.json").write_text(json.dumps(calls))

    _around(training, ("train_step",), step)


def objects_counted(context):
    """Counts the tensors and all objects after each step, garbage included, and after a last collection."""
    alive = {}

    def count():
        kinds = Counter(map(type, gc.get_objects()))
        return sum(number for kind, number in kinds.items() if issubclass(kind, Tensor)), kinds.total()

    def step(function, name, *args, **kwargs):
        result = function(*args, **kwargs)
        alive[steps_done() + 1] = count()
        if steps_done() + 1 == get_args().exit_interval:
            gc.collect()
            Path(f"counts-{os.environ['RANK']}.json").write_text(json.dumps(alive | {"collected": count()}))
        return result

    _around(training, ("train_step",), step)


def counted(context):
    _count_from(1)


def counted_from_step_4(context):
    _count_from(4)


def counted_from_step_11(context):
    _count_from(11)
