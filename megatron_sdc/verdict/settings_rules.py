"""The rules for settings, libraries and tables that differ between ranks, which is no device's fault."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.verdict.votes import is_majority

_MOST_NAMED = 5


@dataclass(frozen=True)
class Difference:
    """One value that is not the same on all ranks that should share it."""

    name: str
    values: Mapping[int, str | None]
    """Each rank's value as text, or None if it has none of that name."""

    @property
    def odd_ranks(self) -> list[int]:
        """The ranks that differ from a majority, or all if they are split evenly, as two nodes may be.

        It is empty for a value that is meant to differ, which shows in many values with no majority.
        """
        counts = Counter(self.values.values())
        usual, holders = counts.most_common(1)[0]
        if not is_majority(holders, len(self.values)):
            return list(self.values) if len(counts) == 2 else []
        return [rank for rank, value in self.values.items() if value != usual]

    def __str__(self) -> str:
        one = (self.odd_ranks or list(self.values))[0]
        other = next(rank for rank, value in self.values.items() if value != self.values[one])
        texts = [f"{self.values[rank] or 'absent'} on rank {rank}" for rank in (one, other)]
        return f"{self.name} is {' and '.join(texts)}"


def describe(differences: Sequence[Difference]) -> str:
    """Returns the first few differences as one clause."""
    by_name = {difference.name: difference for difference in reversed(differences)}
    more = f"; and {len(by_name) - _MOST_NAMED} more" * (len(by_name) > _MOST_NAMED)
    return "; ".join(str(by_name[name]) for name in sorted(by_name)[:_MOST_NAMED]) + more


def attribute_difference(check: str, differences: Sequence[Difference]) -> Attribution:
    """Attributes settings of the optimizer that differ. The job stops, or its replicas would drift."""
    return Attribution(
        verdict=Verdict.SOFTWARE,
        check=check,
        reason=f"The ranks' settings differ: {describe(differences)}.",
        candidates=tuple(differences[0].odd_ranks),
        proposed_action=Action.STOP,
    )


def in_view_of(differences: Sequence[Difference], attribution: Attribution) -> Attribution:
    """Returns the attribution with no blame on a device, if a rank that it names differs in its settings."""
    relevant = [one for one in differences if not set(attribution.ranks).isdisjoint(one.odd_ranks)]
    if not relevant:
        return attribution
    reason = f"{attribution.reason} But the ranks are not set up alike: {describe(relevant)}."
    if attribution.verdict is Verdict.TRANSIENT or attribution.proposed_action is not Action.STOP:
        return replace(attribution, reason=reason, is_strike=False)
    return replace(
        attribution,
        verdict=Verdict.SOFTWARE,
        reason=reason,
        ranks=(),
        candidates=attribution.ranks,
        suspect_from=attribution.last_pass,
        intermittent=False,
    )
