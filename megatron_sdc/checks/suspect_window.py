"""How far back a lasting fault may reach: to the last step on which the same work passed its check."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from megatron_sdc.checks.base import LATER, Check
from megatron_sdc.comm.all_reduce import PiggybackedValues
from megatron_sdc.comm.ring import Peers
from megatron_sdc.verdict.types import Attribution, Verdict

# A step beyond any run, which an FP64 sum still holds exactly.
_NO_DOUBT = 2**50
_UNAUDITED = " No audit is on, so a milder form of this fault may be older than the steps in doubt."


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Where this launch of the job began."""

    first_step: int
    inherited_doubt: int | None = None
    """The first step that the loaded checkpoint's record does not verify, or None without a record."""
    took_part: bool = True
    """Whether this rank's device helped to train that checkpoint."""


class SuspectWindows:
    def __init__(self, checks: Sequence[Check], peers: Peers, launch: Launch) -> None:
        self._checks = checks
        self._audits = [check for check in checks if check.is_audit]
        self._peers = peers
        self.launch = launch
        self.first_later_step: int | None = None
        """The first step with several microbatches, if the launch has begun with one."""
        self.starts_of_stages = PiggybackedValues(peers.world, self._start_of_own_stage)

    def dated(self, attributions: Sequence[Attribution], check: Check) -> list[Attribution]:
        """Returns the attributions of `check`, each with its `last_pass`. All ranks call it together."""
        if not attributions:
            return []
        launch = self.launch
        own = self._last_pass(check, check.subject)
        is_unaudited = check.sees_only_gross_faults and not any(audit.interval for audit in self._audits)
        if own and check.sees_only_gross_faults and not is_unaudited:
            # The fault may have been there, in any layer, while it was too mild for the check that found it.
            own = self._last_audit_of_all_layers(check.model.layers or [""])
        of_work = own
        if check.checked_work != check.subject:
            of_work = check.last_passes.get(check.checked_work, self.first_later_step)
        latest = own
        if check.is_audit:
            latest = max(own or 0, self._last_pass(check, check.subject, in_later=True) or 0) or None
        never = None
        if launch.inherited_doubt:
            never = launch.inherited_doubt if launch.took_part else launch.first_step
        # Each stage audits a layer of its own.
        last_passes = self._peers.world.gather([step or never for step in (latest, own, of_work)])
        dated = []
        for attribution in attributions:
            counted = slice(1) if _shows_in_any_microbatch(attribution) else slice(1, None)
            known = [step for rank in attribution.parties or (0,) for step in last_passes[rank][counted]]
            reason = attribution.reason
            if is_unaudited and attribution.verdict is Verdict.HARDWARE:
                reason += _UNAUDITED
            dated.append(
                replace(
                    attribution,
                    reason=reason,
                    last_pass=min(step or launch.first_step for step in known),
                    predates_launch=None in known and launch.first_step > 1,
                )
            )
        return dated

    def doubt_from(self) -> int:
        """Returns the earliest step at which any check could now open a window. All ranks call it."""
        start = self._start(self._checks)
        if len(self._peers.layout.stages) == 1:
            return start
        # Other stages may have more layers to rotate over.
        return min(start, *map(int, self.starts_of_stages.read()))

    def _start(self, checks: Iterable[Check]) -> int:
        never = self.launch.inherited_doubt or self.launch.first_step
        running = [check for check in checks if check.interval]
        starts = [self._last_pass(c, subject) or never for c in running for subject in c.subjects()]
        never_later = self.first_later_step or never
        starts += [c.last_passes.get(work, never_later) for c in running for work in c.later_works()]
        return min(starts, default=_NO_DOUBT if any(check.interval for check in self._checks) else never)

    def _start_of_own_stage(self) -> list[int]:
        # Only the checks of the pass differ between stages, and they are settled before the update.
        peers = self._peers
        starts = [0] * len(peers.layout.stages)
        if len(starts) > 1 and peers.world.rank == peers.layout.stages[peers.stage][0][0]:
            starts[peers.stage] = self._start(
                check for check in self._checks if check.checks_forward_backward
            )
        return starts

    def _last_audit_of_all_layers(self, layers: Iterable[str]) -> int | None:
        # Made-up operands count only where there are no others.
        audits = [a for a in self._audits if not a.makes_up_operands]
        if not any(audit.interval for audit in audits):
            audits = self._audits
        return min(max(audit.last_pass(layer) or 0 for audit in audits) for layer in layers) or None

    def _last_pass(self, check: Check, subject: str, *, in_later: bool = False) -> int | None:
        verifying = [check]
        if check.checks_forward_backward:
            # An audit with fewer peers may pass a fault that repeats.
            verifying += [
                audit
                for audit in self._audits
                if audit.verifies_other_checks()
                and audit.peers is check.peers
                and (audit.ring.offsets or not check.ring.offsets)
            ]
        if in_later:
            passes = [other.last_passes.get(work + LATER) for other in verifying for work in (subject, "")]
        else:
            passes = [other.last_pass(subject) for other in verifying]
        return max(filter(None, passes), default=None)


def _shows_in_any_microbatch(attribution: Attribution) -> bool:
    """Returns whether the device is wrong on all work, and not in a kernel that depends on the microbatch."""
    is_steady = (
        attribution.verdict in (Verdict.HARDWARE, Verdict.INCONCLUSIVE) and not attribution.intermittent
    )
    return is_steady and ".grad" not in (attribution.tensor or "")
