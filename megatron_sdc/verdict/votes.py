"""Which results are wrong, when several devices have done the same work several times."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from megatron_sdc.verdict.blame import Blame


@dataclass(frozen=True)
class Trial:
    """One run of one party's work by one party. A party is a rank, or several that go by the first."""

    origin: int
    device: int
    result: int
    tensor: str | None = None
    """The first tensor that is not finite."""
    is_original: bool = False
    run: int = 0
    blame: Blame | None = None
    """For a party of several ranks, where a NaN or Inf started."""


@dataclass
class Vote:
    right: list[Trial] = field(default_factory=list)
    wrong: list[Trial] = field(default_factory=list)
    undecided: list[Trial] = field(default_factory=list)
    """The trials of work on which results differ and none has a majority."""


def by_origin(trials: Iterable[Trial]) -> dict[int, list[Trial]]:
    works = defaultdict(list)
    for trial in trials:
        works[trial.origin].append(trial)
    return works


def count_votes(trials: Sequence[Trial]) -> Vote:
    """Only devices of the job's agreeing majority vote.

    A piece of work is seen by four devices at most, so three neighbours with the same fault would
    otherwise outvote a healthy one.
    """
    trusted = _agreeing_majority(trials)
    vote = Vote()
    for work in by_origin(trials).values():
        winner = _winner([trial for trial in work if trial.device in trusted])
        if winner is not None:
            for trial in work:
                (vote.right if trial.result == winner else vote.wrong).append(trial)
        elif len({trial.result for trial in work}) > 1:
            vote.undecided += work
    return vote


def _agreeing_majority(trials: Sequence[Trial]) -> set[int]:
    """The devices joined by chains of equal results, if they are more than half; else none."""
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
    largest, size = Counter(map(find, leader)).most_common(1)[0]
    return {device for device in leader if find(device) == largest} if 2 * size > len(leader) else set()


def _winner(trials: Sequence[Trial]) -> int | None:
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
