"""Connects the injector to the GEMMs inside Transformer Engine's linears, before any collective."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_sdc.lab.faults.patterns import Change
from megatron_sdc.mcore.data_parallel.base import working
from megatron_sdc.mcore.patch import attached, patched
from megatron_sdc.mcore.te import stored_values
from megatron_sdc.mcore.te.api import installed, weight_names

type Visitor = Callable[[str, Tensor], Sequence[Change]]
"""A function that gets a phase and its tensor, may change that in place, and returns its changes."""

# A GEMM's layout tells which of a linear's three matmuls it is.
_PHASES = {"TN": "forward", "NN": "input_grad", "NT": "weight_grad"}
# The phases of a GEMM's first two operands. It reads the row-wise data of each that has a phase.
_OPERAND_PHASES = {"TN": ("fp8_weight", "fp8_input"), "NN": (None, "fp8_grad"), "NT": ()}
_FLOAT8 = {"kFloat8E4M3": torch.float8_e4m3fn, "kFloat8E5M2": torch.float8_e5m2}
# With these options, a GEMM is fused with a collective, is put off, or runs outside the linear's passes.
_OUT_OF_REACH = (
    "tp_comm_overlap",
    "delay_wgrad_compute",
    "overlap_dispatch_backward_with_experts_wgrad",
    "use_transformer_engine_op_fuser",
    "moe_use_grouped_tensor",
    "batch_invariant_mode",
)


def unsupported_option(config: Any) -> str | None:
    """Returns the name of an option that keeps the GEMMs out of reach, or None."""
    return next((name for name in _OUT_OF_REACH if getattr(config, name, False)), None)


def first_weight(module: nn.Module) -> Any:
    return getattr(module, weight_names(module)[0])


def typed_values(operand: Any) -> Tensor:
    """Returns the operand's stored values. Transformer Engine keeps FP8 as bytes, which get a dtype here."""
    values = stored_values(operand)
    dtype = _FLOAT8.get(getattr(getattr(operand, "_fp8_dtype", None), "name", ""))
    return values.view(dtype) if dtype and values.dtype == torch.uint8 else values


def _float8_values(operand: Any) -> Tensor | None:
    """Returns the operand's FP8 values, or None. In a grouped GEMM, takes the first expert that has any."""
    for part in operand if isinstance(operand, list | tuple) else [operand]:
        if any(getattr(part, name, None) is not None for name in ("_rowwise_data", "_data")):
            values = typed_values(part)
            if values.dtype in _FLOAT8.values() and values.numel():
                return values
    return None


@contextlib.contextmanager
def _visiting_calls(kind: Any, gemm_name: str, visitor: Visitor) -> Iterator[None]:
    """Shows the visitor the operands and the result of each GEMM that the class `kind` calls while inside."""
    home = sys.modules[kind.__module__]
    gemm = getattr(home, gemm_name)

    def visited(*args: Any, **kwargs: Any) -> Any:
        layout = kwargs.get("layout", "TN")
        # Only this GEMM misreads an operand: a cached weight, or an input kept for later, stays good.
        with contextlib.ExitStack() as misread:
            for phase, operand in zip(_OPERAND_PHASES[layout], args, strict=False):
                if phase and (values := _float8_values(operand)) is not None:
                    for change in visitor(phase, values):
                        misread.callback(change.undo)
            results = gemm(*args, **kwargs)
        # A grouped GEMM gives a list: of one tensor for all tokens, or of each expert's weight gradient.
        result = results[0] if isinstance(results[0], Tensor) else results[0][0]
        visitor(_PHASES[layout], result)
        return results

    with patched(home, **{gemm_name: visited}):
        yield


@contextlib.contextmanager
def _patched_class(kind: Any, gemm_name: str) -> Iterator[None]:
    """Makes both passes of the class `kind` call the visitor of each linear that has one."""
    function = getattr(sys.modules[kind.__module__], f"_{kind.__name__}")
    forward, backward = kind.forward, function.backward

    def visited_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if "gemm_visitor" not in vars(module):
            return forward(module, *args, **kwargs)
        visitor, stored_weight = vars(module)["gemm_visitor"]
        if first_weight(module) is stored_weight:
            visitor("weight", typed_values(stored_weight))
        with _visiting_calls(kind, gemm_name, visitor):
            output = forward(module, *args, **kwargs)
        node = (output[0] if isinstance(output, tuple) else output).grad_fn
        # A view, a bias or a collective may lie in between.
        while node is not None and not isinstance(node, function._backward_cls):
            node = node.next_functions[0][0] if node.next_functions else None
        if node is not None:
            vars(node)["gemm_visitor"] = visitor
        return output

    def visited_backward(context: Any, *gradients: Any) -> Any:
        visitor = vars(context).get("gemm_visitor")
        with _visiting_calls(kind, gemm_name, visitor) if visitor else contextlib.nullcontext():
            return backward(context, *gradients)

    with (
        patched(kind, forward=visited_forward),
        patched(function, backward=staticmethod(visited_backward)),
    ):
        yield


@contextlib.contextmanager
def visiting(visitors: Mapping[nn.Module, Visitor]) -> Iterator[None]:
    """Makes each linear call its visitor while inside.

    Shallow copies of these linears inherit the visitor, for every phase but the stored weight.
    """
    with contextlib.ExitStack() as stack:
        if visitors and (te := installed()):
            for kind in te.linear_classes:
                gemm_name = "general_grouped_gemm" if kind is te.GroupedLinear else "general_gemm"
                stack.enter_context(_patched_class(kind, gemm_name))
        for module, visitor in visitors.items():
            stack.enter_context(attached(module, gemm_visitor=(visitor, working(first_weight(module)))))
        yield
