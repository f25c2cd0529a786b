"""Where Megatron-LM's trainer keeps its settings and counters: since 0.21 in objects, before in `args`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import megatron.training
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.training import checkpointing, get_args, training

from megatron_sdc.mcore.compat import has_run_config, probe
from megatron_sdc.mcore.patch import patched

_IS_RECENT = has_run_config()
_TAKES_ON_SAVED = "on_saved" in inspect.signature(checkpointing.save_checkpoint).parameters
_COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
READS_LATEST_STATE = _IS_RECENT
"""Whether the trainer resumes from the step in latest_train_state.pt, and not from that in the text file."""


def checkpoint_settings() -> Any:
    """Returns the trainer's own object that has the fields of `CheckpointConfig`."""
    return megatron.training.get_run_config().checkpoint if _IS_RECENT else get_args()


def loop_settings() -> Any:
    """Returns the trainer's own object that has the fields of `TrainingConfig`."""
    return megatron.training.get_run_config().train if _IS_RECENT else get_args()


def saves_optimizer() -> bool:
    return bool(checkpoint_settings().save_optim if _IS_RECENT else not get_args().no_save_optim)


def loads_optimizer() -> bool:
    return bool(checkpoint_settings().load_optim if _IS_RECENT else not get_args().no_load_optim)


def saving_everything() -> contextlib.AbstractContextManager[None]:
    """Returns a context inside which a save holds the optimizer and the RNG, whatever the settings say."""
    if _IS_RECENT:
        return patched(checkpoint_settings(), save_optim=True, save_rng=True)
    return patched(get_args(), no_save_optim=None, no_save_rng=None)


def is_finetune() -> bool:
    return bool(megatron.training.get_train_state().effective_finetune if _IS_RECENT else get_args().finetune)


def steps_done() -> int:
    """Returns the number of completed steps. It is valid only when training or a step starts."""
    if _IS_RECENT:
        return int(megatron.training.get_train_state().iteration)
    return int(max(get_args().iteration, get_args().curr_iteration))


def consumed_samples() -> int:
    holder = megatron.training.get_train_state() if _IS_RECENT else get_args()
    return int(holder.consumed_train_samples)


def counters() -> list[tuple[object, dict[str, Any]]]:
    """Returns the counters that a checkpoint stores, as objects with the present values of attributes."""
    found: list[tuple[object, dict[str, Any]]] = []
    if hasattr(megatron.training, "get_train_state"):
        state = megatron.training.get_train_state()
        found.append((state, dict(vars(state))))
    if not _IS_RECENT:
        found.append((get_args(), {name: getattr(get_args(), name) for name in _COUNTERS}))
    return found


def operations_so_far(samples_of_this_launch: int) -> float:
    """Returns the run's count of floating-point operations, which a checkpoint stores."""
    if _IS_RECENT:
        return float(megatron.training.get_train_state().num_floating_point_operations_so_far)
    # The loop keeps its sum to itself.
    since = training.num_floating_point_operations(get_args(), samples_of_this_launch)
    return float(get_args().num_floating_point_operations_so_far + since)


def result_of_a_stop(exit_code: int) -> tuple[Any, ...]:
    """Returns the result of `train_step` that makes the loop exit.

    The loop then saves no checkpoint of this step, but completes the saves that are under way.
    """
    skipped = True
    should_checkpoint = False
    should_exit = True
    statistics = (None, None, 0, None, get_num_microbatches())
    return ({}, skipped, should_checkpoint, should_exit, exit_code, *statistics)[: probe.result_length()]


@contextlib.contextmanager
def loading_step(step: int) -> Iterator[None]:
    """Makes a load inside take the checkpoint of this step.

    Megatron would read its tracker file first, which a kill may have cut short.
    """
    if _IS_RECENT:
        with patched(checkpointing, _resolve_load_iteration=lambda *args, **kwargs: (step, False, "")):
            yield
        return
    read_metadata = checkpointing.read_metadata
    tracker = checkpointing.get_checkpoint_tracker_filename(get_args().load)

    def read_tracker(path: str) -> Any:
        # Non-persistent checkpoints have a tracker file of their own.
        return (step, False) if path == tracker else read_metadata(path)

    with patched(checkpointing, read_metadata=read_tracker), patched(get_args(), ckpt_step=step):
        yield


def save_and_then(save: Callable[..., Any], call: inspect.BoundArguments, then: Callable[[], None]) -> Any:
    """Calls `save`, and `then` once the checkpoint is complete, which with `--async-save` is steps later."""
    if _TAKES_ON_SAVED:
        theirs = call.arguments.get("on_saved")

        def on_saved() -> None:
            then()
            if theirs:
                theirs()

        call.arguments["on_saved"] = on_saved
        return save(*call.args, **call.kwargs)
    schedule = checkpointing.schedule_async_save
    waiting = [then]

    def with_ours(request: Any) -> None:
        while waiting:
            request.add_finalize_fn(waiting.pop())
        schedule(request)

    with patched(checkpointing, schedule_async_save=with_ours):
        result = save(*call.args, **call.kwargs)
    if waiting:
        then()
    return result
