"""Which results are wrong, when several devices have done the same work several times."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from megatron_sdc.verdict.suspects import Suspects

# A stretch of the ring that bad nodes have cut off votes only if it is too long to be bad itself.
_LEAST_STRETCH, _LEAST_STRETCH_SHARE = 16, 1 / 32


@dataclass(frozen=True)
class ReplayResult:
    """One run of one party's work by one party. A party is a rank, or several that go by the first."""

    origin: int
    device: int
    result: int
    tensor: str | None = None
    """The first tensor that is not finite."""
    is_original: bool = False
    run: int = 0
    suspects: Suspects | None = None
    """For a party of several ranks, where a NaN or Inf started."""


type Work = Sequence[ReplayResult]
"""All trials of one origin."""


@dataclass
class Vote:
    right: list[ReplayResult] = field(default_factory=list)
    wrong: list[ReplayResult] = field(default_factory=list)
    undecided: list[ReplayResult] = field(default_factory=list)
    """The trials of work on which results differ and none has a majority."""


def by_origin(trials: Iterable[ReplayResult]) -> dict[int, list[ReplayResult]]:
    works = defaultdict(list)
    for trial in trials:
        works[trial.origin].append(trial)
    return works


def count_votes(trials: Sequence[ReplayResult]) -> Vote:
    """Only devices of the job's agreeing majority vote.

    A piece of work is seen by four devices at most, so three neighbours with the same fault would
    otherwise outvote a healthy one.
    """
    works = by_origin(trials)
    disputed = {origin: work for origin, work in works.items() if len({t.result for t in work}) > 1}
    trusted = _agreeing_majority(trials, disputed.values())
    winners = {origin: _winner([t for t in work if t.device in trusted]) for origin, work in works.items()}
    for origin in _doubtful_wins(disputed, winners, len(trusted)):
        winners[origin] = None
    vote = Vote()
    for origin, work in works.items():
        if winners[origin] is not None:
            for trial in work:
                (vote.right if trial.result == winners[origin] else vote.wrong).append(trial)
        elif origin in disputed:
            vote.undecided += work
    return vote


def _doubtful_wins(works: Mapping[int, Work], winners: Mapping[int, int | None], voters: int) -> list[int]:
    """The origins of work whose winners are less credible than a device that they outvoted.

    A device that is right now and then belongs to the agreeing majority, however often it is wrong.
    """
    unsteady: set[int] = set()
    lost: dict[int, set[int]] = defaultdict(set)
    for origin, work in works.items():
        first: dict[int, int] = {}
        for trial in work:
            if first.setdefault(trial.device, trial.result) != trial.result:
                unsteady.add(trial.device)
            if winners[origin] not in (None, trial.result):
                lost[trial.device].add(origin)

    def is_doubtful(origin: int) -> bool:
        won = {trial.device for trial in works[origin] if trial.result == winners[origin]}
        outvoted = {trial.device for trial in works[origin]} - won
        # If most devices fail to repeat themselves, that says nothing about one of them.
        if won <= unsteady:
            return bool(outvoted - unsteady or (outvoted and 2 * len(unsteady) < voters))
        spotless = {device for device in (won | outvoted) - unsteady if lost[device] <= {origin}}
        return bool(spotless) and spotless.isdisjoint(won)

    return [origin for origin in works if winners[origin] is not None and is_doubtful(origin)]


def _agreeing_majority(trials: Sequence[ReplayResult], disputed: Iterable[Work]) -> set[int]:
    """The devices joined by chains of equal results, if they are more than half; else none.

    A few bad nodes in a row break the chain. So long stretches count together, unless they disagree.
    """
    leader = {trial.device: trial.device for trial in trials}

    def find(device: int) -> int:
        while leader[device] != device:
            leader[device] = leader[leader[device]]
            device = leader[device]
        return device

    first_with: dict[tuple[int, int], int] = {}
    for trial in trials:
        other = first_with.setdefault((trial.origin, trial.result), trial.device)
        leader[find(trial.device)] = find(other)
    groups = {device: find(device) for device in leader}
    sizes = Counter(groups.values())
    least = min(len(groups) // 2 + 1, max(_LEAST_STRETCH, _LEAST_STRETCH_SHARE * len(groups)))
    voting = {group for group, size in sizes.items() if size >= least}
    for work in disputed:
        met = {groups[trial.device] for trial in work}
        voting -= {one for one in met & voting if any(sizes[other] >= sizes[one] for other in met - {one})}
    trusted = {device for device, group in groups.items() if group in voting}
    return trusted if 2 * len(trusted) > len(groups) else set()


def _winner(trials: Sequence[ReplayResult]) -> int | None:
    """The result that most devices got. Among equals, as on a single device, the more frequent one."""
    devices = defaultdict(list)
    for trial in trials:
        devices[trial.result].append(trial.device)
    ranking = sorted(((len(set(got)), len(got), result) for result, got in devices.items()), reverse=True)
    if not ranking or (len(ranking) > 1 and ranking[0][:2] == ranking[1][:2]):
        return None
    supporters, _, result = ranking[0]
    return result if 2 * supporters > len({trial.device for trial in trials}) else None


def reached_by_most[T: (int, float)](values: Iterable[T], devices: int) -> T | None:
    """The largest value that more than half of the devices reach, given one for each device that has any.

    Noise is learned only from most devices, so that one that is already faulty is not learned as noise.
    """
    ranking = sorted(values, reverse=True)
    return ranking[devices // 2] if len(ranking) > devices // 2 else None
