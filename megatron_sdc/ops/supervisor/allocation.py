"""The Slurm job that this process runs in. Nothing here needs an administrator's rights."""

import functools
import os
import re
from dataclasses import dataclass

from megatron_sdc.errors import SDCError
from megatron_sdc.ops.slurm import host_names, one_node, slurm_with_retries


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """The job as Slurm has it now. The environment's node list is stale once HyperPod replaces a node."""

    job: str
    nodes: list[str]
    required: list[str]
    excluded: list[str]
    queued_at: str
    """When it was submitted or last requeued, in a form that sorts."""
    is_running: bool
    has_timed_out: bool
    may_requeue: bool

    def requeue(self, bad_nodes: list[str], readmitted: list[str], least: int, most: int) -> None:
        """Requeues the job without the bad nodes. It keeps its id, options, script and environment.

        Slurm takes exclusions only for a waiting job. So they follow the requeue, in the time between its
        SIGTERM, which the caller must ignore, and its SIGKILL. The job cannot start again before that.
        """
        excluded = [node for node in self.excluded if node not in readmitted]
        changes = [f"ExcNodeList={_joined([*excluded, *bad_nodes])}"]
        if least < most:
            # The cluster may have no other node for the spare's place.
            changes.append(f"NumNodes={least}-{most}")
        if set(self.required) & set(bad_nodes):
            changes.append(f"ReqNodeList={_joined([n for n in self.required if n not in bad_nodes])}")
        try:
            slurm_with_retries("scontrol", "requeue", self.job)
        except SDCError as error:
            # A try that got no answer may have had its effect.
            if "pending execution" not in str(error):
                raise
        if bad_nodes or readmitted:
            slurm_with_retries("scontrol", "update", f"JobId={self.job}", *changes)


def own_job() -> str:
    """Returns the id by which Slurm's commands mean this job and no other."""
    # The plain id of an array's last task also means the whole array.
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if job := os.environ.get("SLURM_JOB_ID"):
        return job
    raise SDCError("supervise runs inside a Slurm job, and SLURM_JOB_ID is not set; start it with sbatch")


def read_allocation(job: str) -> Allocation:
    fields = _show("job", job)
    return Allocation(
        job=job,
        nodes=_nodes(fields.get("NodeList")),
        required=_nodes(fields.get("ReqNodeList")),
        excluded=_nodes(fields.get("ExcNodeList")),
        queued_at=fields.get("SubmitTime", ""),
        is_running=fields.get("JobState") == "RUNNING",
        has_timed_out=fields.get("Reason") == "TimeLimit",
        may_requeue=fields.get("Requeue") == "1" and fields.get("BatchFlag") != "0",
    )


def read_domains() -> dict[str, str]:
    """Returns each node's block in Slurm's topology, or its leaf switch, as its NVLink domain."""
    shown = slurm_with_retries("scontrol", "show", "topology")
    found = re.findall(r"^(BlockName=\S+|SwitchName=\S+ Level=0) .*?\bNodes=(\S+)", shown, re.MULTILINE)
    if not found:
        raise SDCError("segments need the NVLink domains, and `scontrol show topology` lists no blocks")
    return {node: domain for domain, nodes in found for node in _nodes(nodes)}


@functools.cache
def host_of(node: str) -> str:
    return _show("node", one_node(node)).get("NodeHostName", node)


def boot_time(node: str) -> str:
    """Returns the time in the form of `queued_at`, or an empty string if it is not known."""
    try:
        time = _show("node", one_node(node)).get("BootTime", "")
    except SDCError:
        # The node may have been removed from the cluster.
        return ""
    return time if re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]+", time) else ""


def terminate_step(job: str, name: str) -> bool:
    """Sends SIGTERM to the tasks of the job's step of this name. Returns whether there is such a step."""
    listed = slurm_with_retries(
        "squeue", "--steps", f"--jobs={job}", "--noheader", "--format=%i %j"
    ).splitlines()
    steps = [line.split()[0] for line in listed if line.split()[1:] == [name]]
    if steps:
        slurm_with_retries("scancel", "--signal=TERM", *steps)
    return bool(steps)


def _show(kind: str, name: str) -> dict[str, str]:
    # Text that the user chose is on the first line, and after the fields that are read here.
    rest = slurm_with_retries("scontrol", "show", kind, name).partition("\n")[2]
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", rest)))


def _nodes(node_list: str | None) -> list[str]:
    return host_names(node_list) if node_list and node_list != "(null)" else []


def _joined(nodes: list[str]) -> str:
    return ",".join(map(one_node, dict.fromkeys(nodes)))
