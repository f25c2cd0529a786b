"""Keeps the warm-up and the capture of Megatron's CUDA graphs as they are, however often a step is run.

The engine's graphs are captured between steps and need none of this. Megatron's own graphs of layers are
captured at the end of the first step's schedule, and that of a whole iteration in place of one step's.
"""

import contextlib
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer.cuda_graphs import _CudagraphGlobalRecord
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from torch import Tensor

from megatron_sdc.mcore import eager
from megatron_sdc.mcore.attributes import Attributes
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.replay_state import rng_state, set_rng_state
from megatron_sdc.mcore.te.replay import with_scratch_caches
from megatron_sdc.state.paced_copy import wait_for_pacer

type Loss = tuple[Tensor, Tensor | None]
"""A microbatch's loss, and its number of tokens if the loss is their sum."""

_TRAINING = "training"
# The memory to which each replay of a whole iteration's graph writes its losses.
_losses: weakref.WeakKeyDictionary[Any, list[Loss]] = weakref.WeakKeyDictionary()


def _iteration_graph() -> Any:
    return FullCudaGraphWrapper.cuda_graph[_TRAINING]


def capturing_after_snapshots() -> AbstractContextManager[None]:
    """Makes each capture wait for the snapshot's thread, whose calls into CUDA would invalidate it."""
    enter: Any = torch.cuda.graph.__enter__

    def wait_and_enter(capture: Any) -> Any:
        wait_for_pacer()
        return enter(capture)

    return patched(torch.cuda.graph, __enter__=wait_and_enter)


class StepGraphs:
    """The graphs during one step. In a job without them, it does nothing."""

    def __init__(self, model: MegatronModel) -> None:
        self._model = model
        kind = model.config.cuda_graph_impl
        self.is_whole_iteration: bool = kind == "full_iteration"
        """Whether the pass is or will be one graph. Observers would be captured, and then never called."""
        self._is_recording = kind == "local" and not _CudagraphGlobalRecord.cudagraph_created
        self._had_iteration_graph = self.replays_iteration
        self._is_capture_due = False

    @property
    def replays_iteration(self) -> bool:
        return self.is_whole_iteration and _iteration_graph() is not None

    @property
    def hides_losses(self) -> bool:
        """Whether the iteration was captured while the checks were paused."""
        return self.replays_iteration and _iteration_graph() not in _losses

    def note_loss(self, loss: Loss) -> None:
        if self.is_whole_iteration and torch.cuda.is_current_stream_capturing():
            _losses.setdefault(_iteration_graph(), []).append(loss)

    def replayed_losses(self) -> list[Loss]:
        """Returns the losses of the latest replay of the iteration, which the next one overwrites."""
        return _losses.get(_iteration_graph(), [])

    def first_pass(self) -> AbstractContextManager[None]:
        """Leaves the capture of the layers to `capture`, so that it starts from the pass that is kept."""
        # With this factor, Megatron may run the schedule twice, and counts on a capture in between.
        if not self._is_recording or getattr(self._model.config, "moe_expert_rank_capacity_factor", None):
            return contextlib.nullcontext()
        return patched(schedules, create_cudagraphs=lambda: setattr(self, "_is_capture_due", True))

    def capture(self) -> None:
        if self._is_capture_due:
            self._is_capture_due = False
            schedules.create_cudagraphs()

    @contextlib.contextmanager
    def later_pass(self) -> Iterator[None]:
        """Goes around a recompute, and around the rewind before it."""
        if self.is_whole_iteration and not self.replays_iteration:
            # The wrapper captures when its count reaches the number of warm-up steps.
            FullCudaGraphWrapper.curr_iteration[_TRAINING] -= 1
        with self.keeping_capture(), self._without_recording():
            yield

    def stage_weights(self) -> None:
        """Writes MXFP8's weights to the cleared gradient buffer again, if the graph gathers them there."""
        config = self._model.chunks[0].ddp_config
        if config.reuse_grad_buf_for_mxfp8_param_ag and config.overlap_param_gather:
            self._model.optimizer.cast_again()

    @contextlib.contextmanager
    def replaying_step(self) -> Iterator[None]:
        """Goes around the replay of a whole step. Graphs of layers serve it, so it needs no more memory."""
        with self._without_recording(), contextlib.ExitStack() as stack:
            if self.is_whole_iteration:
                # The graph holds the reduction, and pointers to the cached weights.
                stack.enter_context(eager.without_iteration_graph())
                stack.enter_context(with_scratch_caches(self._model.root))
            yield

    @contextlib.contextmanager
    def keeping_capture(self) -> Iterator[None]:
        """Goes around what rewinds a step. If that step has captured, the graphs keep what they point to."""
        has_local = self._is_recording and _CudagraphGlobalRecord.cudagraph_created
        if not (has_local or (self.replays_iteration and not self._had_iteration_graph)):
            yield
            return
        model, generators = self._model, rng_state()
        attributes = Attributes(model.root, lambda _: "").mark()._replace(generators={}, tensors={})
        logged = get_moe_metrics_tracker().metrics
        captured = dict(logged)
        yield
        state = model.state(model.root)
        attributes.rewind()
        model.set_state(model.root, state)
        for name, entry in captured.items():
            if logged.get(name) is not entry:
                entry.values[:] = logged[name].values if name in logged else 0
                logged[name] = entry
        if has_local:
            # The capture's warm-up has drawn from them too.
            set_rng_state(generators)

    @contextlib.contextmanager
    def _without_recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._is_recording:
                stack.enter_context(eager.without_local_graphs())
                stack.enter_context(patched(schedules, create_cudagraphs=lambda: None))
            yield
