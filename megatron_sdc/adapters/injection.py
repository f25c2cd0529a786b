"""The injector's life cycle. It runs with or without the checks."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from megatron.training.callbacks import Callback

from megatron_sdc.adapters.fault_sites import injecting
from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.faults.injector import Injector, announce
from megatron_sdc.faults.spec import parse_fault
from megatron_sdc.peers.identity import node_name


class InjectionCallback(Callback):  # type: ignore[misc]
    def __init__(self, specs: Sequence[str]) -> None:
        self._faults = [parse_fault(spec) for spec in specs]
        self._injector = Injector()
        self._armed = contextlib.ExitStack()

    def on_data_init_start(self, context: Any) -> None:
        # No collective here: the flag may well be given on the faulty node alone.
        rank = dist.get_rank()
        node = node_name() if os.environ.get("LOCAL_RANK", "0") == "0" else ""
        self._faults = [replace(f, rank=rank) if f.node == node else f for f in self._faults]
        try:
            self._injector = self._armed.enter_context(
                injecting(self._faults, context.model, context.optimizer, rank)
            )
        except SDCError as error:
            exit_with(error)
        if rank == 0 or self._injector.sites:
            rule = "!" * 80
            warning = "FAULT INJECTION IS ON. This run is corrupted on purpose; do not keep what it trains."
            announce(rule, warning, *(f"  {fault.spec}" for fault in self._faults), rule)

    def on_train_step_start(self, context: Any) -> None:
        self._injector.begin_step(context.train_state.iteration + 1)

    def on_train_end(self, context: Any) -> None:
        self._injector.report()
        self._armed.close()
