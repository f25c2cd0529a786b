"""Megatron's own `train_step`, one step at a time, on a state that can be taken back."""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.rerun_state_machine import RerunDataIterator, get_rerun_state_machine
from megatron.core.utils import unwrap_model
from megatron.training import get_run_config, initialize, training
from megatron.training.losses import build_loss_func
from torch import Tensor

from megatron_sdc.comm.group import Group
from megatron_sdc.lab.campaign.state_snapshot import StateSnapshot
from megatron_sdc.lab.campaign.workload import ModelSpec, Text
from megatron_sdc.lab.faults.callback import InjectionCallback
from megatron_sdc.lab.faults.injector import Injector
from megatron_sdc.mcore import te
from megatron_sdc.mcore.compat.state import steps_done
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.replay_state import ModuleState
from megatron_sdc.mcore.startup import world_group
from megatron_sdc.mcore.train_step import MegatronStep

_HELD_OUT_TOKENS_AT_ONCE = 4096


@dataclass(frozen=True)
class StepOutput:
    loss: float = math.nan
    gradient_norm: float | None = None
    is_skipped: bool = False
    is_stopped: bool = False
    """Whether the protection has stopped the run, so that there was no update."""


class CampaignTrainer:
    """Trains one rank's model. A step is `begin_step`, `compute_step` and `end_step`, on all ranks."""

    def __init__(self, context: Any, model: ModelSpec, text: Text) -> None:
        self.context = context
        self.world = world_group()
        self._replicas = Group(parallel_state.get_data_parallel_group(), self.world.device)
        self._spec = model
        self._text = text
        self._gpt = gpt = unwrap_model(context.model[0])
        self.weights = [parameter.data for parameter in gpt.parameters()]
        self.optimizers = getattr(context.optimizer, "chained_optimizers", [context.optimizer])
        self._module_state = ModuleState(gpt)
        self._seed = 0
        self._schedule = get_forward_backward_func()
        self._loss = build_loss_func(get_run_config())
        self._positions = torch.arange(model.sequence, device=self.world.device)
        self._injection: InjectionCallback | None = None
        self.largest_logit = math.nan
        """The largest attention logit of the current step's latest real pass."""
        self.passes = 0
        """The number of real passes that the current step has had."""
        gpt.config.timers = None
        for part in self.optimizers:
            if type(part.optimizer) is torch.optim.AdamW:
                # This is what a GPU does. On a CPU, torch would loop over the parameters in Python.
                for group in part.optimizer.param_groups:
                    group["foreach"] = True
        self._watch_logits()
        self._beginning = self.mark()

    @property
    def step(self) -> int:
        """Returns the number of the last step that was finished."""
        return int(self.context.train_state.iteration)

    def mark(self, *others: object) -> Callable[[], None]:
        """Returns a function that takes training, and the `others`, back to where they are now."""
        context = self.context
        inner = [(part.optimizer.state, part.optimizer.param_groups) for part in self.optimizers]
        whole = (context.scheduler, context.train_state, get_rerun_state_machine(), *self._scalers())
        state_snapshot = StateSnapshot(self.weights, inner, list(map(vars, whole)), *others)
        module_state = self._module_state.save()

        def go_back() -> None:
            state_snapshot.restore()
            self._module_state.load(module_state)

        return go_back

    def begin(self, seed: int) -> None:
        """Goes back to before step 1, with the first weights and the data of this seed."""
        self._beginning()
        self._seed = seed
        generator = torch.Generator().manual_seed(seed)
        # A matrix's values are independent draws, so shuffling them is as good as a new draw.
        for matrix in (weight.view(-1) for weight in self.weights if weight.ndim > 1):
            matrix.copy_(matrix[torch.randperm(len(matrix), generator=generator).to(matrix.device)])
        self.context.optimizer.reload_model_params()
        initialize._set_random_seed(seed)

    def state(self) -> list[Tensor]:
        """Returns all that later steps depend on, apart from counters."""
        tensors = [*self.weights, *self._optimizer_state(), *(scaler.scale for scaler in self._scalers())]
        if scales := te.scales(self._gpt):
            tensors.append(scales[1])
        return tensors

    def take_first_replicas_state(self) -> None:
        """Copies that state, as a restart from its checkpoint would. All ranks call it together."""
        is_sharded = self.context.model[0].ddp_config.use_distributed_optimizer
        for tensor in (*self.weights, *([] if is_sharded else self._optimizer_state())):
            self._replicas.broadcast_tensor(self._replicas.ranks[0], tensor.data)

    @contextlib.contextmanager
    def injecting(self, spec: str) -> Iterator[Injector]:
        """Arms the fault for the length of the block, and yields this rank's injector."""
        self._injection = injection = InjectionCallback([spec], None, steps_done)
        injection.arm(self.context.model, self.context.optimizer)
        replay = MegatronStep.replay_microbatch

        def replay_without_one_off_faults(*args: Any) -> None:
            """Replays with the one-off faults held back.

            Such a fault must hit the same real work under every protection, and no replay.
            """
            waiting = [site for site in injection.injector.sites if site.fault.mode == "once"]
            with contextlib.ExitStack() as stack:
                for site in waiting:
                    stack.enter_context(patched(site, strike=lambda tensor: None))
                replay(*args)

        try:
            with patched(MegatronStep, replay_microbatch=replay_without_one_off_faults):
                yield injection.injector
        finally:
            self._injection = None
            injection.disarm()

    def begin_step(self) -> None:
        self.largest_logit = math.nan
        self.passes = 0
        if self._injection:
            self._injection.on_train_step_start(self.context)

    def compute_step(self) -> StepOutput:
        """Runs forward, backward and the update. It may be repeated, after going back to a mark."""
        context = self.context
        samples = self._spec.micro_batch * self._spec.microbatches
        rows = self._text.training(
            self._seed, self.step + 1, parallel_state.get_data_parallel_rank(), samples
        )
        microbatches = torch.from_numpy(rows).to(self.world.device).split(self._spec.micro_batch)
        batches = RerunDataIterator(map(self._batch, microbatches))
        parts = context.model, context.optimizer, context.scheduler, self._gpt.config, self._schedule
        losses, is_skipped, _, should_exit, _, norm, *_ = training.train_step(
            self._forward_step, batches, *parts, iteration=self.step
        )
        if should_exit:
            return StepOutput(is_stopped=True)
        return StepOutput(float(losses["lm loss"]), None if norm is None else float(norm), bool(is_skipped))

    def end_step(self) -> None:
        self.context.train_state.iteration += 1
        self.context.train_state.consumed_train_samples += get_run_config().train.global_batch_size

    def held_out_loss(self) -> float:
        """Returns the loss of this rank's weights, without the fault. It leaves no trace in the state."""
        rows = torch.from_numpy(self._text.held_out()).to(self.world.device)
        before = self._module_state.save()
        total = 0.0
        if self._injection:
            self._injection.injector.begin_step(0)
        # FP8 linears would go on with the weights that they cast before the update.
        self._gpt.set_is_first_microbatch()
        with torch.no_grad():
            for part in rows.split(max(1, _HELD_OUT_TOKENS_AT_ONCE // self._spec.sequence)):
                total += float(self._forward_step(iter([self._batch(part)]), self._gpt)[0].double().sum())
        self._module_state.load(before)
        return total / rows[:, 1:].numel()

    def _scalers(self) -> list[Any]:
        return [part.grad_scaler for part in self.optimizers if getattr(part, "grad_scaler", None)]

    def _optimizer_state(self) -> list[Tensor]:
        tensors = []
        for inner in (part.optimizer for part in self.optimizers):
            for master in (master for group in inner.param_groups for master in group["params"]):
                state = inner.state.get(master, {})
                tensors += [master, *(state[key] for key in ("exp_avg", "exp_avg_sq") if key in state)]
        return tensors

    def _batch(self, rows: Tensor) -> dict[str, Tensor]:
        return {"tokens": rows[:, :-1].contiguous(), "labels": rows[:, 1:].contiguous()}

    def _forward_step(self, batches: Iterator[Any], model: Any, *args: Any) -> tuple[Tensor, Any]:
        batch = next(batches)
        losses = model(
            batch["tokens"], self._positions.expand_as(batch["tokens"]), None, labels=batch["labels"]
        )
        return losses, functools.partial(self._loss, torch.ones_like(losses))

    def _watch_logits(self) -> None:
        """Installs the hooks that keep `largest_logit` and `passes`.

        Only a real pass ends by finalizing gradients, and the audits' replays lie before and after it.
        """
        config = self._gpt.config
        recent: deque[Tensor] = deque(maxlen=self._spec.layers * self._spec.microbatches)
        finalize = config.finalize_model_grads_func

        def note_scores(module: Any, inputs: Any) -> None:
            recent.append(inputs[0].detach().tril().amax())

        def note_product(module: Any, inputs: Any) -> None:
            query, key = (value.detach().permute(1, 2, 0, 3) for value in inputs[:2])
            note_scores(module, [query @ key.mT / math.sqrt(query.shape[-1])])

        def end_of_pass(*args: Any, **kwargs: Any) -> None:
            self.largest_logit = float(torch.stack(list(recent)).amax())
            self.passes += 1
            finalize(*args, **kwargs)

        for attention in (layer.self_attention.core_attention for layer in self._gpt.decoder.layers):
            if hasattr(attention, "scale_mask_softmax"):
                attention.scale_mask_softmax.register_forward_pre_hook(note_scores)
            else:
                # A fused kernel keeps its scores to itself.
                attention.register_forward_pre_hook(note_product)
        config.finalize_model_grads_func = end_of_pass
