"""Connects the injector to the matmuls inside linear layers: Megatron's own, and the engine's."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.utils import unwrap_model
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatron_sdc.adapters import engine_gemms, update_sites
from megatron_sdc.adapters.engine import stored_values
from megatron_sdc.adapters.engine_api import linear_class
from megatron_sdc.adapters.overrides import overridden
from megatron_sdc.adapters.support import flag_for
from megatron_sdc.errors import suggest
from megatron_sdc.faults.injector import Injector, Site, damaged_transfers
from megatron_sdc.faults.spec import INTEGER_PATTERNS, OUTPUT_LAYER, Fault, bad_spec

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


def _faulty_forward(
    forward: Callable[..., Tensor], sites: Sequence[Site], stored: set[Tensor], **arguments: Any
) -> Tensor:
    # A caller may pass a scratch weight, which is not where the model's memory fails.
    if arguments["weight"] in stored:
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


def _targets(fault: Fault, chunks: Sequence[Any], rank: int) -> dict[str, Any]:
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
    may_be_elsewhere = fault.rank != rank and chunks[0].config.pipeline_model_parallel_size > 1
    if fault.module not in choices and not may_be_elsewhere:
        raise bad_spec(fault.spec, f"no linear is called {fault.module!r}; {suggest(fault.module, choices)}")
    for linear in targets.values():
        _check_reach(fault, linear, chunks[0])
    return targets


def _check_reach(fault: Fault, linear: Any, chunk: Any) -> None:
    dtype = chunk.config.params_dtype
    if isinstance(linear, layers.ColumnParallelLinear | layers.RowParallelLinear):
        is_fused = linear.gradient_accumulation_fusion
    elif not linear_class(linear):
        raise bad_spec(fault.spec, f"cannot reach into {type(linear).__name__}")
    elif option := engine_gemms.obstacle(chunk.config):
        raise bad_spec(fault.spec, f"cannot reach into {type(linear).__name__} with {flag_for(option)}")
    else:
        is_fused = linear.fuse_wgrad_accumulation
        if fault.phase == "weight":
            dtype = stored_values(engine_gemms.first_weight(linear)).dtype
    if not dtype.is_floating_point and fault.pattern.kind not in INTEGER_PATTERNS:
        raise bad_spec(
            fault.spec, f"that weight is stored as bytes, so it takes {', '.join(INTEGER_PATTERNS)}"
        )
    in_fp32 = fault.phase == "weight_grad" and is_fused and chunk.ddp_config.grad_reduce_in_fp32
    _check_width(fault, torch.float32 if in_fp32 else dtype)


def _check_width(fault: Fault, dtype: torch.dtype) -> None:
    if fault.pattern.bits >> 8 * dtype.itemsize:
        raise bad_spec(fault.spec, f"{fault.pattern.bits:#x} does not fit in {8 * dtype.itemsize}-bit values")


@contextlib.contextmanager
def armed(sites: Mapping[Any, Sequence[Site]], stored: set[Tensor]) -> Iterator[None]:
    """Inside, each linear visits its sites. `stored` holds the model's parameters."""
    visitors = {
        linear: functools.partial(_visit, own) for linear, own in sites.items() if linear_class(linear)
    }
    with engine_gemms.visiting(visitors), contextlib.ExitStack() as stack:
        local = [linear for linear in sites if linear not in visitors]
        for linear in local:
            forward = functools.partial(_faulty_forward, linear._forward_impl, sites[linear], stored)
            stack.enter_context(overridden(linear, _forward_impl=forward))
        if local:
            backward = staticmethod(functools.partial(_faulty_backward, _LINEAR_FUNCTION.backward))
            stack.enter_context(overridden(_LINEAR_FUNCTION, backward=backward))
        yield


@contextlib.contextmanager
def injecting(
    faults: Sequence[Fault], chunks: Sequence[Any], optimizer: Any, rank: int
) -> Iterator[Injector]:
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
            if fault.phase in update_sites.PLACES:
                is_gradient = fault.phase == "reduction"
                _check_width(fault, chunks[0].buffers[0].grad_data.dtype if is_gradient else torch.float32)
                if fault.rank == rank:
                    site = injector.add(fault, update_sites.PLACES[fault.phase])
                    stack.enter_context(update_sites.armed(site, chunks, optimizer))
                continue
            targets = _targets(fault, chunks, rank)
            if fault.rank != rank:
                continue
            if not targets:
                raise bad_spec(fault.spec, f"rank {rank} does not hold that part of the model")
            for name, linear in targets.items():
                sites[linear].append(injector.add(fault, f"the {fault.phase} of {name}"))
        stack.enter_context(armed(sites, {p for chunk in chunks for p in chunk.parameters()}))
        yield injector
