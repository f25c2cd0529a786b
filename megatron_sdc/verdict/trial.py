"""Before a device is convicted, it and its peers redo the disputed work until their rates differ clearly."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from megatron_sdc.verdict.rates import RateTest
from megatron_sdc.verdict.strikes import Strikes
from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.verdict.votes import Vote


class Effort(NamedTuple):
    """How long a trial may take. In a round, each device redoes its own work and that of its peers."""

    most_rounds: int
    most_quiet_rounds: int
    """It ends after this many rounds if the suspect has not been wrong in any."""


FOR_AUDITS = Effort(32, 8)
FOR_WHOLE_STEPS = Effort(12, 3)


def try_suspects(
    attributions: Sequence[Attribution],
    *,
    step: int,
    strikes: Strikes,
    redo: Callable[[], Vote],
    device_of: Callable[[int], int],
    effort: Effort,
) -> list[Attribution]:
    """Returns the attributions after a trial of each rank that they would convict, or that keeps failing.

    `redo` runs one round on all ranks, which must call this together. `device_of` gives the device that a
    rank votes with.
    """
    attributions = [replace(a, may_follow_data=True) for a in attributions]
    tests = {a.ranks: RateTest(device_of(a.ranks[0])) for a in attributions if _needs_trial(a, step, strikes)}
    suspects = {test.device for test in tests.values()}
    for number in range(effort.most_rounds):
        is_early = number < effort.most_quiet_rounds
        going = [t for t in tests.values() if not (t.convicts or t.clears) and (is_early or t.own_wrong)]
        if not going:
            break
        vote = redo()
        for test in going:
            test.add(vote, suspects)
    return [_after_trial(a, tests[a.ranks]) if a.ranks in tests else a for a in attributions]


def _needs_trial(attribution: Attribution, step: int, strikes: Strikes) -> bool:
    if attribution.verdict is Verdict.HARDWARE:
        return True
    if not attribution.counts_against_a_rank or strikes.point_to_software():
        return False
    earlier = strikes.of(attribution.ranks[0])
    return len(earlier) > 1 or any(strike.step == step for strike in earlier)


def _after_trial(attribution: Attribution, test: RateTest) -> Attribution:
    if not attribution.counts_against_a_rank:
        return attribution
    tried = replace(attribution, reason=f"{attribution.reason} {test}")
    if test.convicts:
        is_intermittent = attribution.verdict is Verdict.TRANSIENT or attribution.intermittent
        return replace(
            tried, verdict=Verdict.HARDWARE, proposed_action=Action.STOP, intermittent=is_intermittent
        )
    tried = replace(tried, verdict=Verdict.TRANSIENT, proposed_action=Action.RECOMPUTE, intermittent=False)
    if test.clears:
        return replace(tried, verdict=Verdict.SOFTWARE, ranks=(), strikes_all=True)
    # What a peer has got wrong too is not held against the rank.
    return replace(tried, is_strike=not test.peer_wrong)
