"""The checks' life cycle, and the wrapper around Megatron's `train_step`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.training import get_args, training
from megatron.training.callbacks import Callback

from megatron_sdc.adapters import survey
from megatron_sdc.adapters.model import MegatronJob
from megatron_sdc.adapters.startup import on_all_ranks_or_none, world_group
from megatron_sdc.adapters.support import check_options
from megatron_sdc.adapters.work import MegatronWork
from megatron_sdc.config import SDCConfig, flag_of
from megatron_sdc.errors import EXIT_STOPPED, SDCError, exit_with
from megatron_sdc.fingerprint import verify_device
from megatron_sdc.peers.identity import Identity, identify
from megatron_sdc.peers.ring import Peers
from megatron_sdc.report.events import EventFiles
from megatron_sdc.report.reporter import Reporter
from megatron_sdc.report.startup import count
from megatron_sdc.step.guard import Guard
from megatron_sdc.step.plan import make_plan

_TRAIN_STEP_SIGNATURE = inspect.signature(training.train_step)


class _StopError(Exception):
    """Leaves `train_step` between the backward pass and the update."""


class ProtectionCallback(Callback):  # type: ignore[misc]
    def __init__(self, config: SDCConfig) -> None:
        self._config = config
        self._step = 0
        self._guarded_step = 0

    def on_setup_start(self, context: Any) -> None:
        """Fail early, before the model is built and a checkpoint is loaded."""
        args, self._world = get_args(), world_group()
        files = None
        self._require_same_flags()
        with on_all_ranks_or_none(self._world):
            # Again, because a script's defaults and a checkpoint's arguments arrive after parsing.
            check_options(args)
            verify_device(self._world.device)
            if self._world.rank == 0:
                files = EventFiles(self._folder(args.save))
                files.open()
        identities = self._world.gather(dataclasses.astuple(identify(self._world.device)))
        self._devices = [Identity(*identity) for identity in identities.values()]
        self._reporter = Reporter(self._config, self._devices, files)

    def on_train_start(self, context: Any) -> None:
        with on_all_ranks_or_none(self._world):
            self._job = job = MegatronJob(context.model, context.optimizer, self._world.device, get_args())
        with on_all_ranks_or_none(self._world):
            layout = survey.find_layout(job, self._world)
        workload = survey.measure_workload(job, layout, self._world)
        nodes = [device.node for device in self._devices]
        plan = make_plan(self._config, workload, layout.replicas, [device.kind for device in self._devices])
        self._step = context.train_state.iteration
        peers, observe = Peers(layout, self._world, nodes), self._config.mode == "observe"
        self._guard = Guard(job, peers, plan, self._reporter, first_step=self._step + 1, observe=observe)
        description = (
            f"{survey.describe(job, layout)} on {count(len(set(nodes)), 'node')} ({self._devices[0].kind}), "
            f"{count(job.config.num_layers, 'layer')}, microbatches per step: {workload.microbatches}"
        )
        self._reporter.start(self._step + 1, plan, description)
        self._train_step = training.train_step
        training.train_step = self._guarded_train_step

    def on_train_step_start(self, context: Any) -> None:
        self._step = context.train_state.iteration + 1

    def on_train_step_end(self, context: Any) -> None:
        if self._guarded_step != self._step:
            exit_with("the step ran unchecked: this script replaces Megatron's train_step or its schedule")

    def on_train_end(self, context: Any) -> None:
        training.train_step = self._train_step
        self._reporter.summary(self._step, self._guard.runs)

    def _guarded_train_step(self, *args: Any, **kwargs: Any) -> Any:
        call = _TRAIN_STEP_SIGNATURE.bind(*args, **kwargs)
        schedule = call.arguments["forward_backward_func"]
        call.arguments["forward_backward_func"] = functools.partial(self._guarded_schedule, schedule)
        try:
            return self._train_step(*call.args, **call.kwargs)
        except _StopError:
            # Megatron's own way out: no checkpoint of this step, but saves under way are completed.
            skipped, should_checkpoint, should_exit = True, False, True
            statistics = (None, None, 0, None, get_num_microbatches())
            return ({}, skipped, should_checkpoint, should_exit, EXIT_STOPPED, *statistics)

    def _guarded_schedule(self, schedule: Callable[..., Any], **arguments: Any) -> Any:
        self._guarded_step = self._step
        try:
            work = MegatronWork(self._job, self._step, schedule, arguments)
        except SDCError as error:
            exit_with(error)
        if not self._guard.run(work):
            raise _StopError
        return work.keep()

    def _folder(self, checkpoints: str | None) -> Path:
        default = Path(checkpoints if checkpoints and "://" not in checkpoints else ".") / "sdc"
        try:
            return Path(self._config.dir or default).expanduser().absolute()
        except RuntimeError as error:
            raise SDCError(f"--sdc-dir: cannot find {self._config.dir!r}: {error}") from error

    def _require_same_flags(self) -> None:
        """Ranks that disagreed on when to check would wait for each other forever."""
        settings = self._world.gather(
            dataclasses.asdict(dataclasses.replace(self._config, dir=None, inject=()))
        )
        with on_all_ranks_or_none(self._world):
            for rank, own in settings.items():
                for field in own:
                    if own[field] != settings[0][field]:
                        raise SDCError(f"{flag_of(field)} differs between rank 0 and rank {rank}")
