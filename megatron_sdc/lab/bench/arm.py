"""One way of training, on a model and an optimizer of its own."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from megatron_sdc.core.startup_block import Plan
from megatron_sdc.lab.bench.schedule import Steps


class Arm:
    """A plain one. Until `attach`, so are all."""

    def __init__(self, name: str, trainer: Any) -> None:
        self.name, self.trainer = name, trainer
        self.steps = Steps(())
        self.plan: Plan | None = None

    def attach(self) -> None:
        """Start whatever this arm measures."""

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Nothing of an arm may act outside its turns. Entering and leaving are not timed."""
        with self.trainer.turn():
            yield

    def step(self, number: int) -> None:
        self.trainer.step(number)

    def drain(self) -> None:
        """Have the device's main stream wait for what the latest step left running."""

    def instrumented(self) -> AbstractContextManager[object]:
        """Inside, `trainer.sections` also tells this arm's parts apart."""
        return contextlib.nullcontext()

    def finish(self) -> tuple[dict[str, int], list[str]]:
        """How often each check ran, and the reasons why the arm's figures do not count."""
        return {}, []
