"""The attribution of a part of the update whose operands and result are both measured on one rank."""

from abc import abstractmethod
from typing import ClassVar

from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.state.finite import first_non_finite, trained_weights
from megatron_sdc.verdict import vote_rules
from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Attribution, Resolution


class LocalCheck(Check):
    """A check that needs no vote: a rank whose result does not follow from its own operands is wrong.

    What most ranks of a stage do alike is the script's way, and switches the check off.
    """

    work: ClassVar[str]
    """What is checked, as a noun phrase."""
    other_way: ClassVar[str]
    """Why the check is switched off if most ranks fail it, as a clause."""
    checks_forward_backward = False

    @abstractmethod
    def first_wrong(self) -> str | None:
        """Returns the name of this rank's first wrong result in the latest update, if it has one."""

    def confirmed(self, found: list[Attribution], attempt: Attempt) -> list[Attribution]:
        """Returns the attributions of a few wrong ranks. By default the recompute shows whether they last."""
        return found

    def attribute_without_rank(self, attempt: Attempt) -> Resolution:
        """Attributes a finding for which no rank has a wrong result."""
        return Resolution([vote_rules.attribute_unexplained(self.name)])

    def attribute(self, attempt: Attempt) -> Resolution:
        world = self.peers.world
        wrong = {rank: name for rank, name in world.gather(self.first_wrong()).items() if name}
        if not wrong:
            return self.attribute_without_rank(attempt)
        found = [
            attribution
            for rank, name in wrong.items()
            for attribution in vote_rules.attribute_one_off(self.name, Suspects((rank,), name), self.work)
        ]
        # On a stage of one rank, that rank is most ranks. But a script would change the other stages too.
        is_lone, rollback = len(wrong) == 1, self.context.rollback
        has_changed = is_lone and bool(self.last_passes)
        if not self.peers.layout.are_most_of_a_stage(wrong) or (has_changed and len(world) > 1):
            return Resolution(self.confirmed(found, attempt))
        if is_lone and self.pending is None and rollback.can_undo and self.context.can_retry:
            # Only a recompute tells a fault from the script's way.
            self.pending = self.dated(found)
            return Resolution(retry=True)
        if has_changed and rollback.has_snapshots and not (rollback.can_undo and self.context.can_retry):
            return Resolution(found)
        self.pending = None
        # NaN and Inf are nobody's way. Other checks find them.
        has_bad_weights = any(world.gather(first_non_finite(trained_weights(self.model))).values())
        if attempt.facts.is_update_finite and not has_bad_weights:
            self.switch_off(attempt.step, self.other_way)
        return Resolution()
