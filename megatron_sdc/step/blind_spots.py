"""What the planned checks cannot see in this job, as sentences."""

from collections.abc import Iterator, Mapping

from megatron_sdc.job import Workload


def blind_spots(intervals: Mapping[str, int], workload: Workload, replicas: int) -> Iterator[str]:
    yield from _of_audits(intervals, workload, replicas)
    if workload.team_size > 1:
        yield "A one-off NaN between audits is recomputed, but often traced only to the ranks that share it."
    if not intervals["weights"]:
        yield "Weights are not compared on a schedule."
    elif intervals["weights"] > 1:
        yield f"A flip in a 16-bit weight lasts one step; 1 step in {intervals['weights']} is checked."
    if not intervals["gradient"]:
        yield "NaN and Inf are left to Megatron."
    yield from workload.blind_spots


def of_updates(intervals: Mapping[str, int], snapshot: str, why_no_snapshot: str) -> Iterator[str]:
    if not intervals["update"]:
        yield "A finite one-off fault between audits is applied, however large it is."
    elif snapshot == "off":
        yield f"The update guard decides early, and does not see what is written: {why_no_snapshot}."
    if not intervals["optimizer"]:
        yield "The optimizer's state is not checked."
    elif snapshot == "off" and "observe" not in why_no_snapshot:
        yield "The optimizer's kernel is not checked, and damage to state without a copy stops the job."


def _of_audits(intervals: Mapping[str, int], workload: Workload, replicas: int) -> Iterator[str]:
    whole = intervals["microbatch_audit"]
    one_layer, shards = (intervals.get(name, 0) * workload.layers for name in ("layer_audit", "shard_audit"))
    if not (whole or one_layer or shards):
        yield "No audit is on, so a wrong but finite result goes unseen."
        return
    yield "Audits sample, so a small one-off fault outside the audited work goes unseen."
    if delay := (replicas > 1 and (one_layer or whole)) or shards:
        yield f"A permanent fault in one layer can last up to {delay} steps before it is seen."
    if not whole:
        yield "Embedding, head and loss are not audited."
    if replicas == 1 and shards:
        yield "With one replica, a fault that repeats is seen only in the layers' linears: not in attention."
    elif replicas == 1:
        yield "With one replica, audits replay on the same device: they miss a fault that repeats."
    elif replicas == 2:
        where = " outside the linears" * (workload.team_size > 1)
        yield f"With two replicas, a permanent fault{where} stops the job but is not pinned on one of them."
