"""Has all ranks agree on which checks found something, and which broke. It takes one tally if none did."""

from collections.abc import Mapping
from typing import Self

from torch import Tensor

from megatron_sdc.checks.base import Check, Contribution
from megatron_sdc.comm.all_reduce import FusedAllReduce
from megatron_sdc.comm.group import Group
from megatron_sdc.core.outcome import Outcome


class Poll:
    def __init__(self, world: Group, shares: Mapping[Check, Tensor | Contribution]) -> None:
        self._world, self.tally = world, FusedAllReduce(world)
        self._shares = {
            c: s if isinstance(s, Contribution) else Contribution(s, bool) for c, s in shares.items()
        }
        self._numbers = {check: self.tally.add(share.values) for check, share in self._shares.items()}
        self._failures = self.tally.add([bool(check.failure) for check in shares]) if shares else None

    def counted(self) -> Self:
        self.tally.count()
        return self

    def results(self, outcome: Outcome) -> tuple[dict[Check, bool], list[Check]]:
        """Whether each check found something, and those that broke. One whose link is down is in neither."""
        if self._failures is None:
            return {}, []
        answers: dict[Check, bool | Tensor | Contribution] = {}
        for check, share in self._shares.items():
            with outcome.watching_links(check):
                answers[check] = share.judge(self.tally[self._numbers[check]])
        counts = zip(self._shares, self.tally[self._failures].tolist(), strict=True)
        failed = [check for check, count in counts if count]
        unsettled = {check: answer for check, answer in answers.items() if not isinstance(answer, bool)}
        flags, failed_later = Poll(self._world, unsettled).counted().results(outcome)
        settled = {check: flags.get(check, answer) for check, answer in answers.items()}
        return {c: flag for c, flag in settled.items() if isinstance(flag, bool)}, [*failed, *failed_later]
