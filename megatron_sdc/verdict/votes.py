"""The vote that finds the wrong results when several devices have run the same work several times.

In this module a "device" is whatever runs a piece of work as a unit: one rank, or a model-parallel group or
a whole replica that is identified by its first rank. A vote assumes that most devices are healthy: more than
half with the very same fault outvote the rest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from megatron_sdc.verdict.suspects import Suspects

# Bad nodes can cut a large replica ring into segments, none of which is a majority. A segment votes only if
# it is too long to be faulty as a whole: it must hold this many devices, and this fraction of the ring.
_MIN_SEGMENT_DEVICES = 16
_MIN_SEGMENT_FRACTION = 1 / 32


@dataclass(frozen=True)
class ReplayResult:
    """The outcome of one run of one device's work, on that device or on a peer."""

    origin: int
    """The device whose training work was run."""
    device: int
    """The device that ran it."""
    result: int
    """A label for the outcome. Runs of the same work agree if their labels are equal."""
    tensor: str | None = None
    """The first tensor that was not finite, if the vote is about a NaN or Inf."""
    is_original: bool = False
    """Whether this run was part of training, and not a replay."""
    is_finite: bool = True
    """Whether the run is not known to hold a NaN or Inf, in a vote that is not about those."""
    run: int = 0
    """The number of this run among the runs of the same work."""
    suspects: Suspects | None = None
    """The ranks on which a NaN or Inf started, for a device of several ranks."""


type _ResultsByOrigin = Mapping[int, Sequence[ReplayResult]]


@dataclass
class Vote:
    """The results of a vote, sorted by whether they agree with the majority."""

    right: list[ReplayResult] = field(default_factory=list)
    wrong: list[ReplayResult] = field(default_factory=list)
    undecided: list[ReplayResult] = field(default_factory=list)
    """All results of work on which the runs differ and no outcome has a majority."""


def is_majority(count: int, total: int) -> bool:
    """Returns whether `count` is more than half of `total`."""
    return 2 * count > total


def reached_by_most[T: (int, float)](values: Iterable[T], devices: int) -> T | None:
    """Returns the largest value that a majority of the devices reach, or None if too few have a value.

    `values` holds at most one value for each device. Tolerances are learned through this function, so that
    the errors of a device that is already faulty are not learned as noise.
    """
    for count, value in enumerate(sorted(values, reverse=True), start=1):
        if is_majority(count, devices):
            return value
    return None


def connected_components(members: Iterable[int], links: Iterable[tuple[int, int]]) -> dict[int, int]:
    """Maps each member to the lowest member that a chain of links joins it to (union-find)."""
    parents = {member: member for member in members}

    def root(member: int) -> int:
        while parents[member] != member:
            parents[member] = parents[parents[member]]
            member = parents[member]
        return member

    for one, other in links:
        low, high = sorted((root(one), root(other)))
        parents[high] = low
    return {member: root(member) for member in parents}


def by_origin(results: Iterable[ReplayResult]) -> dict[int, list[ReplayResult]]:
    """Groups results by the device whose work they are runs of."""
    grouped = defaultdict(list)
    for result in results:
        grouped[result.origin].append(result)
    return grouped


def count_votes(results: Sequence[ReplayResult]) -> Vote:
    """Decides for each piece of work which of its results are right.

    Only devices that agree with the majority of the whole ring have a vote. Each piece of work is run by at
    most four devices, so three neighbours with the same fault would otherwise outvote a healthy one.
    Three peers that are steadily wrong alike on one piece of work, and right on all other work, still do.
    """
    grouped = by_origin(results)
    disputed = {origin: runs for origin, runs in grouped.items() if len({run.result for run in runs}) > 1}
    voters = _voters(results, disputed)
    winners = {
        origin: _winner([run for run in runs if run.device in voters]) for origin, runs in grouped.items()
    }
    for origin in _doubtful_wins(disputed, winners, len(voters)):
        winners[origin] = None

    vote = Vote()
    for origin, runs in grouped.items():
        if winners[origin] is not None:
            vote.right += [run for run in runs if run.result == winners[origin]]
            vote.wrong += [run for run in runs if run.result != winners[origin]]
        elif origin in disputed:
            vote.undecided += runs
    return vote


def _voters(results: Sequence[ReplayResult], disputed: _ResultsByOrigin) -> set[int]:
    """Returns the devices that chains of equal results join, if they are a majority, or else an empty set.

    A few bad nodes in a row break the chain. So long segments count together, unless they disagree.
    """
    first_device: dict[tuple[int, int], int] = {}
    agreements = [
        (run.device, first_device.setdefault((run.origin, run.result), run.device)) for run in results
    ]
    segment_of = connected_components((run.device for run in results), agreements)
    devices = len(segment_of)
    sizes = Counter(segment_of.values())
    long_enough = max(_MIN_SEGMENT_DEVICES, _MIN_SEGMENT_FRACTION * devices)
    voting = {segment for segment, size in sizes.items() if size >= long_enough or is_majority(size, devices)}

    # Where segments meet in a dispute, only one that is larger than all the others keeps its vote.
    for runs in disputed.values():
        involved = {segment_of[run.device] for run in runs}
        for segment in involved:
            if any(sizes[other] >= sizes[segment] for other in involved - {segment}):
                voting.discard(segment)

    voters = {device for device, segment in segment_of.items() if segment in voting}
    return voters if is_majority(len(voters), devices) else set()


def _winner(runs: Sequence[ReplayResult]) -> int | None:
    """Returns the outcome that a majority of the devices got for one piece of work, or None.

    If several outcomes have as many devices, as on a single device, the most frequent one wins.
    """
    devices_by_result = defaultdict(list)
    for run in runs:
        devices_by_result[run.result].append(run.device)
    support = {result: (len(set(devices)), len(devices)) for result, devices in devices_by_result.items()}
    best = max(support.values(), default=(0, 0))
    leading = [result for result in support if support[result] == best]
    if len(leading) == 1 and is_majority(best[0], len({run.device for run in runs})):
        return leading[0]
    return None


def _doubtful_wins(disputed: _ResultsByOrigin, winners: Mapping[int, int | None], voters: int) -> list[int]:
    """Returns the origins of work whose winners are less credible than a device that they outvoted.

    A device that is right now and then has a vote, however often it is wrong. So devices that contradict
    themselves, or are outvoted on other work, must not outvote a device that does neither.
    """
    nondeterministic: set[int] = set()
    lost_origins: dict[int, set[int]] = defaultdict(set)
    for origin, runs in disputed.items():
        first_result: dict[int, int] = {}
        for run in runs:
            if first_result.setdefault(run.device, run.result) != run.result:
                nondeterministic.add(run.device)
            if winners[origin] not in (None, run.result):
                lost_origins[run.device].add(origin)
    # Unless most devices repeat their own results, failing to do so says nothing about one of them.
    most_repeat = is_majority(voters - len(nondeterministic), voters)

    def is_doubtful(origin: int) -> bool:
        devices = {run.device for run in disputed[origin]}
        won = {run.device for run in disputed[origin] if run.result == winners[origin]}
        outvoted = devices - won
        if won <= nondeterministic:
            return bool(outvoted if most_repeat else outvoted - nondeterministic)
        credible = {device for device in devices - nondeterministic if lost_origins[device] <= {origin}}
        return bool(credible) and credible.isdisjoint(won)

    return [origin for origin in disputed if winners[origin] is not None and is_doubtful(origin)]
