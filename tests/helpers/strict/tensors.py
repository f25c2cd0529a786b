"""What Python code asks of a tensor: where it is, to move it, to read it, or to make a new one."""

import torch
from torch import Tensor

from helpers.strict import copies, frames, memory, operators, report
from helpers.strict.memory import DEVICE, HOST
from helpers.strict.streams import current_stream, thread, unchecked

CUDA = torch.device("cuda", 0)
DEVICE_AS_CPU = torch.device("cpu", 0)
"""What other code is told, so that it does not call into CUDA. The index tells it from the host."""
_FACTORIES = (
    *("tensor", "scalar_tensor", "empty", "empty_strided", "zeros", "ones", "full", "arange", "eye"),
    *("linspace", "rand", "randn", "randint", "randperm", "tril_indices", "triu_indices"),
    "_efficientzerotensor",
)
_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
_NEW = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor")
_FROM_HOST_MEMORY = ("from_numpy", "frombuffer", "get_rng_state")
_Generator = torch.Generator


def _side_named(device):
    """Returns the side that a `device` argument names, or None for the meta device."""
    if type(device) is int or str(device).startswith(("cuda", str(DEVICE_AS_CPU))):
        return DEVICE
    return None if str(device) == "meta" else HOST


def _is_on_device(tensor):
    return not tensor.is_meta and memory.side_of(tensor) != HOST


def _tell_where_tensors_are():
    def device(tensor):
        if not _is_on_device(tensor):
            return torch._C.TensorBase.device.__get__(tensor)
        return CUDA if frames.is_called_by_plugin() else DEVICE_AS_CPU

    def is_cpu(tensor):
        return not (tensor.is_meta or (frames.is_called_by_plugin() and _is_on_device(tensor)))

    def is_cuda(tensor):
        return frames.is_called_by_plugin(or_engine=True) and _is_on_device(tensor)

    Tensor.device, Tensor.is_cpu, Tensor.is_cuda = map(property, (device, is_cpu, is_cuda))
    Tensor.is_pinned = lambda tensor: memory.side_of(tensor) == HOST and memory.block_of(tensor).is_pinned
    Tensor.record_stream = lambda tensor, stream: memory.block_of(tensor).recorded_streams.add(stream)


def _factory(function, name):
    def make(*args, device=None, pin_memory=False, **kwargs):
        is_kernel = frames.here().is_kernel
        if device is not None:
            side = _side_named(device)
            kwargs["device"] = "cpu" if side else device
        else:
            side = (DEVICE if is_kernel else HOST) if name in _FACTORIES else memory.side_of(args[0])
        if thread.is_unchecked:
            return function(*args, **kwargs)
        with unchecked():
            tensor = function(*args, **kwargs)
        if pin_memory and side == DEVICE:
            report.violation("mixed", "pin_memory for a device tensor")
        operators.check_generator(kwargs.get("generator"), side)
        timeline = thread.host if side == HOST else current_stream()
        memory.allocate(tensor, side, timeline, is_pinned=pin_memory)
        if "empty" not in name:
            timeline.start_work()
            memory.use(tensor, timeline, writes=True)
        if name in ("tensor", "new_tensor") and side == DEVICE and not is_kernel:
            report.count("waits")
            timeline.synchronize()
        return tensor

    return make


def _place_new_tensors():
    for owner, names in ((torch, _FACTORIES + _LIKE), (Tensor, _NEW)):
        for name in names:
            setattr(owner, name, _factory(getattr(owner, name), name))

    def on_host(function):
        return lambda *args, **kwargs: memory.allocate(function(*args, **kwargs), HOST)

    for name in _FROM_HOST_MEMORY:
        setattr(torch, name, on_host(getattr(torch, name)))
    real_as_tensor = torch.as_tensor

    def as_tensor(data, dtype=None, device=None):
        if isinstance(data, Tensor):
            tensor = real_as_tensor(data, dtype=dtype)
        else:
            with unchecked():
                tensor = memory.allocate(real_as_tensor(data, dtype=dtype), HOST)
        return tensor if device is None else tensor.to(device)

    torch.as_tensor = as_tensor


def _moved(tensor, side, *, non_blocking=False):
    if thread.is_unchecked or not memory.has_data(tensor):
        return tensor
    if (memory.side_of(tensor) or DEVICE) == side:
        return tensor
    with unchecked():
        moved = tensor.clone()
    memory.allocate(moved, side, current_stream(), is_pinned=side == HOST and non_blocking)
    copies.copy(moved, tensor, non_blocking=non_blocking)
    return moved


def _move_tensors():
    real_to = Tensor.to

    def to(tensor, *args, **kwargs):
        target = kwargs.get("device", args[0] if args else None)
        result = real_to(tensor, *args, **kwargs)
        if isinstance(target, Tensor):
            side = memory.side_of(target)
        else:
            side = _side_named(target) if isinstance(target, str | int | torch.device) else None
        non_blocking = kwargs.get("non_blocking", any(value is True for value in args[1:3]))
        return _moved(result, side, non_blocking=non_blocking) if side else result

    def pin_memory(tensor):
        if memory.side_of(tensor) == DEVICE:
            report.violation("mixed", "pin_memory for a device tensor")
        return tensor if tensor.is_pinned() else memory.allocate(tensor.clone(), HOST, is_pinned=True)

    def module_to_device(module, device=None):
        for tensor in (*module.parameters(), *module.buffers()):
            memory.allocate(tensor, DEVICE)
        return module

    Tensor.to, Tensor.pin_memory, torch.nn.Module.cuda = to, pin_memory, module_to_device
    Tensor.cpu = lambda tensor, **_: _moved(tensor, HOST)
    Tensor.cuda = lambda tensor, device=None, non_blocking=False, **_: _moved(
        tensor, DEVICE, non_blocking=non_blocking
    )


def _reader(name):
    real = getattr(Tensor, name)

    def read(tensor, **options):
        if not thread.is_unchecked:
            on_device = _is_on_device(tensor)
            if name == "numpy" and memory.side_of(tensor) == DEVICE and not options.get("force"):
                report.violation("numpy", "numpy() of a device tensor")
            timeline = current_stream() if on_device else thread.host
            timeline.start_work()
            memory.use(tensor, timeline, writes=False)
            if on_device:
                copies.blocking_read(timeline)
        with unchecked():
            return real(tensor, **options)

    return read


class _DeviceGenerator(_Generator):
    device = CUDA


class _AnyGenerator(type(_Generator)):
    def __call__(cls, device="cpu"):
        if _side_named(device) == HOST and not frames.here().is_kernel:
            return _Generator()
        generator = _DeviceGenerator()
        operators.device_generators[generator._cdata] = generator
        return generator

    def __instancecheck__(cls, value):
        return isinstance(value, _Generator)


def install():
    _tell_where_tensors_are()
    _place_new_tensors()
    _move_tensors()
    Tensor.numpy, Tensor.tolist = _reader("numpy"), _reader("tolist")
    torch.Generator = _AnyGenerator("Generator", (_Generator,), {})
