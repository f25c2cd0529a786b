"""Attributions for damaged state: weights, the optimizer's masters and moments, and reduced gradients.

These findings need no replay. The state is compared with a fingerprint or a checksum that was taken earlier,
or it is not finite. "Masters" are the optimizer's FP32 copies of the weights. In every function, `check` is
the name of the check that made the finding.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Action, Attribution, Resolution, Verdict
from megatron_sdc.verdict.votes import is_majority

# A finding lists at most this many links or tensors, so that its record does not grow with the job.
_MAX_LISTED = 200


def attribute_memory_change(check: str, tensors: Mapping[int, str], lost: Sequence[int]) -> list[Attribution]:
    """Attributes state that no longer matches the fingerprint that was taken after the last update.

    `tensors` names the first changed tensor of each affected rank. `lost` are the ranks that have no good
    copy to restore. If there is any such rank, the job stops.
    """
    without_copy = set(lost)
    attributions = []
    for rank, tensor in tensors.items():
        reason = f"On rank {rank}, what the last update wrote has changed in memory since."
        if rank in without_copy:
            reason += " No good copy of it is left."
        attributions.append(
            Attribution(
                verdict=Verdict.TRANSIENT,
                check=check,
                reason=reason,
                ranks=(rank,),
                tensor=tensor,
                proposed_action=Action.STOP if lost else Action.REPAIR,
            )
        )
    return attributions


def attribute_lost_snapshot(check: str, ranks: Sequence[int]) -> list[Attribution]:
    """Attributes a rollback that failed because the snapshots of these ranks are damaged. The job stops."""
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


NO_SNAPSHOT = "The update cannot be undone, since this step has no snapshot."


def stop_instead_of_recompute(resolution: Resolution, ending: str) -> Resolution:
    """Turns a rejection into a stop, for the reason in `ending`. The restart recomputes the step."""
    if any(a.proposed_action is Action.STOP for a in resolution.attributions):
        return resolution
    # No recompute shows that the fault was a one-off, so the steps since the last pass are in doubt.
    attributions = [
        a
        if a.proposed_action.is_harmless or a.is_already_fixed
        else replace(a, reason=f"{a.reason} {ending}", proposed_action=Action.STOP, suspect_from=a.last_pass)
        for a in resolution.attributions
    ]
    if all(a.proposed_action is not Action.STOP for a in attributions):
        reason = f"The ranks disagree on the update, and only a recompute would tell why. {ending}"
        attributions.append(
            Attribution(
                verdict=Verdict.INCONCLUSIVE, check="update", reason=reason, proposed_action=Action.STOP
            )
        )
    return replace(resolution, attributions=attributions)


def attribute_non_finite_update(check: str, suspects: Suspects, ending: str) -> Attribution:
    """Attributes an update that holds NaN or Inf and that no recompute has repaired. The job stops.

    `ending` completes the message's sentence with what became of the update.
    """
    return Attribution(
        verdict=Verdict.INCONCLUSIVE,
        check=check,
        reason=f"The update holds NaN or Inf, and {ending}.",
        ranks=suspects.ranks,
        tensor=suspects.tensor,
        proposed_action=Action.STOP,
    )


def reattribute_to_optimizer_settings(attribution: Attribution) -> Attribution:
    """Turns a non-finite update into a `software` verdict, once its gradients are known to be finite."""
    reason = "The optimizer makes it from finite gradients: look at its settings, such as --adam-eps."
    return replace(attribution, verdict=Verdict.SOFTWARE, ranks=(), reason=f"{attribution.reason} {reason}")


def attribute_update_residual(check: str, suspects: Suspects) -> Attribution:
    """Attributes masters that twice missed the optimizer's formula, with no peer to say who is right."""
    return Attribution(
        verdict=Verdict.INCONCLUSIVE,
        check=check,
        reason="Masters did not move as their moments say, in the recompute too, and no peer can redo them.",
        ranks=suspects.ranks,
        tensor=suspects.tensor,
        proposed_action=Action.STOP,
    )


def attribute_non_finite_weights(check: str, tensors: Mapping[int, str]) -> Attribution:
    """Attributes NaN or Inf in weights whose masters are finite, so that they can be made again.

    `tensors` names the first such weight of each affected rank.
    """
    return Attribution(
        verdict=Verdict.TRANSIENT,
        check=check,
        reason=f"On {len(tensors)} rank(s), weights hold NaN or Inf although their masters do not.",
        candidates=tuple(tensors),
        tensor=next(iter(tensors.values())),
        proposed_action=Action.REPAIR,
    )


