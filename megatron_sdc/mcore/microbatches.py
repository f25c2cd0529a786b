"""Follows microbatches through the forward and backward steps of Megatron's schedules."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core.pipeline_parallel import schedules
from torch import Tensor

from megatron_sdc.checks.hooks import first_tensor
from megatron_sdc.interfaces import MicrobatchContext, Observers, StageBoundary, Tree
from megatron_sdc.mcore.batches import StepBatches
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.patch import patched

_FORWARD_STEP_SIGNATURE = inspect.signature(schedules.forward_step)


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def following(
    job: MegatronModel, observers: Observers, parts: Sequence[dict[str, Tree]] = ()
) -> Iterator[None]:
    """Tell the observers of one pass. If `parts` are given, note each chunk's first microbatch in its own."""
    forward_step, backward_step = schedules.forward_step, schedules.backward_step
    begun: set[int] = set()
    # The chunk of each first microbatch that awaits its backward, by its output.
    awaiting: dict[Tensor | None, int] = {}

    def cross(tensor: Tensor | None, *, is_forward: bool, is_entering: bool) -> None:
        for observer in observers.boundaries:
            observer(StageBoundary(is_forward, is_entering, tensor))

    def open_windows(stack: contextlib.ExitStack, chunk: int) -> None:
        for window in observers.first_microbatch:
            stack.enter_context(window(job.models[chunk]))
        if parts:
            stack.enter_context(job.noting_scales(job.models[chunk], parts[chunk].setdefault("scales", {})))

    def forward(*args: Any, **kwargs: Any) -> Any:
        call = _FORWARD_STEP_SIGNATURE.bind(*args, **kwargs).arguments
        chunk, given = job.chunks.index(call["model"]), first_tensor(call["input_tensor"])
        is_first = chunk not in begun
        begun.add(chunk)
        if is_first and parts:
            checkpoints = call.get("checkpoint_activations_microbatch")
            parts[chunk].update(
                state=job.state(job.models[chunk]), input=_copy(given), checkpoints=checkpoints
            )
        cross(given, is_forward=True, is_entering=True)
        with contextlib.ExitStack() as stack:
            if is_first:
                open_windows(stack, chunk)
            results = forward_step(*args, **kwargs)
        output = first_tensor(results[0])
        cross(None if job.models[chunk].post_process else output, is_forward=True, is_entering=False)
        if is_first:
            awaiting[output] = chunk
            if parts and call["data_iterator"] is not None:
                parts[chunk]["batches"] = list(call["data_iterator"].entries)
        return results

    def backward(input_tensor: Any, output_tensor: Any, output_tensor_grad: Any, config: Any) -> Any:
        chunk, given = awaiting.pop(first_tensor(output_tensor), None), first_tensor(output_tensor_grad)
        cross(given, is_forward=False, is_entering=True)
        with contextlib.ExitStack() as stack:
            if chunk is not None:
                open_windows(stack, chunk)
                if parts:
                    parts[chunk]["output_grad"] = _copy(given)
            gradient = backward_step(input_tensor, output_tensor, output_tensor_grad, config)
        cross(first_tensor(gradient), is_forward=False, is_entering=False)
        return gradient

    with patched(schedules, forward_step=forward, backward_step=backward):
        yield


def replay_parts(
    job: MegatronModel, parts: Tree, window: MicrobatchContext, forward_step: Any, microbatches: int
) -> None:
    """All chunks' forwards and then their backwards, in the order that they have in the real pass."""
    config, outputs = job.config, []
    for chunk, model, part in zip(job.chunks, job.models, parts, strict=True):
        job.set_state(model, part["state"])
        with window(model), job.using_scales(model, part.get("scales", {})):
            output, _ = schedules.forward_step(
                forward_step,
                StepBatches(None, part["batches"]) if "batches" in part else None,
                chunk,
                microbatches,
                part.get("input"),
                [],
                config,
                cp_group_size=job.groups.cp.size(),
                checkpoint_activations_microbatch=part.get("checkpoints"),
                is_first_microbatch=True,
                vp_stage=model.vp_stage,
                is_last_stage=model.post_process,
            )
        if not model.post_process:
            schedules.deallocate_output_tensor(output, config.deallocate_pipeline_outputs)
        outputs.append(output)
    for model, part in reversed(list(zip(job.models, parts, strict=True))):
        with window(model), job.using_scales(model, part.get("scales", {})):
            schedules.backward_step(part.get("input"), outputs.pop(), part.get("output_grad"), config)
