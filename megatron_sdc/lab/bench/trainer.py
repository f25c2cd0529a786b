"""Megatron's own set-up, `train_step` and logging, for several models in one process."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import check_param_hashes_across_dp_replicas, get_model_config, unwrap_model
from megatron.training import get_run_config, get_timers, get_train_state, training
from megatron.training.callbacks import CallbackManager
from torch import nn

from megatron_sdc.lab.bench.timing import MEGATRON, REST, SNAPSHOT, Sections
from megatron_sdc.lab.demo import train_gpt
from megatron_sdc.mcore import flags
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.startup import world_group
from megatron_sdc.mcore.wheel import use_built_helpers


class _ReadyError(Exception):
    """Leaves `pretrain` where it would begin its loop."""


class BenchTrainer:
    """Steps one model and its optimizer. `built` is what `setup_model_and_optimizer` has returned."""

    def __init__(self, built: tuple[Any, Any, Any], batches: Any) -> None:
        self.chunks, self.optimizer, self.scheduler = built
        self.layers = [layer for model in unwrap_model(self.chunks) for layer in model.decoder.layers]
        self.skipped = 0
        self.sections = sections = Sections(world_group().device)
        self.callbacks = CallbackManager()
        self._batches = batches
        self._logged: dict[str, Any] = {}
        self._config = get_model_config(self.chunks[0])
        self._schedule = sections.timed(MEGATRON, get_forward_backward_func())
        self._train_step = sections.timed(MEGATRON, training.train_step)
        self.optimizer.step = sections.timed(MEGATRON, self.optimizer.step)
        self._training_log = sections.timed(MEGATRON, training.training_log)
        # This is the first read of the device after a step, so it is the one that a copy would hold up.
        self._loss_scale = sections.timed(SNAPSHOT, lambda: self.optimizer.get_loss_scale().item())
        for chunk in self.chunks:
            chunk.train()

    def weights(self) -> list[nn.Parameter]:
        return [weight for chunk in self.chunks for weight in chunk.parameters()]

    def state_bytes(self) -> int:
        """Returns the size of the weights, gradients, masters and moments."""
        tensors = [*self.weights(), *(getattr(weight, "main_grad", None) for weight in self.weights())]
        for part in getattr(self.optimizer, "chained_optimizers", [self.optimizer]):
            for master, state in getattr(part.optimizer, "state", {}).items():
                tensors += [master, *state.values()]
        storages = [
            t.untyped_storage() for t in tensors if type(t) in (torch.Tensor, nn.Parameter) and t is not None
        ]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def hash_weights(self) -> bool:
        return bool(check_param_hashes_across_dp_replicas(self.chunks, cross_check=True))

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Sets what Megatron's `train` sets before its loop, for one turn: all models share one config."""
        run = get_run_config()

        def each(method: str, is_used: bool) -> Any:
            if not is_used:
                return None
            methods = [getattr(chunk, method) for chunk in self.chunks]
            return methods if len(methods) > 1 else methods[0]

        overlaps = run.ddp.overlap_grad_reduce
        return patched(
            self._config,
            grad_scale_func=self.optimizer.scale_loss,
            timers=get_timers(),
            no_sync_func=each("no_sync", overlaps),
            grad_sync_func=each("start_grad_sync", overlaps and run.dist.align_grad_reduce),
            param_sync_func=each(
                "start_param_sync", run.optimizer.overlap_param_gather and run.ddp.align_param_gather
            ),
            finalize_model_grads_func=self._config.finalize_model_grads_func or finalize_model_grads,
        )

    def step(self, number: int, train_step: Callable[..., Any] | None = None) -> None:
        """Runs one round of Megatron's loop: the step, and then its reads, logging and callbacks."""
        get_train_state().iteration = number - 1
        trained = self.chunks, self.optimizer, self.scheduler
        self.callbacks.trigger("on_train_step_start")
        losses, is_skipped, _, should_exit, exit_code, norm, zeros, logit, *_ = (
            train_step or self.train_step
        )(train_gpt.forward_step, self._batches, *trained, self._config, self._schedule, iteration=number - 1)
        self.callbacks.trigger("on_train_step_end")
        if is_skipped:
            self.skipped += 1
        if should_exit:
            raise SystemExit(f"step {number} stopped the job, with exit code {exit_code}")
        self._training_log(
            losses,
            self._logged,
            learning_rate=training.get_canonical_lr_for_logging(self.optimizer.param_groups),
            iteration=number,
            loss_scale=self._loss_scale(),
            report_memory_flag=False,
            skipped_iter=is_skipped,
            grad_norm=norm,
            params_norm=None,
            num_zeros_in_grad=zeros,
            max_attention_logit=logit,
            model=self.chunks,
            callback_manager=self.callbacks,
        )
        training.post_training_step_callbacks(*trained, number, None, 0.0)

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        """Calls Megatron's `train_step`, without charging it for wrappers of its schedule and update."""
        if self.sections.current is None:
            return self._train_step(*args, **kwargs)
        *others, schedule = args[:7]
        ours = functools.partial(self.sections.timed, REST)
        with patched(self.optimizer, step=ours(self.optimizer.step)):
            return self._train_step(*others, ours(schedule), *args[7:], **kwargs)


def set_up(count: int) -> list[BenchTrainer]:
    """Builds `count` models with the same weights and one data loader. All ranks call it, once."""
    build = training.setup_model_and_optimizer
    builders = []
    trainers = []

    def noting(*args: Any, **kwargs: Any) -> Any:
        builders.append(functools.partial(build, *args, **kwargs))
        return builders[0]()

    def instead_of_training(
        _: Any, model: Any, optimizer: Any, scheduler: Any, batches: Any, *rest: Any, **named: Any
    ) -> None:
        trainers.append(BenchTrainer((model, optimizer, scheduler), batches))
        trainers.extend(BenchTrainer(builders[0](), batches) for _ in range(count - 1))
        get_timers()("interval-time", log_level=0).start()
        raise _ReadyError

    # Only the flags are installed: the arms attach the callbacks themselves.
    flags.add_to_megatron()
    use_built_helpers()
    with (
        patched(training, setup_model_and_optimizer=noting, train=instead_of_training),
        contextlib.suppress(_ReadyError),
    ):
        train_gpt.main()
    for trainer in trainers[1:]:
        with torch.no_grad():
            for weight, first in zip(trainer.weights(), trainers[0].weights(), strict=True):
                weight.copy_(first)
        trainer.optimizer.reload_model_params()
    return trainers
