"""The injector's life cycle. It runs with or without the checks."""

import contextlib
from collections.abc import Sequence
from typing import Any

from megatron.training.callbacks import Callback

from megatron_sdc.adapters.fault_sites import injecting
from megatron_sdc.adapters.startup import on_all_ranks_or_none, world_group
from megatron_sdc.faults.injector import Injector, announce
from megatron_sdc.faults.spec import parse_fault


class InjectionCallback(Callback):  # type: ignore[misc]
    def __init__(self, specs: Sequence[str]) -> None:
        self._faults = [parse_fault(spec) for spec in specs]
        self._injector = Injector()
        self._armed = contextlib.ExitStack()

    def on_data_init_start(self, context: Any) -> None:
        world = world_group()
        own = [fault for fault in self._faults if fault.rank == world.rank]
        with on_all_ranks_or_none(world):
            self._injector = self._armed.enter_context(injecting(own, context.model))
        if world.rank == 0:
            rule = "!" * 80
            warning = "FAULT INJECTION IS ON. This run is corrupted on purpose; do not keep what it trains."
            announce(rule, warning, *(f"  {fault.spec}" for fault in self._faults), rule)

    def on_train_step_start(self, context: Any) -> None:
        self._injector.begin_step(context.train_state.iteration + 1)

    def on_train_end(self, context: Any) -> None:
        self._injector.report()
        self._armed.close()
