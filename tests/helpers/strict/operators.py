"""Each of torch's operators, as a piece of work on a stream or on the host."""

import functools
import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.strict import copies, memory, report
from helpers.strict.memory import DEVICE, HOST
from helpers.strict.streams import current_stream, thread

_NO_WORK = ("set_", "lift_fresh", "_unsafe_view", "detach_", "is_same_size", "record_stream")
_TAKE_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
_TAKE_NO_HOST_SCALAR = ("cat", "stack")

device_generators = weakref.WeakValueDictionary()
"""By `_cdata`, since an operator may be given another Python object for the same generator."""


class _Kind(NamedTuple):
    name: str
    does_work: bool
    reads_values: bool
    """False if it takes only the shape and the type of its tensor."""
    written: tuple
    """The position and the name of each argument that it writes."""
    is_blocking: bool
    """Whether the host needs a value from the device: the result, or the result's size."""


@functools.cache
def _kind(operator):
    name, arguments = operator.overloadpacket.__name__, operator._schema.arguments
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return _Kind(
        name,
        does_work=operator.namespace == "aten" and not is_view and name not in _NO_WORK,
        reads_values=not (name.endswith("_like") or name.startswith("new_")),
        written=tuple((i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write),
        is_blocking=bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        ),
    )


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # A subclass turns the call into operators on the tensors that it wraps, which come here in turn.
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        kind = _kind(operator)
        if kind.does_work and not thread.is_unchecked:
            if kind.name in ("copy_", "_foreach_copy_"):
                non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
                for target, source in zip(tensors_in(args[:1]), tensors_in(args[1:2]), strict=True):
                    copies.copy(target, source, non_blocking=non_blocking)
            else:
                _record(kind, args, kwargs, result)
        return result


def _record(kind, args, kwargs, result):
    given = [tensor for tensor in tensors_in((*args, *kwargs.values())) if memory.has_data(tensor)]
    written = tensors_in(args[i] if i < len(args) else kwargs.get(name) for i, name in kind.written)
    blocks = [memory.block_of(tensor) for tensor in given]
    side = _side(kind, given, [block.side for block in blocks], written)
    check_generator(kwargs.get("generator"), side)
    timeline = thread.host if side == HOST else current_stream()
    timeline.start_work()
    if kind.reads_values:
        for tensor, block in zip(given, blocks, strict=True):
            writes = any(tensor is one for one in written)
            memory.use(tensor, thread.host if block.side == HOST else timeline, writes=writes)
    for tensor in tensors_in([result]):
        if memory.has_data(tensor) and memory.block_of(tensor) not in blocks:
            memory.allocate(tensor, side, timeline)
            if side and "empty" not in kind.name:
                memory.use(tensor, timeline, writes=True)
    if side != HOST and _blocks_host(kind, given, kwargs):
        copies.blocking_read(timeline)


def _side(kind, given, sides, written):
    """Returns the side on which the operator runs, and reports a mix of sides that torch would refuse."""
    if HOST not in sides:
        return DEVICE if DEVICE in sides else None
    if DEVICE not in sides:
        return HOST
    on_host = [tensor for tensor, side in zip(given, sides, strict=True) if side == HOST]
    if kind.name in _TAKE_HOST_INDICES:
        is_allowed = sides[0] == DEVICE and not any(t.ndim and t.is_floating_point() for t in on_host)
    else:
        are_scalars = not any(tensor.ndim for tensor in on_host) and kind.name not in _TAKE_NO_HOST_SCALAR
        is_allowed = are_scalars and HOST not in map(memory.side_of, written)
    if not is_allowed:
        report.violation("mixed", f"{kind.name} of host and device tensors")
    return DEVICE


def _blocks_host(kind, given, kwargs):
    if kind.name == "index":
        return any(index.dtype is torch.bool for index in given[1:])
    return kind.is_blocking and kwargs.get("output_size") is None


def check_generator(generator, side):
    if generator is not None and side and (generator._cdata in device_generators) != (side == DEVICE):
        report.violation("mixed", f"a generator of the other side for a tensor on the {side}")
