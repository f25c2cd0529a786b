"""What becomes of a check that raises an error: it misses the step, or it is switched off."""

from collections import Counter

from megatron_sdc.checks.base import Check

# From this many failures on, the trouble is taken to last.
_LASTING_FAILURES = 3
# They must each come within so many rounds of all layers. Trouble with one layer comes in every other round.
_ROUNDS_TO_LAPSE = 4


class Failures:
    def __init__(self) -> None:
        self._counts: Counter[Check] = Counter()
        self._series: dict[Check, tuple[int, int]] = {}
        """The step of each check's latest failure, and how many have come in close succession."""
        self._passing_in_part: set[Check] = set()

    def report(self, check: Check, step: int, *, may_pass: bool = False) -> bool:
        """Returns whether the check has raised an error on any rank, and tells the user. All ranks call it.

        A check is switched off only for what most ranks of a stage do, and not at once if that `may_pass`.
        """
        world, are_most = check.peers.world, check.peers.layout.are_most_of_a_stage
        gathered = world.gather([check.failure, check.has_compared, check.replaying_peer()])
        failures = {rank: why for rank, (why, _, _) in gathered.items() if why}
        check.failure = None
        self._passing_in_part.discard(check)
        if not failures:
            return False
        rank, why = next(iter(failures.items()))
        self._counts[check] += 1
        count = self._counts[check]
        latest, in_series = self._series.get(check, (step, 0))
        has_lapsed = step - latest > _ROUNDS_TO_LAPSE * max(check.interval, 1) * check.context.workload.layers
        in_series = 1 if has_lapsed else in_series + 1
        self._series[check] = step, in_series
        is_lasting = in_series >= _LASTING_FAILURES
        # One rank that cannot record its work keeps all from comparing.
        idle = {*failures, *(rank for rank, (_, has_compared, _) in gathered.items() if not has_compared)}
        # On a stage of one rank, one error is no proof.
        may_be_rare = may_pass or (len(failures) == 1 and len(world) > 1 and bool(check.last_passes))
        if (are_most(failures) and not may_be_rare) or (is_lasting and are_most(idle)):
            check.switch_off(step, f"it cannot work on this stack (rank {rank}: {why})")
            return True
        # Notices thin out: they come at the 1st, 2nd, 4th, 8th failure and so on.
        if count.bit_count() == 1:
            text = f"{check.name} misses this step (rank {rank}: {why})."
            if count > 1:
                text += f" It has failed {count} times."
            check.context.reporter.notice(step, check.name, text)
        # Lasting trouble on one rank would otherwise leave all later steps in doubt.
        if is_lasting and idle.isdisjoint(gathered[rank][2] for rank in idle):
            self._passing_in_part.add(check)
        return True

    def passes_in_part(self, check: Check) -> bool:
        """Returns whether the run just reported still counts, because each device was compared."""
        return check in self._passing_in_part
