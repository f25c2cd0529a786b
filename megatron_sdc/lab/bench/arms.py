"""The arms that run Megatron's own checks, and the choice of an arm's class."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.training import get_args, get_run_config, training

from megatron_sdc.lab.bench import suites
from megatron_sdc.lab.bench.arm import Arm
from megatron_sdc.lab.bench.protected import ProtectedArm
from megatron_sdc.lab.bench.trainer import BenchTrainer
from megatron_sdc.mcore.flags import config_from
from megatron_sdc.mcore.patch import patched


class _CountingArm(Arm):
    runs = 0

    def attach(self) -> None:
        self.runs = 0

    def counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.runs += 1
            return function(*args, **kwargs)

        return call

    def finish(self) -> tuple[dict[str, int], list[str]]:
        steps = self.steps.due[1]
        problems = []
        if self.runs < steps:
            problems.append(f"it ran {self.runs} times in {steps} steps")
        return {self.name: self.runs}, problems


class _WeightHashArm(_CountingArm):
    """Trains as with `--check-weight-hash-across-dp-replicas-interval 1`."""

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        check = self.counted(training.check_param_hashes_across_dp_replicas)
        with (
            super().turn(),
            patched(get_run_config().train, check_weight_hash_across_dp_replicas_interval=1),
            patched(training, check_param_hashes_across_dp_replicas=check),
        ):
            yield


class _SpikeChecksArm(_CountingArm):
    """Trains as with `--check-for-spiky-loss --check-for-large-grads`."""

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        machine = get_rerun_state_machine()
        with (
            super().turn(),
            patched(get_run_config().rerun_state_machine, check_for_spiky_loss=True),
            patched(self.trainer.chunks[0].ddp_config, check_for_large_grads=True),
            patched(machine, is_unexpectedly_large=self.counted(machine.is_unexpectedly_large)),
        ):
            yield


def make(spec: suites.ArmSpec, trainer: BenchTrainer, folder: Path) -> Arm:
    if spec.kind == suites.PROTECTED:
        own = str(folder / spec.name.replace(" ", "-"))
        config = dataclasses.replace(config_from(get_args()), dir=own, **spec.settings)
        return ProtectedArm(spec.name, trainer, config)
    if spec.kind == suites.SCOUT:
        from megatron_sdc.lab.bench.scout import ScoutArm

        return ScoutArm(spec.name, trainer)
    classes = {suites.PLAIN: Arm, suites.WEIGHT_HASH: _WeightHashArm, suites.SPIKE_CHECKS: _SpikeChecksArm}
    return classes[spec.kind](spec.name, trainer)
