"""What a pass reads and changes besides the weights, and how a replay leaves all of it as it was."""

import array
import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.moe.router import Router
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_sdc.checks.hooks import before_each_backward
from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.transfers import clone_all
from megatron_sdc.mcore import te
from megatron_sdc.mcore.patch import patched

LOGITS = "current_max_attn_logits"
"""The attribute in which an attention module tracks each head's largest logit, if Megatron asks for it."""
_PACKED = "packed sequences"
# The process groups that `PackedSeqParams` refers to. A peer has groups of its own in these roles.
_GROUPS = {"cp_group": "cp", "tp_cp_group": "tp_cp"}
# Classes that hold an auxiliary loss's logged sums or its scale, by the module that a job with one imports.
_TRACKER, _SCALE = "tracker", "main_loss_backward_scale"
_AUXILIARY_LOSSES = {
    "megatron.core.transformer.moe.moe_utils": {"MoEAuxLossAutoScaler": _SCALE},
    "megatron.core.transformer.multi_token_prediction": {
        "MTPLossLoggingHelper": _TRACKER,
        "MTPLossAutoScaler": _SCALE,
    },
    "megatron.core.transformer.experimental_attention_variant.dsa": {
        "DSAIndexerLossLoggingHelper": _TRACKER,
        "DSAIndexerLossAutoScaler": _SCALE,
    },
}


def _to_bytes(state: Tensor) -> bytes:
    return state.numpy().tobytes()


