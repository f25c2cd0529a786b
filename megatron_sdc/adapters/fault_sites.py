"""Connects the injector to the matmuls inside Megatron's linear layers."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.utils import unwrap_model
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatron_sdc.adapters.overrides import overridden
from megatron_sdc.errors import suggest
from megatron_sdc.faults.injector import Injector, Site, damaged_transfers
from megatron_sdc.faults.spec import OUTPUT_LAYER, Fault, bad_spec

_LINEAR_FUNCTION = layers.LinearWithGradAccumulationAndAsyncCommunication


def _visit(sites: Sequence[Site], phase: str, tensor: Tensor) -> None:
    for site in sites:
        if site.fault.phase == phase:
            site.visit(tensor)


class _FirstMatmul(TorchFunctionMode):
    """Reaches the result before the bias is added and before a collective shares it."""

    def __init__(self, sites: Sequence[Site], phase: str) -> None:
        self._sites = sites
        self._phase = phase

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.matmul, Tensor.matmul):
            _visit(self._sites, self._phase, result)
            self._sites = ()
        return result


def _faulty_forward(forward: Callable[..., Tensor], sites: Sequence[Site], **arguments: Any) -> Tensor:
    _visit(sites, "weight", arguments["weight"])
    with _FirstMatmul(sites, "forward"):
        output = forward(**arguments)
    if isinstance(output.grad_fn, torch.autograd.function.BackwardCFunction):
        vars(output.grad_fn)["fault_sites"] = sites
    return output


def _faulty_backward(backward: Callable[..., Any], context: Any, output_gradient: Tensor) -> Any:
    sites = getattr(context, "fault_sites", None)
    if not sites:
        return backward(context, output_gradient)
    with _FirstMatmul(sites, "input_grad"):
        gradients = backward(context, output_gradient)
    _visit(sites, "weight_grad", context.main_grad if context.gradient_accumulation_fusion else gradients[1])
    return gradients


def _targets(fault: Fault, chunks: Sequence[Any]) -> dict[str, Any]:
    """The linear layers in this rank's model that the fault names."""
    layer_count = chunks[0].config.num_layers
    if fault.layer is not None and fault.layer >= layer_count:
        raise bad_spec(fault.spec, f"the model has layers 0 to {layer_count - 1}")
    targets, choices = {}, {OUTPUT_LAYER: True}
    for model in map(unwrap_model, chunks):
        if fault.module == OUTPUT_LAYER and hasattr(model, OUTPUT_LAYER):
            targets[OUTPUT_LAYER] = model.output_layer
        for layer in model.decoder.layers:
            linears = {name: m for name, m in layer.named_modules() if "Linear" in type(m).__name__}
            choices |= dict.fromkeys(linears, True)
            if fault.module in linears and fault.layer in (None, layer.layer_number - 1):
                targets[f"decoder.layers.{layer.layer_number - 1}.{fault.module}"] = linears[fault.module]
    if fault.module not in choices:
        raise bad_spec(fault.spec, f"no linear is called {fault.module!r}; {suggest(fault.module, choices)}")
    for linear in targets.values():
        if not isinstance(linear, layers.ColumnParallelLinear | layers.RowParallelLinear):
            reason = f"cannot reach into {type(linear).__name__}; use --transformer-impl local"
            raise bad_spec(fault.spec, reason)
        is_fused = fault.phase == "weight_grad" and linear.gradient_accumulation_fusion
        in_fp32 = is_fused and chunks[0].ddp_config.grad_reduce_in_fp32
        _check_width(fault, torch.float32 if in_fp32 else linear.config.params_dtype)
    return targets


def _check_width(fault: Fault, dtype: torch.dtype) -> None:
    if fault.pattern.bits >> 8 * dtype.itemsize:
        raise bad_spec(fault.spec, f"{fault.pattern.bits:#x} does not fit in {8 * dtype.itemsize}-bit values")


@contextlib.contextmanager
def injecting(faults: Sequence[Fault], chunks: Sequence[Any], rank: int) -> Iterator[Injector]:
    """Arm this rank's faults. Raises SDCError for any rank's fault that could never strike."""
    injector = Injector()
    sites: dict[Any, list[Site]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        for fault in faults:
            if fault.phase == "transfer":
                _check_width(fault, torch.uint8)
                if fault.rank == rank:
                    stack.enter_context(damaged_transfers(injector.add(fault, "the data that it sends")))
                continue
            targets = _targets(fault, chunks)
            if fault.rank != rank:
                continue
            if not targets:
                raise bad_spec(fault.spec, f"rank {rank} does not hold that part of the model")
            for name, linear in targets.items():
                sites[linear].append(injector.add(fault, f"the {fault.phase} of {name}"))
        for linear, own in sites.items():
            forward = functools.partial(_faulty_forward, linear._forward_impl, own)
            stack.enter_context(overridden(linear, _forward_impl=forward))
        if sites:
            backward = staticmethod(functools.partial(_faulty_backward, _LINEAR_FUNCTION.backward))
            stack.enter_context(overridden(_LINEAR_FUNCTION, backward=backward))
        yield injector