def attribute_non_finite_state(check: str, tensors: Mapping[int, str]) -> Attribution:
    """Attributes NaN or Inf in state that cannot be restored. The job stops.

    `tensors` names the first such tensor of each affected rank.
    """
    return Attribution(
        verdict=Verdict.SOFTWARE,
        check=check,
        reason=f"On {len(tensors)} rank(s), the trained state holds NaN or Inf, and no good copy is left.",
        candidates=tuple(tensors),
        tensor=next(iter(tensors.values())),
        proposed_action=Action.STOP,
    )


def attribute_gathered_weights(
    wrong_shards: Mapping[int, Sequence[Sequence[int]]], changed_since_gather: Mapping[int, bool | None]
) -> list[Attribution]:
    """Attributes weights that differ from what their owner wrote before the parameter all-gather.

    With the distributed optimizer, each shard of the weights is written by one rank, its owner. For each
    rank, `wrong_shards` holds an (owner, size of the data-parallel group) pair for each shard that does not
    match its owner's fingerprint. A shard that is wrong on most of its group was damaged in the all-gather.
    So was one that a rank has not changed since it arrived. Any other counts against the rank that holds it,
    if that was measured there.
    """
    holders: dict[tuple[int, int], list[int]] = defaultdict(list)
    for rank, shards in wrong_shards.items():
        for owner, group_size in shards:
            holders[owner, group_size].append(rank)

    attributions = []
    is_proven: dict[int, bool] = defaultdict(bool)
    for (owner, group_size), ranks in holders.items():
        if len(ranks) == 1 or not is_majority(len(ranks), group_size):
            local = [rank for rank in ranks if rank == owner or changed_since_gather[rank] is not False]
            for rank in local:
                is_proven[rank] |= rank == owner or bool(changed_since_gather[rank])
            if not (ranks := [rank for rank in ranks if rank not in local]):
                continue
        attributions.append(
            Attribution(
                verdict=Verdict.TRANSPORT,
                check="collective",
                reason=f"{len(ranks)} of {group_size} replicas hold other weights than rank {owner} wrote.",
                candidates=(owner,),
                # If the owner's own copy is wrong too, no link is to be suspected.
                links=() if owner in ranks else tuple((owner, rank) for rank in ranks[:_MAX_LISTED]),
                proposed_action=Action.REPAIR,
            )
        )
    return attributions + [
        Attribution(
            verdict=Verdict.TRANSIENT,
            check="weights",
            reason=f"The weights of rank {rank} differ from those that the last update wrote.",
            ranks=(rank,),
            is_strike=is_proven[rank],
            proposed_action=Action.REPAIR,
        )
        for rank in sorted(is_proven)
    ]


def attribute_tied_weight_drift(check: str, names: Sequence[str]) -> list[Attribution]:
    """Attributes tied weights whose copies differ inside one replica.

    Nothing tells which copy is right, so none is overwritten and training goes on.
    """
    return [
        Attribution(
            verdict=Verdict.SOFTWARE,
            check=check,
            reason=f"The copies of {name} differ inside a replica.",
            tensor=name,
            proposed_action=Action.NONE,
        )
        for name in names[:_MAX_LISTED]
    ]


def attribute_damaged_reduction(check: str, receivers: Sequence[int], group: Sequence[int]) -> Attribution:
    """Attributes a gradient reduction whose result, on the `receivers`, does not match its checksum.

    A sum passes through all ranks of its group, so all of them are candidates.
    """
    who = f"rank {receivers[0]}" if len(receivers) == 1 else f"{len(receivers)} of its {len(group)} ranks"
    return Attribution(
        verdict=Verdict.TRANSPORT,
        check=check,
        reason=f"The gradient reduction gave {who} a sum that does not match its checksum.",
        candidates=tuple(group),
    )


def attribute_damaged_transfers(check: str, links: Sequence[tuple[int, int]]) -> Attribution:
    """Attributes tensors that differ between the two ends of these links of a pipeline."""
    sender, receiver = links[0]
    more = f", as on {len(links) - 1} more link(s)" * (len(links) > 1)
    return Attribution(
        verdict=Verdict.TRANSPORT,
        check=check,
        reason=f"Rank {receiver} got other values than rank {sender} had computed for it{more}.",
        links=tuple(links[:_MAX_LISTED]),
    )


def attribute_damaged_norm(check: str) -> Attribution:
    """Attributes a gradient norm that is wrong although each rank's own term of it is right."""
    reason = "The gradient norm is not the sum of what the ranks have put into it."
    return Attribution(verdict=Verdict.TRANSPORT, check=check, reason=reason, tensor="gradient norm")
