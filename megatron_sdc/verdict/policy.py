"""The one place where what the checks have found becomes an action."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_sdc.verdict.strikes import Strike, Strikes
from megatron_sdc.verdict.types import Action, Attribution, Incident, Moment, Resolution, Verdict

MAX_ATTEMPTS = 3
# Beyond this it is not the data that gives NaN, but the weights.
_MOST_SKIPS_IN_A_ROW = 10


class RetryPolicy:
    """Chooses the action on each attempt at one step, and turns the step's attributions into incidents.

    It is deterministic, and all ranks give it the same input, so they choose alike without communicating.
    """

    def __init__(self, step: int, strikes: Strikes, moment: Moment = Moment.STEP) -> None:
        self._step = step
        self._strikes = strikes
        self._moment = moment
        self._attempts = 0
        self._decided: list[tuple[Attribution, Action]] = []
        strikes.forget_old(step)

    def choose(self, resolution: Resolution) -> Action:
        """Returns the action on an attempt. The step loop calls it once for each."""
        # A retry without an attribution is not counted. It cannot loop, as each check limits its own.
        is_counted = resolution.attributions or not resolution.retry
        action = self.decide(resolution.attributions) if is_counted else Action.NONE
        return Action.SKIP if resolution.skip and action is not Action.STOP else action

    def decide(self, attributions: Sequence[Attribution]) -> Action:
        """Counts an attempt and its strikes, and returns the gravest action that is called for."""
        # An attempt that only showed a harmless difference does not count towards MAX_ATTEMPTS.
        if not attributions or any(a.proposed_action is not Action.NONE for a in attributions):
            self._attempts += 1
        # What is already fixed was found in an earlier attempt, which was not counted then.
        if any(a.is_already_fixed for a in attributions):
            self._attempts += 1
        if any(a.strikes_all for a in attributions):
            self._strikes.note_bug(self._step)
        self._add_strikes(attributions)
        attributions = [self._in_view_of_strikes(a) for a in attributions]
        action = _gravest(
            [
                a.proposed_action
                for a in attributions
                if a.proposed_action is Action.STOP or not a.is_already_fixed
            ]
        )
        if action in (Action.RECOMPUTE, Action.REPAIR) and self._attempts >= MAX_ATTEMPTS:
            attributions.append(_give_up(attributions))
            action = Action.STOP
        for attribution in attributions:
            is_overtaken = action is Action.STOP and not attribution.proposed_action.is_harmless
            self._decided.append((attribution, Action.STOP if is_overtaken else attribution.proposed_action))
        return action

    def incidents(self) -> list[Incident]:
        """Returns an incident for each verdict, with the one that stops the job last."""
        convicted = {a.ranks for a, _ in self._decided if a.verdict is Verdict.HARDWARE}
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
        return sorted(incidents, key=lambda i: any(a.proposed_action is Action.STOP for a in i.attributions))

    def _add_strikes(self, attributions: Sequence[Attribution]) -> None:
        # Two checks may have seen the same fault, so a rank gets at most one strike for an attempt.
        firsts: dict[int, Attribution] = {}
        for attribution in (a for a in attributions if a.counts_against_a_rank):
            firsts.setdefault(attribution.ranks[0], attribution)
        for rank, first in firsts.items():
            self._strikes.add(Strike(rank, self._step, first.last_pass or self._step, first.tensor or ""))

    def _in_view_of_strikes(self, attribution: Attribution) -> Attribution:
        """Returns the attribution with its suspect window, and as `hardware` if strikes convict the rank."""
        if attribution.verdict is Verdict.INCONCLUSIVE and attribution.proposed_action is Action.STOP:
            return replace(attribution, suspect_from=attribution.last_pass)
        if not attribution.counts_against_a_rank:
            return attribution
        rank = attribution.ranks[0]
        strikes = self._strikes.of(rank)
        steps = [strike.step for strike in strikes if not strike.is_from_earlier_job]
        earlier = len(strikes) - len(steps)
        if attribution.verdict is Verdict.HARDWARE:
            reason = attribution.reason
        elif self._is_wrong_again(attribution, steps.count(self._step)):
            reason = f"Rank {rank} was wrong again when the step was recomputed."
        elif self._strikes.stands_out(rank):
            when = f"({earlier} in earlier jobs)" if earlier else f"since step {steps[0]}"
            reason = f"Rank {rank} has had {len(strikes)} faults {when}, far more than the others."
        elif self._strikes.point_to_software():
            spread = f"One-off faults have struck {self._strikes.spread()}, and none stands out."
            return replace(
                attribution, verdict=Verdict.SOFTWARE, reason=f"{attribution.reason} {spread}", ranks=()
            )
        else:
            return attribution
        return replace(
            attribution,
            verdict=Verdict.HARDWARE,
            reason=reason,
            proposed_action=Action.STOP,
            suspect_from=min(self._strikes.first_suspect_step(rank), attribution.suspect_from or self._step),
            intermittent=attribution.intermittent or steps[0] < self._step or earlier > 0,
        )

    def _is_wrong_again(self, attribution: Attribution, failures: int) -> bool:
        """Returns whether so many failed attempts at one step convict a rank."""
        if attribution.may_follow_data:
            # A bug that is likely to strike three times in a row would have shown in the trial.
            return failures >= MAX_ATTEMPTS and not self._strikes.point_to_software()
        return failures > 1


class ReproduciblePolicy:
    """Applies `--sdc-on-reproducible` to the steps of a run that are just as bad on other devices."""

    def __init__(self, setting: str) -> None:
        self._setting = setting
        self.on_spike = {"apply": Action.NONE, "skip": Action.SKIP, "stop": Action.STOP}[setting]
        """The action on a real spike, whose values are finite."""
        self._steps_in_a_row: list[int] = []

    def on_non_finite(
        self, step: int, attributions: Sequence[Attribution], *, loss_scaler_would_skip: bool
    ) -> list[Attribution]:
        """Returns the attributions of a NaN or Inf, with a skip in place of the stop where that is allowed.

        A step that is left to Megatron's loss scaler counts as already fixed, since the scaler skips it.
        """
        if all(a.verdict is not Verdict.REPRODUCIBLE for a in attributions):
            return list(attributions)
        if step - 1 not in self._steps_in_a_row:
            self._steps_in_a_row = []
        self._steps_in_a_row.append(step)
        is_left_to_scaler = self._setting == "apply" and loss_scaler_would_skip
        may_skip = self._setting == "skip" or is_left_to_scaler
        if not may_skip or len(self._steps_in_a_row) > _MOST_SKIPS_IN_A_ROW:
            return list(attributions)
        return [
            replace(a, proposed_action=Action.SKIP, is_already_fixed=is_left_to_scaler)
            if a.verdict is Verdict.REPRODUCIBLE
            else a
            for a in attributions
        ]


def _gravest(actions: Sequence[Action]) -> Action:
    return max(actions, key=list(Action).index, default=Action.NONE)


def _give_up(attributions: Sequence[Attribution]) -> Attribution:
    unsettled = [a for a in attributions if not a.proposed_action.is_harmless]
    in_transit = all(a.verdict is Verdict.TRANSPORT for a in unsettled)
    return Attribution(
        verdict=Verdict.TRANSPORT if in_transit else Verdict.SOFTWARE,
        check=unsettled[0].check,
        reason=f"All {MAX_ATTEMPTS} attempts at the step failed, and no single device explains it.",
        tensor=unsettled[0].tensor,
        proposed_action=Action.STOP,
        suspect_from=unsettled[0].last_pass,
    )
