"""The injector's life cycle. It runs with or without the checks."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_sdc.comm.identity import node_name
from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.lab.faults.injector import Injector, announce
from megatron_sdc.lab.faults.linear_sites import injecting
from megatron_sdc.lab.faults.spec import bad_spec, parse_fault
from megatron_sdc.lab.faults.strike_log import StrikeLog


class InjectionCallback:
    """Arms the faults when training starts. With a `folder`, each rank also writes its strike log there."""

    def __init__(self, specs: Sequence[str], folder: Path | None, steps_done: Callable[[], int]) -> None:
        self._faults = [parse_fault(spec) for spec in specs]
        self._folder = folder
        self._steps_done = steps_done
        self._armed = contextlib.ExitStack()
        self.injector = Injector()
        """The injector of the latest call of `arm`."""

    def arm(self, chunks: Sequence[Any], optimizer: Any) -> None:
        """Arms the faults afresh, so they strike in the same way again. Raises SDCError if one cannot."""
        self.disarm()
        # No collective here: the flag may well be given on the faulty node alone.
        rank = dist.get_rank()
        for fault in self._faults:
            if fault.rank >= dist.get_world_size():
                raise bad_spec(fault.spec, f"the job has ranks 0 to {dist.get_world_size() - 1}")
        node = node_name() if os.environ.get("LOCAL_RANK", "0") == "0" else ""
        faults = [replace(fault, rank=rank) if fault.node == node else fault for fault in self._faults]
        log_path = self._folder / f"injected-{rank}.jsonl" if self._folder else None
        self.injector = Injector(log=StrikeLog(log_path))
        self._armed.enter_context(injecting(self.injector, faults, chunks, optimizer, rank))

    def disarm(self) -> None:
        self._armed.close()

    def on_data_init_start(self, context: Any) -> None:
        try:
            self.arm(context.model, context.optimizer)
        except SDCError as error:
            exit_with(error)
        if dist.get_rank() == 0 or self.injector.sites:
            rule = "!" * 80
            warning = "FAULT INJECTION IS ON. This run is corrupted on purpose; do not keep what it trains."
            announce(rule, warning, *(f"  {fault.spec}" for fault in self._faults), rule)

    def on_train_step_start(self, context: Any) -> None:
        self.injector.begin_step(self._steps_done() + 1)

    def on_train_end(self, context: Any) -> None:
        self.injector.report()
        self.disarm()
