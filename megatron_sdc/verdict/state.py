"""Rulings on weights and optimizer state that are not what they were, or not what they should be."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Action, Attribution, Verdict

_MOST_NAMED = 200


def changed_in_memory(check: str, tensors: Mapping[int, str], lost: Sequence[int]) -> list[Attribution]:
    """`lost` are the ranks that have no good copy to restore."""
    without_copy = set(lost)
    return [
        Attribution(
            verdict=Verdict.TRANSIENT,
            check=check,
            reason=f"On rank {rank}, what the last update wrote has changed in memory since."
            + " No good copy of it is left." * (rank in without_copy),
            ranks=(rank,),
            tensor=tensor,
            proposed_action=Action.STOP if lost else Action.REPAIR,
        )
        for rank, tensor in tensors.items()
    ]


def snapshot_lost(check: str, ranks: Sequence[int]) -> list[Attribution]:
    return [
        Attribution(
            verdict=Verdict.TRANSIENT,
            check=check,
            reason=f"A doubtful update cannot be undone: the snapshot of rank {rank} has changed in memory.",
            ranks=(rank,),
            proposed_action=Action.STOP,
        )
        for rank in ranks
    ]


def non_finite_update(check: str, suspects: Suspects, ending: str) -> Attribution:
    return Attribution(
        verdict=Verdict.INCONCLUSIVE,
        check=check,
        reason=f"The update holds NaN or Inf, and {ending}.",
        ranks=suspects.ranks,
        tensor=suspects.tensor,
        proposed_action=Action.STOP,
    )


def unexplained_masters(check: str, suspects: Suspects) -> Attribution:
    return Attribution(
        verdict=Verdict.INCONCLUSIVE,
        check=check,
        reason="Masters did not move as their moments say, in the recompute too, and no peer can redo them.",
        ranks=suspects.ranks,
        tensor=suspects.tensor,
        proposed_action=Action.STOP,
    )


def made_by_the_formula(attribution: Attribution) -> Attribution:
    reason = "The optimizer makes it from finite gradients: look at its settings, such as --adam-eps."
    return replace(attribution, verdict=Verdict.SOFTWARE, ranks=(), reason=f"{attribution.reason} {reason}")


def non_finite_weights(check: str, tensors: Mapping[int, str]) -> Attribution:
    """The masters are finite, so the weights can be made from them again."""
    return Attribution(
        verdict=Verdict.TRANSIENT,
        check=check,
        reason=f"On {len(tensors)} rank(s), weights hold NaN or Inf although their masters do not.",
        candidates=tuple(tensors),
        tensor=next(iter(tensors.values())),
        proposed_action=Action.REPAIR,
    )


def non_finite_state(check: str, tensors: Mapping[int, str]) -> Attribution:
    return Attribution(
        verdict=Verdict.SOFTWARE,
        check=check,
        reason=f"On {len(tensors)} rank(s), the trained state holds NaN or Inf, and no good copy is left.",
        candidates=tuple(tensors),
        tensor=next(iter(tensors.values())),
        proposed_action=Action.STOP,
    )


def judge_gather(wrong: Mapping[int, Sequence[Sequence[int]]]) -> list[Attribution]:
    """For each rank: the owners whose weights it does not hold as sealed, each with its group's size."""
    holders: dict[tuple[int, int], list[int]] = defaultdict(list)
    for rank, rows in wrong.items():
        for owner, size in rows:
            holders[owner, size].append(rank)
    attributions, alone = [], set[int]()
    for (owner, size), ranks in holders.items():
        if len(ranks) == 1 or 2 * len(ranks) <= size:
            alone.update(ranks)
            continue
        attributions.append(
            Attribution(
                verdict=Verdict.TRANSPORT,
                check="collective",
                reason=f"{len(ranks)} of {size} replicas hold other weights than rank {owner} wrote.",
                candidates=(owner,),
                links=() if owner in ranks else tuple((owner, rank) for rank in ranks[:_MOST_NAMED]),
                proposed_action=Action.REPAIR,
            )
        )
    return attributions + [
        Attribution(
            verdict=Verdict.TRANSIENT,
            check="weights",
            reason=f"The weights of rank {rank} differ from those that the last update wrote.",
            ranks=(rank,),
            proposed_action=Action.REPAIR,
        )
        for rank in sorted(alone)
    ]


def drifted(check: str, names: Sequence[str]) -> list[Attribution]:
    """Nothing tells which copy is right, so none is overwritten."""
    return [
        Attribution(
            verdict=Verdict.SOFTWARE,
            check=check,
            reason=f"The copies of {name} differ inside a replica.",
            tensor=name,
            proposed_action=Action.NONE,
        )
        for name in names[:_MOST_NAMED]
    ]


def damaged_sum(check: str, receivers: Sequence[int], group: Sequence[int]) -> Attribution:
    """A sum passes through all ranks of its group."""
    who = f"rank {receivers[0]}" if len(receivers) == 1 else f"{len(receivers)} of its {len(group)} ranks"
    return Attribution(
        verdict=Verdict.TRANSPORT,
        check=check,
        reason=f"The gradient reduction gave {who} a sum that does not match its checksum.",
        candidates=tuple(group),
    )
