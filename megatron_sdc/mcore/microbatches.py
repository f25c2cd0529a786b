"""Follows microbatches through the forward and backward steps of Megatron's schedules."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from megatron.core.pipeline_parallel import schedules
from torch import Tensor

from megatron_sdc.checks.hooks import first_tensor
from megatron_sdc.interfaces import MicrobatchContext, Observers, StageBoundary, Tree
from megatron_sdc.mcore.batches import StepBatches
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.models.stage import has_loss
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.relay import Relay

_FORWARD_STEP_PARAMETERS = tuple(inspect.signature(schedules.forward_step).parameters)


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def following(
    model: MegatronModel, observers: Observers, recordings: Mapping[int, Sequence[dict[str, Tree]]]
) -> Iterator[None]:
    """Lets the observers see each microbatch of one pass enter and leave each model chunk.

    `recordings` has a part for each chunk of some microbatches. Those receive what `replay_parts` needs.
    """
    forward_step = schedules.forward_step
    backward_step = schedules.backward_step
    begun: Counter[int] = Counter()
    # The chunk and the number of each watched microbatch that awaits its backward, by its output.
    awaiting: dict[Tensor | None, tuple[int, int]] = {}

    def show_boundary(tensor: Tensor | None, *, is_forward: bool, is_entering: bool) -> None:
        for observer in observers.boundaries:
            observer(StageBoundary(is_forward, is_entering, tensor))

    def enter(stack: contextlib.ExitStack, chunk: int, number: int) -> None:
        module = model.models[chunk]
        for context in observers.microbatches.get(number, ()):
            stack.enter_context(context(module))
        if number in recordings:
            stack.enter_context(
                model.noting_scales(module, recordings[number][chunk].setdefault("scales", {}))
            )

    def forward(*args: Any, **kwargs: Any) -> Any:
        call = dict(zip(_FORWARD_STEP_PARAMETERS, args, strict=False), **kwargs)
        chunk, batches = model.chunks.index(call["model"]), call["data_iterator"]
        given = first_tensor(call["input_tensor"])
        number = begun[chunk]
        begun[chunk] += 1
        if number in recordings:
            part, checkpoints = recordings[number][chunk], call.get("checkpoint_activations_microbatch")
            part.update(state=model.state(model.models[chunk]), input=_copy(given), checkpoints=checkpoints)
            first_batch = 0 if batches is None else batches.position
        show_boundary(given, is_forward=True, is_entering=True)
        with contextlib.ExitStack() as stack:
            enter(stack, chunk, number)
            results = forward_step(*args, **kwargs)
        output = first_tensor(results[0])
        show_boundary(None if has_loss(model.models[chunk]) else output, is_forward=True, is_entering=False)
        if number in recordings or number in observers.microbatches:
            awaiting[output] = chunk, number
        if number in recordings and batches is not None:
            part["batches"] = batches.all()[first_batch : batches.position]
        return results

    def backward(input_tensor: Any, output_tensor: Any, output_tensor_grad: Any, config: Any) -> Any:
        watched = awaiting.pop(first_tensor(output_tensor), None)
        given = first_tensor(output_tensor_grad)
        show_boundary(given, is_forward=False, is_entering=True)
        with contextlib.ExitStack() as stack:
            if watched:
                chunk, number = watched
                enter(stack, chunk, number)
                if number in recordings:
                    recordings[number][chunk]["output_grad"] = _copy(given)
            gradient = backward_step(input_tensor, output_tensor, output_tensor_grad, config)
        show_boundary(first_tensor(gradient), is_forward=False, is_entering=False)
        return gradient

    with patched(schedules, forward_step=forward, backward_step=backward):
        yield


def replay_parts(
    model: MegatronModel,
    parts: Tree,
    context: MicrobatchContext,
    forward_step: Callable[..., Any],
    relay: Relay | None = None,
) -> None:
    """Replays a microbatch: all chunks' forwards, then their backwards, as in the real pass.

    The ranks of a model-parallel group call it together. Nothing goes to another pipeline stage, unless
    there is a `relay`. Then all stages call it together, and `parts` keep what the others have sent.
    """
    config = model.config
    passes = []
    for number, (chunk, module, part) in enumerate(zip(model.chunks, model.models, parts, strict=True)):
        if relay and (received := relay.receive(number, is_forward=True)) is not None:
            part["input"] = received.requires_grad_()
        # The origin's own replay must leave the recording as it is.
        given = _copy(part.get("input"))
        model.set_state(module, part["state"])
        with context(module), model.using_scales(module, part.get("scales", {})):
            output, _ = schedules.forward_step(
                forward_step,
                StepBatches(None, part["batches"]) if "batches" in part else None,
                chunk,
                parts[0]["microbatches"],
                given,
                [],
                config,
                cp_group_size=model.groups.cp.size(),
                checkpoint_activations_microbatch=part.get("checkpoints"),
                is_first_microbatch=parts[0]["is_first"],
                vp_stage=module.vp_stage,
                is_last_stage=module.post_process,
            )
        if relay:
            relay.send(number, output, is_forward=True)
        if not module.post_process:
            schedules.deallocate_output_tensor(output, config.deallocate_pipeline_outputs)
        passes.append((number, module, part, given, output))
    while passes:
        number, module, part, given, output = passes.pop()
        if relay:
            part["output_grad"] = relay.receive(number, is_forward=False)
        with context(module), model.using_scales(module, part.get("scales", {})):
            gradient = schedules.backward_step(given, output, _copy(part.get("output_grad")), config)
        if relay:
            relay.send(number, gradient, is_forward=False)
