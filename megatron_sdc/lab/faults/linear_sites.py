"""Finds each fault's place in the model, and connects the injector to the matmuls inside linear layers.

Megatron's own linears are reached here, and Transformer Engine's through `te_sites`.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from torch import Tensor

from megatron_sdc.errors import suggest
from megatron_sdc.lab.faults import attention_sites, microbatch_sites, operator_sites, te_sites, update_sites
from megatron_sdc.lab.faults.attention_sites import FirstResult
from megatron_sdc.lab.faults.injector import Injector, Site, damaged_transfers, visit_all
from megatron_sdc.lab.faults.patterns import format_of
from megatron_sdc.lab.faults.spec import (
    ATTENTION_KERNELS,
    BYTE_PATTERNS,
    FP8_PHASES,
    OUTPUT_LAYER,
    Fault,
    bad_spec,
)
from megatron_sdc.mcore.data_parallel import data_parallel_of
from megatron_sdc.mcore.data_parallel.base import unwrapped, working
from megatron_sdc.mcore.features import flag_for
from megatron_sdc.mcore.models import family_of
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.te.api import linear_class

_LINEAR_FUNCTION = layers.LinearWithGradAccumulationAndAsyncCommunication
# The result of these calls has no bias yet, and no collective has shared it.
_MATMULS = (torch.matmul, Tensor.matmul)


def _faulty_forward(
    forward: Callable[..., Tensor], sites: Sequence[Site], stored: set[Tensor], **arguments: Any
) -> Tensor:
    # A caller may pass a scratch weight, which is not where the model's memory fails.
    if arguments["weight"] in stored:
        visit_all(sites, "weight", arguments["weight"])
    with FirstResult(_MATMULS, sites, "forward"):
        output = forward(**arguments)
    if isinstance(output.grad_fn, torch.autograd.function.BackwardCFunction):
        vars(output.grad_fn)["fault_sites"] = sites
    return output


def _faulty_backward(backward: Callable[..., Any], context: Any, output_gradient: Tensor) -> Any:
    sites = getattr(context, "fault_sites", None)
    if not sites:
        return backward(context, output_gradient)
    with FirstResult(_MATMULS, sites, "input_grad"):
        gradients = backward(context, output_gradient)
    weight_gradient = context.main_grad if context.gradient_accumulation_fusion else gradients[1]
    visit_all(sites, "weight_grad", weight_gradient)
    return gradients


def _targets(fault: Fault, chunks: Sequence[Any], rank: int) -> dict[str, Any]:
    """Returns the linears or attention modules of this rank that the fault names, by their full names."""
    layer_count = chunks[0].config.num_layers
    if fault.layer is not None and fault.layer >= layer_count:
        raise bad_spec(fault.spec, f"the model has layers 0 to {layer_count - 1}")
    targets = {}
    # A set that keeps its order, for the message.
    choices = {OUTPUT_LAYER: True}
    for model in map(unwrapped, chunks):
        if fault.module == OUTPUT_LAYER and hasattr(model, OUTPUT_LAYER):
            targets[OUTPUT_LAYER] = model.output_layer
        family = family_of(model)
        for layer_name, layer in family.layers(model).items():
            modules = {name: m for name, m in layer.named_modules() if "Linear" in type(m).__name__}
            if (attention := attention_sites.core_of(layer)) is not None:
                modules |= dict.fromkeys(ATTENTION_KERNELS, attention)
            choices |= dict.fromkeys(modules, True)
            if fault.module in modules and (fault.layer is None or layer_name.endswith(f".{fault.layer}")):
                targets[f"{layer_name}.{fault.module}"] = modules[fault.module]
        # Any linear, such as one of multi-token prediction, also goes by its whole name.
        named = family.renumbered(model, model.named_modules()).get(fault.module)
        if fault.module != OUTPUT_LAYER and "Linear" in type(named).__name__:
            targets[fault.module], choices[fault.module] = named, True
    may_be_elsewhere = fault.rank != rank and chunks[0].config.pipeline_model_parallel_size > 1
    if fault.module not in choices and not may_be_elsewhere:
        raise bad_spec(fault.spec, f"no linear is called {fault.module!r}; {suggest(fault.module, choices)}")
    for module in targets.values():
        _check_reach(fault, module, chunks[0])
    return targets


def _check_reach(fault: Fault, module: Any, chunk: Any) -> None:
    """Raises SDCError unless the fault can strike this module, in the number format that its tensor has."""
    dtype = chunk.config.params_dtype
    if fault.module in ATTENTION_KERNELS:
        if reason := attention_sites.unsupported_reason(fault, module, chunk.config):
            raise bad_spec(fault.spec, reason)
        is_fused = False
    elif isinstance(module, layers.ColumnParallelLinear | layers.RowParallelLinear):
        is_fused = module.gradient_accumulation_fusion
    elif not linear_class(module):
        raise bad_spec(fault.spec, f"cannot reach into {type(module).__name__}")
    elif option := te_sites.unsupported_option(chunk.config):
        raise bad_spec(fault.spec, f"cannot reach into {type(module).__name__} with {flag_for(option)}")
    else:
        is_fused = module.fuse_wgrad_accumulation
        if fault.phase == "weight":
            dtype = te_sites.typed_values(working(te_sites.first_weight(module))).dtype
    if fault.phase in FP8_PHASES:
        if not chunk.config.fp8 or not linear_class(module):
            raise bad_spec(fault.spec, f"{fault.module} does not run in FP8, so it has no {fault.phase}")
        is_e5m2 = fault.phase == "fp8_grad" and chunk.config.fp8 == "hybrid"
        dtype = torch.float8_e5m2 if is_e5m2 else torch.float8_e4m3fn
    if not dtype.is_floating_point and not fault.pattern.works_on_bits:
        raise bad_spec(fault.spec, f"that weight is stored as bytes, so it takes {BYTE_PATTERNS}")
    in_fp32 = fault.phase == "weight_grad" and is_fused and chunk.ddp_config.grad_reduce_in_fp32
    _check_format(fault, torch.float32 if in_fp32 else dtype)


def _check_format(fault: Fault, dtype: torch.dtype) -> None:
    if reason := fault.pattern.unsupported_reason(format_of(dtype)):
        raise bad_spec(fault.spec, reason)


@contextlib.contextmanager
def armed(sites: Mapping[Any, Sequence[Site]], stored: set[Tensor]) -> Iterator[None]:
    """Makes each linear visit its sites while inside. `stored` holds the model's parameters."""
    visitors = {
        linear: functools.partial(visit_all, own) for linear, own in sites.items() if linear_class(linear)
    }
    with te_sites.visiting(visitors), contextlib.ExitStack() as stack:
        local = [linear for linear in sites if linear not in visitors]
        for linear in local:
            forward = functools.partial(_faulty_forward, linear._forward_impl, sites[linear], stored)
            stack.enter_context(patched(linear, _forward_impl=forward))
        if local:
            backward = staticmethod(functools.partial(_faulty_backward, _LINEAR_FUNCTION.backward))
            stack.enter_context(patched(_LINEAR_FUNCTION, backward=backward))
        yield


