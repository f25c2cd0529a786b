"""What one attempt at a step came to. The same on every rank."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from megatron_sdc.checks.base import Check
from megatron_sdc.peers.ring import MAX_SENDS, LinkDownError
from megatron_sdc.verdict.rulings import Action, Ruling, Verdict


@dataclass
class Outcome:
    rulings: list[Ruling] = field(default_factory=list)
    repair: Callable[[], None] | None = None
    is_skipped: bool = False
    is_void: bool = False
    """The attempt is neither good nor bad: a finding may be the check's own fault, or was harmless."""
    held: dict[Check, list[Ruling]] = field(default_factory=dict)
    """Rulings that stand only if their check passes in a later attempt."""

    @property
    def stands(self) -> bool:
        are_harmless = all(r.remedy in (Action.NONE, Action.RESEND) or r.is_remedied for r in self.rulings)
        return are_harmless and not (self.is_void or self.is_skipped)

    @contextlib.contextmanager
    def watching_links(self, check: Check) -> Iterator[None]:
        reason, remedy = "A transfer arrived damaged, and whole when it was sent again.", Action.RESEND
        try:
            yield
        except LinkDownError:
            reason, remedy = f"A transfer arrived damaged each of {MAX_SENDS} times.", Action.STOP
        if links := (*check.peers.replicas.take_damage(), *check.peers.shards.take_damage()):
            self.rulings.append(
                Ruling(verdict=Verdict.TRANSPORT, check=check.name, reason=reason, links=links, remedy=remedy)
            )
