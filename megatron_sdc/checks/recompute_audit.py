"""The `recompute_audit` check: under activation recomputation, a function's two runs must be equal."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_sdc.checks.base import Attempt, Check, CheckContext
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.gather import gather_mismatches
from megatron_sdc.checks.hooks import first_tensor
from megatron_sdc.checks.replay.tolerance import FP8_DRIFT
from megatron_sdc.interfaces import Recomputed
from megatron_sdc.kernels.fingerprint import fingerprint
from megatron_sdc.kernels.sketch import distances, sketch
from megatron_sdc.verdict import vote_rules
from megatron_sdc.verdict.suspects import FirstMismatch, Severity, suspects_in_mp_group
from megatron_sdc.verdict.types import Attribution, Resolution
from megatron_sdc.verdict.votes import is_majority
from megatron_sdc.workload import Capability, Workload

# After a finding, all microbatches are traced and sketched for this many steps.
_STEPS_OF_TRACING = 1000


class _Result(NamedTuple):
    module: str
    fingerprint: Tensor
    sketch: Tensor | None
    is_shared: bool
    """Whether other ranks had a part in it."""


@dataclass
class _Call:
    """One run of a recomputed function."""

    module: str
    kind: str
    is_traced: bool
    """Whether what it puts into collectives is read too, which tells the ranks of a group apart."""
    has_run_collective: bool = False
    follows_sum: bool = False
    ends_with_layer: bool = False
    results: list[_Result] = field(default_factory=list)
    repeat: "_Call | None" = None


class _Difference(NamedTuple):
    order: int
    module: str
    kind: str
    is_shared: bool
    gap: float | None


class RecomputeAudit(Check):
    name = "recompute_audit"
    purpose = "each recomputed forward is compared with the first one, on the same device"
    requires = Capability.MODULE_HOOKS

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self._rounding_ranks: set[int] = set()
        """The ranks whose forward has failed to repeat by no more than rounding."""
        self._calls: list[_Call] = []
        self._unrepeatable: set[str] = set()
        """The kinds of function that do not repeat on most devices."""

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(2 * workload.recomputed_bytes, workload)

    @staticmethod
    def why_not_applicable(workload: Workload) -> str:
        return "" if workload.recomputed_bytes else "it needs activation recomputation"

    def before_forward(self, attempt: Attempt) -> None:
        self._calls = []
        attempt.observers.whole_pass.append(self._watching(attempt))

    def after_backward(self, attempt: Attempt) -> Tensor:
        pairs = [
            (one.fingerprint, other.fingerprint)
            for call in self._calls
            if call.repeat
            for one, other in zip(call.results, call.repeat.results, strict=False)
        ]
        if not pairs:
            return torch.zeros((), dtype=torch.bool, device=self.model.device)
        first, second = (torch.stack(side) for side in zip(*pairs, strict=True))
        return torch.ne(first, second).any()

    def release(self) -> None:
        self._calls = []

    def attribute(self, attempt: Attempt) -> Resolution:
        difference = self._first_difference()
        mismatches = gather_mismatches(self.peers.world, difference and self._as_mismatch(difference))
        is_finite = not any(
            self.peers.world.gather(difference is not None and difference.gap == math.inf).values()
        )
        found, is_widespread, is_rounding = self._trace_to_ranks(mismatches)
        # Only a check that is already alert knows the size of a difference.
        is_again = self.pending is not None or (
            not self.context.can_retry and attempt.step <= self.alert_until
        )
        self.alert_until = attempt.step + _STEPS_OF_TRACING
        if is_widespread and is_again and not is_finite:
            self.pending = []
            return Resolution([vote_rules.attribute_widespread_non_finite(self.name, found[0].tensor)])
        if (is_rounding and is_finite) or (is_widespread and is_again):
            self._leave_out(difference, attempt.step)
            self.pending = []
        elif is_widespread:
            self.pending = self.dated(found)
        else:
            return Resolution(self.context.kernel_tests.refine(found, attempt, None))
        return Resolution(retry=True)

    def _leave_out(self, difference: _Difference | None, step: int) -> None:
        """Stops comparing the kinds of function that have differed, or all if there are no others."""
        own = [difference and difference.kind, sorted({call.kind for call in self._calls})]
        differing, running = zip(*self.peers.world.gather(own).values(), strict=True)
        self._unrepeatable |= (kinds := set(filter(None, differing)))
        self._rounding_ranks.clear()
        if not kinds or self._unrepeatable.issuperset(kind for of_rank in running for kind in of_rank):
            self.switch_off(step, "the forward does not repeat on most devices")
        else:
            text = f"{self.name} leaves out {' and '.join(sorted(kinds))}, which most devices do not repeat."
            self.context.reporter.notice(step, self.name, text)

    def _trace_to_ranks(
        self, mismatches: Mapping[int, FirstMismatch]
    ) -> tuple[list[Attribution], bool, bool]:
        """Returns the attributions, and two facts about most devices of any stage.

        The first is whether they have just differed. The second is whether they have by now differed, by no
        more than rounding. Both runs were on one model-parallel group, so only its ranks need telling apart.
        """
        found: list[Attribution] = []
        is_widespread = is_rounding = False
        for stage in self.peers.layout.stages:
            suspected = 0
            for mp_group in stage:
                if own := {rank: mismatches[rank] for rank in mp_group if rank in mismatches}:
                    suspects = suspects_in_mp_group(own, mp_group)
                    suspected += len(suspects.ranks)
                    found += vote_rules.attribute_one_off(
                        self.name, suspects, "a forward or its recomputation"
                    )
                    if suspects.severity.is_small:
                        self._rounding_ranks.update(suspects.ranks)
            ranks = {rank for mp_group in stage for rank in mp_group}
            is_widespread |= is_majority(suspected, len(ranks))
            is_rounding |= is_majority(len(self._rounding_ranks & ranks), len(ranks))
        return found, is_widespread, is_rounding

    def _as_mismatch(self, difference: _Difference) -> FirstMismatch:
        size = Severity.UNKNOWN
        if difference.gap is not None:
            kernels = self.model.kernels
            holds_cast = any(f"{name}.".startswith(f"{difference.module}.") for name in kernels.casts)
            drift = FP8_DRIFT if holds_cast else kernels.drift
            size = Severity.ROUNDING if difference.gap <= drift else Severity.LARGE
        return FirstMismatch(difference.order, f"{difference.module}.output", difference.is_shared, size)

    def _first_difference(self) -> _Difference | None:
        order = 0
        for call in self._calls:
            repeated = call.repeat.results if call.repeat else []
            for one, other in zip(call.results, repeated, strict=False):
                order += 1
                if one.fingerprint != other.fingerprint:
                    gap = None
                    if one.sketch is not None and other.sketch is not None:
                        gap = float(distances([one.sketch], [other.sketch]))
                    return _Difference(order, one.module, call.kind, one.is_shared, gap)
        return None

    @contextlib.contextmanager
    def _watching(self, attempt: Attempt) -> Iterator[None]:
        running: list[_Call] = []
        # The autograd graph keeps `run`, and a module may keep the graph. So it must not hold the attempt.
        key, is_alert = attempt.key, attempt.step <= self.alert_until
        is_first_microbatch = False

        def wrap(module: str, kind: str, function: Recomputed) -> Recomputed:
            if kind in self._unrepeatable:
                return function
            # Tracing triples the cost, so it covers only the first microbatch until there is a reason.
            runs = [_Call(module, kind, is_alert or is_first_microbatch) for _ in range(2)]
            self._calls.append(first := runs[1])

            def run(*args: Any, **kwargs: Any) -> Any:
                if not runs:
                    return function(*args, **kwargs)
                running.append(call := runs.pop())
                try:
                    outputs = function(*args, **kwargs)
                finally:
                    running.pop()
                if not call.ends_with_layer:
                    for output in outputs if isinstance(outputs, tuple | list) else [outputs]:
                        # A module may return its bias, or a tensor in FP8.
                        if type(output) is Tensor:
                            read(call, output)
                if call is not first:
                    first.repeat = call
                return outputs

            return run

        def read(call: _Call, tensor: Tensor) -> None:
            is_shared = call.follows_sum or (call.has_run_collective and not call.is_traced)
            is_shared |= bool(self.model.kernels.hidden_collectives)
            with self.failing_softly():
                summary = sketch(tensor) if is_alert else None
                call.results.append(_Result(call.module, fingerprint(tensor, key), summary, is_shared))

        def on_collective(contribution: Tensor, is_summed: bool) -> None:
            for call in running:
                if call.is_traced:
                    read(call, contribution)
                call.has_run_collective, call.follows_sum = True, is_summed

        def after_linear(_: nn.Module, args: Any, outputs: Any) -> None:
            # With the sum read by itself, what follows it is the rank's own work again.
            for call in running:
                if call.is_traced and call.follows_sum and (output := first_tensor(outputs)) is not None:
                    read(call, output)
                    call.follows_sum = False

        def before_layer(name: str, *_: Any) -> None:
            for call in running:
                call.module = name

        def after_layer(_: nn.Module, args: Any, outputs: Any) -> None:
            if (output := first_tensor(outputs)) is not None:
                for call in running:
                    read(call, output)
                    call.ends_with_layer = True

        @contextlib.contextmanager
        def in_first_microbatch(_: nn.Module) -> Iterator[None]:
            nonlocal is_first_microbatch
            is_first_microbatch = True
            yield
            is_first_microbatch = False

        attempt.observers.microbatches[0].append(in_first_microbatch)
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self.model.watching_recomputation(wrap))
            hooks.enter_context(self.model.watching_collectives(on_collective))
            for linear in self.model.linears.values():
                hooks.enter_context(linear.module.register_forward_hook(after_linear))
            for name, layer in self.model.layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(before_layer, name)))
                hooks.enter_context(layer.register_forward_hook(after_layer))
            yield
