"""After a device's first wrong result, it and its peers redo that work in bursts, until their rates differ.

A fault that is wrong once in a thousand calls would otherwise corrupt training until it has enough strikes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from megatron_sdc.verdict.rates import RateTest
from megatron_sdc.verdict.strikes import SUSPECT_GAPS
from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.verdict.watch import Watch

QUIET_SHARE = 0.1
"""One piece of work takes at most this share of the watch's time, unless the suspect is wrong again in it."""
# Between two bursts, all ranks wait for each other.
_SHORTEST_BURST, _FIRST_BURST, _LONGEST_BURST = 2, 32, 512


def redo_in_bursts(
    suspect: int,
    peers: Sequence[int],
    burst: Callable[[int], Mapping[int, int | None]],
    watch: Watch,
    time_of_run: float,
    *,
    is_second_sign: bool = False,
) -> RateTest:
    """Returns the test of the suspect against peers that redo the same work. All ranks call it together.

    `burst` has all ranks make so many runs. It returns how many were wrong on each, or None if any failed.
    """
    test, runs = RateTest(suspect), _FIRST_BURST
    while peers and not (test.convicts or test.clears):
        time = watch.time_left
        if not (test.own_wrong or is_second_sign):
            time = min(time, QUIET_SHARE * watch.most_time - test.own_runs * time_of_run)
        if (runs := min(runs, int(time / time_of_run))) < _SHORTEST_BURST:
            break
        watch.spend(runs * time_of_run)
        wrong = burst(runs)
        counts = [count for rank in (suspect, *peers) if (count := wrong[rank]) is not None]
        if len(counts) <= len(peers):
            break
        test.add_counts(runs, counts[0], runs * len(peers), sum(counts[1:]))
        runs = min(2 * runs, _LONGEST_BURST)
    return test


def convicted(sign: Attribution, test: RateTest, step: int, audited_runs: float) -> Attribution:
    """Returns the `hardware` attribution. In a step, audits see `audited_runs` of the suspect's kernel."""
    steps_between_signs = test.own_runs / test.own_wrong / audited_runs if audited_runs else step
    return replace(
        sign,
        verdict=Verdict.HARDWARE,
        proposed_action=Action.STOP,
        reason=f"{sign.reason} {test}",
        intermittent=True,
        suspect_from=max(step - round(SUSPECT_GAPS * steps_between_signs), 1),
    )
