"""Connects the injector to attention's two matmuls: queries by keys, and probabilities by values."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnBackend
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatron_sdc.checks.hooks import first_tensor
from megatron_sdc.lab.faults.injector import Site, visit_all
from megatron_sdc.lab.faults.spec import CONTEXT, SCORES, Fault
from megatron_sdc.mcore.patch import attached, patched


class FirstResult(TorchFunctionMode):
    """Lets the sites visit what the first call of one of `functions` returns, before any other code."""

    def __init__(self, functions: Sequence[Any], sites: Sequence[Site], phase: str) -> None:
        self._functions = functions
        self._sites = sites
        self._phase = phase

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in self._functions:
            visit_all(self._sites, self._phase, result)
            self._sites = ()
        return result


def core_of(layer: Any) -> Any:
    return getattr(getattr(layer, "self_attention", None), "core_attention", None)


def unsupported_reason(fault: Fault, attention: Any, config: Any) -> str | None:
    """Returns why the fault cannot reach its tensor in this attention module, or None."""
    if isinstance(attention, DotProductAttention):
        return None
    if not hasattr(attention, "unfused_attention"):
        return f"cannot reach into {type(attention).__name__}"
    if config.fp8_dot_product_attention or config.fp8_multi_head_attention:
        return "cannot reach into attention that runs in FP8"
    if (fault.module, fault.phase) == (SCORES, "forward") and config.attention_backend != AttnBackend.unfused:
        return (
            "a fused attention kernel never stores its scores; "
            f"give --attention-backend unfused, or use phase=input_grad or module={CONTEXT}"
        )
    return None


def _with_faulty_gradient(tensor: Tensor, sites: Sequence[Site]) -> Tensor:
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor

    def visit(gradient: Tensor) -> None:
        visit_all(sites, "input_grad", gradient)

    # On an alias, the hook sees only this kernel's part of the gradient.
    alias = tensor[...]
    alias.register_hook(visit)
    return alias


def _faulty_forward(
    module: Any,
    forward: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def at(kernel: str, phase: str) -> list[Site]:
        sites = vars(module).get("fault_sites", ())
        return [site for site in sites if (site.fault.module, site.fault.phase) == (kernel, phase)]

    if sites := at(SCORES, "input_grad"):
        query = _with_faulty_gradient(query, sites)
    if sites := at(CONTEXT, "input_grad"):
        value = _with_faulty_gradient(value, sites)
    sites = at(SCORES, "forward")
    with FirstResult((torch.baddbmm, torch.bmm), sites, "forward") if sites else contextlib.nullcontext():
        output = forward(module, query, key, value, *args, **kwargs)
    if (context := first_tensor(output)) is not None:
        visit_all(at(CONTEXT, "forward"), "forward", context)
    return output


@contextlib.contextmanager
def armed(sites: Mapping[Any, Sequence[Site]]) -> Iterator[None]:
    """Makes each attention module visit its sites while inside."""
    # A patch of the class lies below every hook, and below a subclass's gathers for context parallelism.
    kinds = {DotProductAttention if isinstance(m, DotProductAttention) else type(m) for m in sites}
    with contextlib.ExitStack() as stack:
        for kind in kinds:
            forward = functools.partialmethod(_faulty_forward, kind.forward)
            stack.enter_context(patched(kind, forward=forward))
        for module, own in sites.items():
            stack.enter_context(attached(module, fault_sites=own))
        yield