@contextlib.contextmanager
def injecting(
    injector: Injector, faults: Sequence[Fault], chunks: Sequence[Any], optimizer: Any, rank: int
) -> Iterator[None]:
    """Arms this rank's faults. Raises SDCError for any rank's fault that could never strike."""
    sites: dict[Any, list[Site]] = defaultdict(list)
    in_attention: dict[Any, list[Site]] = defaultdict(list)
    of_operators: list[Site] = []
    with contextlib.ExitStack() as stack:
        for fault in faults:
            if fault.phase == "transfer":
                _check_format(fault, torch.uint8)
                if fault.rank == rank:
                    stack.enter_context(damaged_transfers(injector.add(fault, "the data that it sends")))
                continue
            if fault.phase == "operator":
                if fault.rank == rank:
                    of_operators.append(injector.add(fault, f"the operator {fault.operator}"))
                continue
            if fault.phase in update_sites.PLACES:
                is_gradient = fault.phase == "reduction"
                gradients = data_parallel_of(chunks).gradients() if is_gradient else ()
                _check_format(fault, gradients[0].dtype if gradients else torch.float32)
                if fault.rank == rank:
                    site = injector.add(fault, update_sites.PLACES[fault.phase])
                    stack.enter_context(update_sites.armed(site, chunks, optimizer))
                continue
            targets = _targets(fault, chunks, rank)
            if fault.rank != rank:
                continue
            if not targets:
                raise bad_spec(fault.spec, f"rank {rank} does not hold that part of the model")
            by_module = in_attention if fault.module in ATTENTION_KERNELS else sites
            for name, module in targets.items():
                by_module[module].append(injector.add(fault, f"the {fault.phase} of {name}"))
        stack.enter_context(armed(sites, {working(p) for chunk in chunks for p in chunk.parameters()}))
        stack.enter_context(attention_sites.armed(in_attention))
        if of_operators:
            stack.enter_context(operator_sites.armed(of_operators))
        if in_microbatches := [site for site in injector.sites if site.fault.microbatch]:
            stack.enter_context(microbatch_sites.armed(in_microbatches))
        yield
