"""The one place where rulings become an action."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_sdc.verdict.strikes import Strike, Strikes
from megatron_sdc.verdict.types import Action, Attribution, Incident, Moment, Verdict

MAX_ATTEMPTS = 3
_HARMLESS = (Action.NONE, Action.RESEND)


def _gravest(actions: Sequence[Action]) -> Action:
    return max(actions, key=list(Action).index, default=Action.NONE)


def _counts_against_a_rank(attribution: Attribution) -> bool:
    return (
        attribution.verdict in (Verdict.TRANSIENT, Verdict.HARDWARE)
        and bool(attribution.ranks)
        and attribution.is_strike
    )


class RetryPolicy:
    """The rulings of one step, over all its attempts."""

    def __init__(self, step: int, strikes: Strikes, moment: Moment = Moment.STEP) -> None:
        self._moment = moment
        self._step = step
        self._strikes = strikes
        self._attempts = 0
        self._decided: list[tuple[Attribution, Action]] = []
        strikes.forget_old(step)

    def decide(self, attributions: Sequence[Attribution]) -> Action:
        """Take the rulings of one attempt, and say what to do about it."""
        # An attempt that only showed a harmless difference does not use up one of the three.
        self._attempts += not attributions or any(
            attribution.proposed_action is not Action.NONE for attribution in attributions
        )
        self._attempts += any(attribution.is_already_fixed for attribution in attributions)
        self._add_strikes(attributions)
        attributions = [self._in_view_of_strikes(attribution) for attribution in attributions]
        action = _gravest(
            [
                r.proposed_action
                for r in attributions
                if r.proposed_action is Action.STOP or not r.is_already_fixed
            ]
        )
        if action in (Action.RECOMPUTE, Action.REPAIR) and self._attempts >= MAX_ATTEMPTS:
            attributions.append(self._give_up(attributions))
            action = Action.STOP
        for attribution in attributions:
            is_overtaken = action is Action.STOP and attribution.proposed_action not in _HARMLESS
            self._decided.append((attribution, Action.STOP if is_overtaken else attribution.proposed_action))
        return action

    def incidents(self) -> list[Incident]:
        """One for each verdict, with the one that stops the job last."""
        convicted = {
            attribution.ranks for attribution, _ in self._decided if attribution.verdict is Verdict.HARDWARE
        }
        groups: dict[Verdict, list[tuple[Attribution, Action]]] = {verdict: [] for verdict in Verdict}
        for attribution, action in self._decided:
            is_convicted = attribution.verdict is Verdict.TRANSIENT and attribution.ranks in convicted
            groups[Verdict.HARDWARE if is_convicted else attribution.verdict].append((attribution, action))
        incidents = [
            Incident(
                step=self._step,
                verdict=verdict,
                action=_gravest([action for _, action in decided]),
                attempts=min(max(self._attempts, 1), MAX_ATTEMPTS),
                moment=self._moment,
                attributions=tuple(attribution for attribution, _ in decided),
            )
            for verdict, decided in groups.items()
            if decided
        ]
        return sorted(
            incidents,
            key=lambda incident: any(r.proposed_action is Action.STOP for r in incident.attributions),
        )

    def _add_strikes(self, attributions: Sequence[Attribution]) -> None:
        # Two checks may have seen the same fault: a rank gets one strike an attempt.
        last_passes: dict[int, int] = {}
        for attribution in attributions:
            if _counts_against_a_rank(attribution):
                last_passes.setdefault(attribution.ranks[0], attribution.last_pass or self._step)
        for rank, last_pass in last_passes.items():
            self._strikes.add(Strike(rank, self._step, last_pass))

    def _in_view_of_strikes(self, attribution: Attribution) -> Attribution:
        if attribution.verdict is Verdict.INCONCLUSIVE and attribution.proposed_action is Action.STOP:
            return replace(attribution, suspect_from=attribution.last_pass)
        if not _counts_against_a_rank(attribution):
            return attribution
        rank = attribution.ranks[0]
        strikes = self._strikes.of(rank)
        steps = [strike.step for strike in strikes if not strike.is_earlier]
        earlier = len(strikes) - len(steps)
        if attribution.verdict is Verdict.HARDWARE:
            reason = attribution.reason
        elif steps.count(self._step) > 1:
            reason = f"Rank {rank} was wrong again when the step was recomputed."
        elif self._strikes.stands_out(rank):
            when = f"({earlier} in earlier jobs)" if earlier else f"since step {steps[0]}"
            reason = f"Rank {rank} has had {len(strikes)} faults {when}, far more than the others."
        elif self._strikes.wander():
            reason = f"{attribution.reason} One-off faults have struck {self._strikes.spread()}, and none stands out."
            return replace(attribution, verdict=Verdict.SOFTWARE, reason=reason, ranks=())
        else:
            return attribution
        return replace(
            attribution,
            verdict=Verdict.HARDWARE,
            reason=reason,
            proposed_action=Action.STOP,
            suspect_from=self._strikes.window_start(rank),
            intermittent=attribution.intermittent or steps[0] < self._step or earlier > 0,
        )

    def _give_up(self, attributions: Sequence[Attribution]) -> Attribution:
        unsettled = [
            attribution for attribution in attributions if attribution.proposed_action not in _HARMLESS
        ]
        in_transit = all(attribution.verdict is Verdict.TRANSPORT for attribution in unsettled)
        return Attribution(
            verdict=Verdict.TRANSPORT if in_transit else Verdict.SOFTWARE,
            check=unsettled[0].check,
            reason=f"All {MAX_ATTEMPTS} attempts at the step failed, and no single device explains it.",
            tensor=unsettled[0].tensor,
            proposed_action=Action.STOP,
            suspect_from=unsettled[0].last_pass,
        )
