"""With activation recomputation, a forward runs twice on the same device. The two results must be equal."""

import contextlib
import functools
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.hooks import first_tensor
from megatron_sdc.comm.ring import Peers
from megatron_sdc.interfaces import ModelAdapter, Workload
from megatron_sdc.kernels.fingerprint import fingerprint
from megatron_sdc.kernels.sketch import distance, sketch
from megatron_sdc.verdict.suspects import FirstMismatch, Severity


@dataclass
class _Call:
    module: str
    is_traced: bool
    """Whether what it puts into collectives is read too, which tells the ranks of a team apart."""
    has_exchanged: bool = False
    follows_sum: bool = False
    readings: list[tuple[Tensor, Tensor | None, bool]] = field(default_factory=list)
    """Fingerprint, sketch, and whether the tensor is shared."""
    repeat: "_Call | None" = None


class _Difference(NamedTuple):
    order: int
    module: str
    is_shared: bool
    gap: float | None


class RecomputeAudit(Check):
    name = "recompute_audit"
    purpose = "each recomputed forward is compared with the first one, on the same device"
    needs_hooks = True

    def __init__(self, job: ModelAdapter, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.unsteady: set[int] = set()
        """The ranks whose forward has failed to repeat by no more than rounding."""
        self._calls: list[_Call] = []

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(2 * workload.recomputed_bytes, workload)

    @staticmethod
    def lacks(workload: Workload) -> str | None:
        return None if workload.recomputed_bytes else "it needs activation recomputation"

    def prepare(self, attempt: Attempt) -> None:
        self._calls = []
        attempt.observers.whole_pass.append(self._watching(attempt))

    def inspect(self, attempt: Attempt) -> Tensor:
        pairs = [
            (one[0], other[0])
            for call in self._calls
            if call.repeat
            for one, other in zip(call.readings, call.repeat.readings, strict=False)
        ]
        if not pairs:
            return torch.zeros((), dtype=torch.bool, device=self.job.device)
        first, second = (torch.stack(side) for side in zip(*pairs, strict=True))
        return torch.ne(first, second).any()

    def release(self) -> None:
        self._calls = []

    def mismatch(self) -> FirstMismatch | None:
        if not (found := self._first_difference()):
            return None
        order, module, is_shared, gap = found
        size = (
            Severity.UNKNOWN
            if gap is None
            else Severity.ROUNDING
            if gap <= self.job.kernels.drift
            else Severity.LARGE
        )
        return FirstMismatch(order, f"{module}.output", is_shared, size)

    def departs_by_nan_or_inf(self) -> bool:
        """Known only while it is alert."""
        found = self._first_difference()
        return found is not None and found.gap == math.inf

    def _first_difference(self) -> _Difference | None:
        order = 0
        for call in self._calls:
            repeated = call.repeat.readings if call.repeat else []
            for (one, summary, is_shared), (other, again, _) in zip(call.readings, repeated, strict=False):
                order += 1
                if one != other:
                    gap = None if summary is None or again is None else float(distance(summary, again))
                    return _Difference(order, call.module, is_shared, gap)
        return None

    @contextlib.contextmanager
    def _watching(self, attempt: Attempt) -> Iterator[None]:
        # Backward passes come in the order of their forwards.
        waiting: dict[str, deque[_Call]] = defaultdict(deque)
        running: list[_Call] = []
        is_alert = attempt.step <= self.alert_until

        def before_forward(name: str, *_: Any) -> None:
            if not torch.is_grad_enabled():
                # Tracing triples the cost, so it covers only the first microbatch until there is a reason.
                running.append(_Call(name, is_traced=is_alert or name not in waiting))
                waiting[name].append(running[-1])
                self._calls.append(running[-1])
            elif waiting.get(name):
                first = waiting[name].popleft()
                first.repeat = _Call(name, first.is_traced)
                running.append(first.repeat)

        def read(call: _Call, tensor: Tensor) -> None:
            is_shared = call.follows_sum or (call.has_exchanged and not call.is_traced)
            is_shared |= bool(self.job.kernels.hidden_collectives)
            with self.failing_softly():
                summary = sketch(tensor) if is_alert else None
                call.readings.append((fingerprint(tensor, attempt.key), summary, is_shared))

        def on_collective(contribution: Tensor, is_summed: bool) -> None:
            for call in running:
                if call.is_traced:
                    read(call, contribution)
                call.has_exchanged, call.follows_sum = True, is_summed

        def after_linear(_: nn.Module, args: Any, outputs: Any) -> None:
            # With the sum read by itself, what follows it is the rank's own work again.
            for call in running:
                if call.is_traced and call.follows_sum and (output := first_tensor(outputs)) is not None:
                    read(call, output)
                    call.follows_sum = False

        def after_forward(_: nn.Module, args: Any, outputs: Any) -> None:
            call, output = running.pop() if running else None, first_tensor(outputs)
            if call and output is not None:
                read(call, output)

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self.job.watching_collectives(on_collective))
            for linear in self.job.linears.values():
                hooks.enter_context(linear.module.register_forward_hook(after_linear))
            for name, module in self.job.recomputed.items():
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(before_forward, name)))
                hooks.enter_context(module.register_forward_hook(after_forward))
            yield
