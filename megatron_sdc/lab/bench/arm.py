"""One way of training, on a model and an optimizer of its own."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from megatron_sdc.core.startup_block import Plan
from megatron_sdc.lab.bench.sampling import StepNumbers

if TYPE_CHECKING:
    from megatron_sdc.lab.bench.trainer import BenchTrainer


class Arm:
    """An arm that trains plainly. Its subclasses do so too, until `attach`.

    Every rank makes the same calls in the same order: `attach`, then steps inside turns, then `finish`.
    """

    def __init__(self, name: str, trainer: "BenchTrainer") -> None:
        self.name = name
        self.trainer = trainer
        self.steps = StepNumbers(())
        self.plan: Plan | None = None

    def attach(self) -> None:
        """Starts whatever this arm measures."""

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Lets this arm step. Nothing of it may act outside the block. Entering and leaving are not timed."""
        with self.trainer.turn():
            yield

    def step(self, number: int) -> None:
        self.trainer.step(number)

    def drain(self) -> None:
        """Has the device's main stream wait for what the latest step left running."""

    def instrumented(self) -> AbstractContextManager[object]:
        """Returns a context in which `trainer.sections` also tells this arm's parts apart."""
        return contextlib.nullcontext()

    def finish(self) -> tuple[dict[str, int], list[str]]:
        """Ends the arm. Returns how often each check ran, and any reasons why its metrics do not count."""
        return {}, []