def _from_bytes(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def cpu_rng_state() -> Tree:
    """Returns the state of the generators that loading a batch can draw from: Python's, NumPy's, torch's."""
    version, words, gauss = random.getstate()
    name, keys, *rest = np.random.get_state()
    return (
        (version, array.array("I", words).tobytes(), gauss),
        (name, np.asarray(keys).tobytes(), *rest),
        _to_bytes(torch.get_rng_state()),
    )


def set_cpu_rng_state(state: Tree) -> None:
    (version, words, gauss), (name, keys, position, has_gauss, cached), torch_state = state
    random.setstate((version, tuple(array.array("I", words)), gauss))
    np.random.set_state((name, np.frombuffer(keys, dtype=np.uint32), position, has_gauss, cached))
    torch.set_rng_state(_from_bytes(torch_state))


def rng_state() -> Tree:
    """Returns the state of all generators: the CPU's, the device's and Megatron's tracked streams."""
    streams = {
        name: _to_bytes(stream.get_state() if isinstance(stream, torch.Generator) else stream)
        for name, stream in get_cuda_rng_tracker().get_states().items()
    }
    return cpu_rng_state(), _to_bytes(torch.cuda.get_rng_state()), streams


def set_rng_state(state: Tree) -> None:
    cpu, device, saved_streams = state
    set_cpu_rng_state(cpu)
    torch.cuda.set_rng_state(_from_bytes(device))
    tracker = get_cuda_rng_tracker()
    streams = dict(tracker.get_states())
    for name, saved in saved_streams.items():
        # Transformer Engine's tracker holds live generators, which others refer to.
        if isinstance(streams[name], torch.Generator):
            streams[name].set_state(_from_bytes(saved))
        else:
            streams[name] = _from_bytes(saved)
    tracker.set_states(streams)


def portable(argument: Any) -> Tree:
    """Returns a layer's argument in a form that lasts until the end of the step and can go to a peer."""
    if isinstance(argument, PackedSeqParams):
        fields = vars(argument) | {"cp_scatter_cache": None}
        return {_PACKED: {name: True if isinstance(v, ProcessGroup) else v for name, v in fields.items()}}
    # Activations may be overwritten or freed before the step ends. Masks and rotary tables are not.
    if isinstance(argument, Tensor) and argument.requires_grad:
        return argument.detach().clone().requires_grad_()
    return argument


def rebuilt(argument: Tree, groups: Any) -> Any:
    """Undoes `portable`, with this rank's process groups."""
    if not (isinstance(argument, dict) and _PACKED in argument):
        return argument
    packed = PackedSeqParams()
    vars(packed).update(argument[_PACKED])
    for name, role in _GROUPS.items():
        setattr(packed, name, getattr(groups, role) if getattr(packed, name) else None)
    return packed


def _stateful_buffers(root: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yields the buffers that a pass may change.

    Those that no checkpoint holds are caches, such as rotary tables. But a router counts its tokens in some.
    """
    for module in root.modules():
        for name, _ in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set or isinstance(module, Router):
                yield module, name


class ModuleState:
    """Saves and loads the random generators, and the buffers and FP8 scales below a module.

    A peer's copy can be loaded too. Evidence bundles store what `save` returns.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._buffers = list(_stateful_buffers(root))
        self._trained = [
            (index, module, name)
            for index, (module, name) in enumerate(self._buffers)
            if isinstance(module, Router) and name not in module._non_persistent_buffers_set
        ]
        self._attention = [module for module in root.modules() if hasattr(module, LOGITS)]

    def trained_buffers(self, state: Tree = None) -> dict[tuple[nn.Module, str], Tensor]:
        """Returns the routers' buffers that checkpoints hold: the live ones, or their copies in `state`."""
        return {
            (module, name): state[1][index] if state else module.get_buffer(name)
            for index, module, name in self._trained
        }

    def save(self) -> Tree:
        buffers = clone_all([module.get_buffer(name) for module, name in self._buffers])
        logits = [getattr(module, LOGITS) for module in self._attention]
        return rng_state(), buffers, te.scales(self._root), logits

    def load(self, state: Tree) -> None:
        generators, buffers, scales, logits = state
        for module, largest in zip(self._attention, logits, strict=True):
            setattr(module, LOGITS, largest)
        set_rng_state(generators)
        for (module, name), saved in zip(self._buffers, buffers, strict=True):
            buffer = module.get_buffer(name)
            # A router's first forward turns its bias into FP32.
            if (buffer.shape, buffer.dtype) == (saved.shape, saved.dtype):
                buffer.data.copy_(saved)
            else:
                setattr(module, name, saved.clone())
        te.set_scales(self._root, scales)


def _copied(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


def _mark_attribute(holder: object, name: str) -> Callable[[], None]:
    """Returns a function that puts back a tensor or a dict of them. A CUDA graph needs the same memory."""
    value = getattr(holder, name)
    members = dict(value) if isinstance(value, dict) else {name: value}
    tensors = [member.detach() for member in members.values() if isinstance(member, Tensor)]
    copies = [tensor.clone() for tensor in tensors]

    def rewind() -> None:
        setattr(holder, name, value)
        if isinstance(value, dict):
            value.clear()
            value.update(members)
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)

    return rewind


def mark_statistics(holder: object, names: Sequence[str]) -> Callable[[], None]:
    """Returns a function that puts back the named sums, and the sums and scales of the auxiliary losses."""
    auxiliary = [
        _mark_attribute(getattr(sys.modules[module], kind), name)
        for module, kinds in _AUXILIARY_LOSSES.items()
        if module in sys.modules
        for kind, name in kinds.items()
    ]
    entries = get_moe_metrics_tracker().metrics
    losses = {name: entry.values.clone() for name, entry in entries.items()}
    sums = {name: _copied(getattr(holder, name)) for name in names}

    def rewind() -> None:
        for put_back in auxiliary:
            put_back()
        for name in list(entries):
            if name in losses:
                entries[name].values.copy_(losses[name])
            else:
                del entries[name]
        for name, value in sums.items():
            setattr(holder, name, _copied(value))

    return rewind


@contextlib.contextmanager
def waiting_after_error() -> Iterator[None]:
    """Waits for the device if a replay inside fails, so that none of its work meets what comes next.

    Autograd joins the stream of the parameters' hooks only at the end of a backward that succeeds.
    """
    try:
        yield
    except Exception:
        torch.cuda.synchronize()
        raise


@contextlib.contextmanager
def scratch_gradients(root: nn.Module, layers: Mapping[str, nn.Module]) -> Iterator[None]:
    """Sends the gradients below `root` to scratch memory. All of `layers` share one layer's worth of it."""
    names_in_layer = {p: name for layer in layers.values() for name, p in layer.named_parameters()}
    scratch: dict[object, Tensor] = {}
    # Core 0.19 builds its DDP on a side stream, so the parameters' hooks run there. They read and add to the
    # scratch memory, and may still be at work on one layer when the next layer's backward begins.
    hook_streams: set[torch.cuda.Stream] = set()

    def note_stream(_: Tensor) -> None:
        hook_streams.add(torch.cuda.current_stream())

    def clear(layer_name: str, *_: Any) -> None:
        while hook_streams:
            torch.cuda.current_stream().wait_stream(hook_streams.pop())
        for parameter in layers[layer_name].parameters():
            if hasattr(parameter, "main_grad"):
                parameter.main_grad.zero_()

    with before_each_backward(layers, clear), contextlib.ExitStack() as stack:
        for name, parameter in root.named_parameters():
            real = getattr(parameter, "main_grad", None)
            if real is None:
                continue
            # The dot keeps a name outside the layers apart from the same name inside one.
            key = (names_in_layer.get(parameter, f".{name}"), real.shape, real.dtype)
            if key not in scratch:
                scratch[key] = torch.zeros_like(real)
            stack.enter_context(patched(parameter, main_grad=scratch[key], grad_added_to_main_grad=False))
            # A replay that fails halfway must not leave a gradient for the next step to pick up.
            stack.callback(setattr, parameter, "grad", None)
            if parameter in names_in_layer:
                stack.enter_context(parameter.register_hook(note_stream))
        with waiting_after_error():
            yield
