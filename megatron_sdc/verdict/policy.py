"""The one place where rulings become an action."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_sdc.verdict.rulings import Action, Incident, Moment, Ruling, Verdict
from megatron_sdc.verdict.strikes import Strike, Strikes

MAX_ATTEMPTS = 3
_HARMLESS = (Action.NONE, Action.RESEND)


def _gravest(actions: Sequence[Action]) -> Action:
    return max(actions, key=list(Action).index, default=Action.NONE)


def _counts_against_a_rank(ruling: Ruling) -> bool:
    return ruling.verdict in (Verdict.TRANSIENT, Verdict.HARDWARE) and bool(ruling.ranks) and ruling.is_strike


class Docket:
    """The rulings of one step, over all its attempts."""

    def __init__(self, step: int, strikes: Strikes, moment: Moment = Moment.STEP) -> None:
        self._moment = moment
        self._step = step
        self._strikes = strikes
        self._attempts = 0
        self._decided: list[tuple[Ruling, Action]] = []
        strikes.forget_old(step)

    def decide(self, rulings: Sequence[Ruling]) -> Action:
        """Take the rulings of one attempt, and say what to do about it."""
        # An attempt that only showed a harmless difference does not use up one of the three.
        self._attempts += not rulings or any(ruling.remedy is not Action.NONE for ruling in rulings)
        self._attempts += any(ruling.is_remedied for ruling in rulings)
        self._add_strikes(rulings)
        rulings = [self._in_view_of_strikes(ruling) for ruling in rulings]
        action = _gravest([r.remedy for r in rulings if r.remedy is Action.STOP or not r.is_remedied])
        if action in (Action.RECOMPUTE, Action.REPAIR) and self._attempts >= MAX_ATTEMPTS:
            rulings.append(self._give_up(rulings))
            action = Action.STOP
        for ruling in rulings:
            is_overtaken = action is Action.STOP and ruling.remedy not in _HARMLESS
            self._decided.append((ruling, Action.STOP if is_overtaken else ruling.remedy))
        return action

    def incidents(self) -> list[Incident]:
        """One for each verdict, with the one that stops the job last."""
        convicted = {ruling.ranks for ruling, _ in self._decided if ruling.verdict is Verdict.HARDWARE}
        groups: dict[Verdict, list[tuple[Ruling, Action]]] = {verdict: [] for verdict in Verdict}
        for ruling, action in self._decided:
            is_convicted = ruling.verdict is Verdict.TRANSIENT and ruling.ranks in convicted
            groups[Verdict.HARDWARE if is_convicted else ruling.verdict].append((ruling, action))
        incidents = [
            Incident(
                step=self._step,
                verdict=verdict,
                action=_gravest([action for _, action in decided]),
                attempts=min(max(self._attempts, 1), MAX_ATTEMPTS),
                moment=self._moment,
                rulings=tuple(ruling for ruling, _ in decided),
            )
            for verdict, decided in groups.items()
            if decided
        ]
        return sorted(incidents, key=lambda incident: any(r.remedy is Action.STOP for r in incident.rulings))

    def _add_strikes(self, rulings: Sequence[Ruling]) -> None:
        # Two checks may have seen the same fault: a rank gets one strike an attempt.
        last_passes: dict[int, int] = {}
        for ruling in rulings:
            if _counts_against_a_rank(ruling):
                last_passes.setdefault(ruling.ranks[0], ruling.last_pass or self._step)
        for rank, last_pass in last_passes.items():
            self._strikes.add(Strike(rank, self._step, last_pass))

    def _in_view_of_strikes(self, ruling: Ruling) -> Ruling:
        if ruling.verdict is Verdict.INCONCLUSIVE and ruling.remedy is Action.STOP:
            return replace(ruling, suspect_from=ruling.last_pass)
        if not _counts_against_a_rank(ruling):
            return ruling
        rank = ruling.ranks[0]
        strikes = self._strikes.of(rank)
        steps = [strike.step for strike in strikes if not strike.is_earlier]
        earlier = len(strikes) - len(steps)
        if ruling.verdict is Verdict.HARDWARE:
            reason = ruling.reason
        elif steps.count(self._step) > 1:
            reason = f"Rank {rank} was wrong again when the step was recomputed."
        elif self._strikes.stands_out(rank):
            when = f"({earlier} in earlier jobs)" if earlier else f"since step {steps[0]}"
            reason = f"Rank {rank} has had {len(strikes)} faults {when}, far more than the others."
        elif self._strikes.wander():
            reason = (
                f"{ruling.reason} One-off faults have struck {self._strikes.spread()}, and none stands out."
            )
            return replace(ruling, verdict=Verdict.SOFTWARE, reason=reason, ranks=())
        else:
            return ruling
        return replace(
            ruling,
            verdict=Verdict.HARDWARE,
            reason=reason,
            remedy=Action.STOP,
            suspect_from=self._strikes.window_start(rank),
            intermittent=ruling.intermittent or steps[0] < self._step or earlier > 0,
        )

    def _give_up(self, rulings: Sequence[Ruling]) -> Ruling:
        unsettled = [ruling for ruling in rulings if ruling.remedy not in _HARMLESS]
        in_transit = all(ruling.verdict is Verdict.TRANSPORT for ruling in unsettled)
        return Ruling(
            verdict=Verdict.TRANSPORT if in_transit else Verdict.SOFTWARE,
            check=unsettled[0].check,
            reason=f"All {MAX_ATTEMPTS} attempts at the step failed, and no single device explains it.",
            tensor=unsettled[0].tensor,
            remedy=Action.STOP,
            suspect_from=unsettled[0].last_pass,
        )
