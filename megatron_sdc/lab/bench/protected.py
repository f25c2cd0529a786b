"""The arm that trains under `ProtectionCallback`, driven as Megatron's loop drives it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from megatron.training import get_train_state, training
from torch import Tensor, nn

from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.config import SDCConfig
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.core.startup_block import Plan
from megatron_sdc.lab.bench.arm import Arm
from megatron_sdc.lab.bench.sampling import StepNumbers
from megatron_sdc.lab.bench.timing import MEGATRON, SNAPSHOT, Sections
from megatron_sdc.lab.bench.trainer import BenchTrainer
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.trainers.megatron_lm import ProtectionCallback

_OF_EVERY_CHECK = ("after_backward", "before_update", "after_update", "release")
# The rollback takes these fingerprints for the optimizer check.
_OF_THE_FINGERPRINTS = ("take", "before_gather", "after_update", "before_step")


class ProtectedArm(Arm):
    def __init__(self, name: str, trainer: BenchTrainer, config: SDCConfig) -> None:
        super().__init__(name, trainer)
        self._callback = ProtectionCallback(config)

    def attach(self) -> None:
        own = self.trainer
        own.callbacks.add(self._callback)
        context = own.callbacks.callback_context
        context.model = own.chunks
        context.optimizer = own.optimizer
        context.scheduler = own.scheduler
        context.train_state = get_train_state()
        context.train_state.iteration = own.skipped = 0
        start = Reporter.start

        def note_plan(reporter: Reporter, step: int, plan: Plan, *args: Any, **kwargs: Any) -> None:
            self.plan = plan
            self._reporter = reporter
            start(reporter, step, plan, *args, **kwargs)

        with own.turn(), self._as_its_own(), patched(Reporter, start=note_plan):
            for event in ("on_setup_start", "on_data_init_start", "on_train_start"):
                own.callbacks.trigger(event)
            self._train_step = training.train_step
        assert self.plan
        self._manager = self._callback.hooks.manager
        self.steps = StepNumbers([self.plan.snapshot_interval, *(c.interval for c in self.plan.checks)])

    def step(self, number: int) -> None:
        self.trainer.step(number, self._train_step)

    def drain(self) -> None:
        self._manager.rollback.wait_for_copies()

    def finish(self) -> tuple[dict[str, int], list[str]]:
        assert self.plan
        runs = dict(self._manager.runs)
        running = [check for check in self.plan.checks if check.interval]
        problems = []
        for check in running:
            due = self.steps.due[check.interval]
            # A step that overflows has no update to check.
            if runs[check.name] < max(due - self.trainer.skipped, 1):
                problems.append(f"{check.name} ran {runs[check.name]} times, and was due {due} times")
        problems += [f"{times} {name} incidents" for name, times in self._reporter.verdicts.items() if times]
        if self._manager.recomputes:
            problems.append(f"{self._manager.recomputes} steps were recomputed")
        if not running:
            problems.append("none of its checks can run in this layout")
        with self._as_its_own():
            self.trainer.callbacks.trigger("on_train_end")
        return runs, problems

    @contextlib.contextmanager
    def instrumented(self) -> Iterator[None]:
        sections = self.trainer.sections
        rollback = self._manager.rollback
        with contextlib.ExitStack() as stack:

            def time(section: str, target: object, *methods: str) -> None:
                timed = {name: sections.timed(section, getattr(target, name)) for name in methods}
                stack.enter_context(patched(target, **timed))

            for check in self._manager.runner.checks:
                if check.interval and not check.is_part:
                    timed = functools.partial(_before_forward, sections, check.name, check.before_forward)
                    stack.enter_context(patched(check, before_forward=timed))
                    time(check.name, check, *_OF_EVERY_CHECK)
            if rollback.fingerprints.are_checked:
                time(OptimizerCheck.name, rollback.fingerprints, *_OF_THE_FINGERPRINTS)
            time(SNAPSHOT, rollback, "before_step", "commit", "hold_for_rescue", "wait_for_copies")
            stack.enter_context(_timing_hooks(sections))
            yield

    def _as_its_own(self) -> AbstractContextManager[None]:
        """Returns a context that undoes the callback's patches of Megatron, which other arms must not run."""
        return patched(training, train_step=self.trainer.train_step, save_checkpoint=training.save_checkpoint)


def _before_forward(sections: Sections, name: str, hook: Callable[[Any], None], attempt: Any) -> None:
    """Calls a check's `before_forward`, and charges the check for the observers that it adds."""
    earlier = {key: len(given) for key, given in vars(attempt.observers).items() if isinstance(given, list)}
    sections.timed(name, hook)(attempt)
    for key, length in earlier.items():
        observers = getattr(attempt.observers, key)
        for index, observer in enumerate(observers[length:], length):
            if isinstance(observer, AbstractContextManager):
                observers[index] = sections.at_both_ends(name, observer)
            elif callable(observer):
                observers[index] = sections.timed(name, observer)


@contextlib.contextmanager
def _timing_hooks(sections: Sections) -> Iterator[None]:
    """Charges each hook's time to the section that registers it."""

    def attributing(register: Callable[..., Any]) -> Callable[..., Any]:
        def call(target: object, hook: Callable[..., Any], **options: Any) -> Any:
            owner = sections.current
            if owner is not None and owner != MEGATRON:
                hook = sections.timed(owner, hook)
            return register(target, hook, **options)

        return call

    of_modules = ("register_forward_hook", "register_forward_pre_hook")
    with (
        patched(nn.Module, **{name: attributing(getattr(nn.Module, name)) for name in of_modules}),
        patched(Tensor, register_hook=attributing(Tensor.register_hook)),
    ):
        yield
