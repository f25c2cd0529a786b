"""What one attempt at a step came to. The same on every rank."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from megatron_sdc.checks.base import Check
from megatron_sdc.comm.ring import MAX_SENDS, LinkDownError
from megatron_sdc.verdict.types import Action, Attribution, Verdict


@dataclass
class Outcome:
    attributions: list[Attribution] = field(default_factory=list)
    repair: Callable[[], None] | None = None
    is_skipped: bool = False
    is_void: bool = False
    """The attempt is neither good nor bad: a finding may be the check's own fault, or was harmless."""
    held: dict[Check, list[Attribution]] = field(default_factory=dict)
    """Rulings that stand only if their check passes in a later attempt."""

    @property
    def stands(self) -> bool:
        are_harmless = all(
            r.proposed_action in (Action.NONE, Action.RESEND) or r.is_already_fixed for r in self.attributions
        )
        return are_harmless and not (self.is_void or self.is_skipped)

    @contextlib.contextmanager
    def watching_links(self, check: Check) -> Iterator[None]:
        reason, proposed_action = (
            "A transfer arrived damaged, and whole when it was sent again.",
            Action.RESEND,
        )
        try:
            yield
        except LinkDownError:
            reason, proposed_action = f"A transfer arrived damaged each of {MAX_SENDS} times.", Action.STOP
        if links := (*check.peers.replicas.take_damage(), *check.peers.shards.take_damage()):
            self.attributions.append(
                Attribution(
                    verdict=Verdict.TRANSPORT,
                    check=check.name,
                    reason=reason,
                    links=links,
                    proposed_action=proposed_action,
                )
            )
