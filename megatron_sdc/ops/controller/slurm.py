"""Slurm's nodes and jobs, through scontrol."""

import os
import re
import shutil
from datetime import UTC, datetime

from megatron_sdc.errors import SDCError
from megatron_sdc.ops.controller.scheduler import Node, RefusedError
from megatron_sdc.ops.controller.verdicts import HardwareVerdict
from megatron_sdc.ops.slurm import host_names, one_node, slurm

# HyperPod ignores any other spelling.
_REPLACE, _REBOOT = "Action:Replace", "Action:Reboot"


class SlurmScheduler:
    name = "slurm"
    isolation = "drain"

    def __init__(self) -> None:
        if not shutil.which("scontrol"):
            raise SDCError("there is no scontrol on PATH; without Slurm, give --scheduler kubernetes")
        # Otherwise scontrol prints local times with no zone, in a format that the user may have changed.
        os.environ["SLURM_TIME_FORMAT"] = "%s"

    def job_nodes(self, verdict: HardwareVerdict) -> list[str] | None:
        job = verdict.stop.slurm_job
        if job is None:
            return None
        nodes: list[str] = []
        for record in _records_of(job):
            node_list = _field(record, "NodeList")
            start = _time(record, "StartTime")
            has_run_then = node_list not in ("", "(null)") and start is not None and start <= verdict.time
            # After a requeue or a resize, and while a job ends, Slurm does not list all that the run had.
            has_shrunk = _field(record, "ResizeTime") or _field(record, "JobState") == "COMPLETING"
            if has_shrunk or (_field(record, "Restarts") != "0" and not has_run_then):
                return None
            if node_list in ("", "(null)"):
                return []
            nodes += host_names(node_list)
        return nodes or None

    def node(self, name: str) -> Node | None:
        try:
            one_node(name)
        except SDCError as error:
            raise RefusedError(str(error)) from None
        shown = _show("node", name, unknown=(f"Node {name} not found",))
        if _field(shown, "NodeName") != name:
            return None
        states = set(re.findall(r"[A-Z_]+", _field(shown, "State")))
        if not states:
            raise SDCError(f"scontrol shows no State for {name}")
        reason = _field(shown, "Reason")
        address = _field(shown, "NodeAddr")
        is_address = re.fullmatch(r"\d+(\.\d+){3}", address)
        return Node(
            name=name,
            host=f"ip-{address.replace('.', '-')}" if is_address else name,
            since=_time(shown, "BootTime"),
            # DOWN is not enough: such a node may return by itself.
            is_isolated=bool(states & {"DRAIN", "FAIL"}) or reason == _REPLACE,
            is_being_replaced=reason == _REPLACE and bool(states & {"FAIL", "DOWN"}),
            is_being_rebooted=reason == _REBOOT,
            has_jobs=bool(states & {"ALLOCATED", "MIXED", "COMPLETING"}),
            is_down=bool(states & {"DOWN", "FAIL", "NOT_RESPONDING"}),
        )

    def isolate(self, node: Node, reason: str) -> None:
        _update(node, "DRAIN", reason)

    def mark_for_replacement(self, node: Node) -> None:
        _update(node, "FAIL", _REPLACE)

    def readmit(self, name: str, reason: str, job: str) -> None:
        if f"Reason={reason}" in _show("node", one_node(name), unknown=()):
            slurm("scontrol", "update", f"NodeName={name}", "State=RESUME")
        for record in _records_of(job) if job else ():
            excluded = _field(record, "ExcNodeList")
            # Slurm takes such a change only for a waiting job.
            if _field(record, "JobState") == "PENDING" and name in (nodes := host_names(excluded)):
                task = _field(record, "ArrayTaskId")
                own = f"{_field(record, 'ArrayJobId')}_{task}" if task else _field(record, "JobId")
                rest = ",".join(node for node in nodes if node != name)
                slurm("scontrol", "update", f"JobId={own}", f"ExcNodeList={rest}")


def _records_of(job: str) -> list[str]:
    """Returns what `scontrol` shows of each part of the job, or nothing if Slurm has forgotten it."""
    if not re.fullmatch(r"[0-9]{1,10}", job):
        raise RefusedError(f"{job!r} is not the id of a Slurm job")
    shown = _show("job", job, unknown=("Invalid job id", f"Job {job} not found"))
    # The reply also has the other tasks of an array, and the other parts of a heterogeneous job.
    records = re.split(r"^(?=JobId=)", shown, flags=re.MULTILINE)
    return [record for record in records if job in (_field(record, "JobId"), _field(record, "HetJobId"))]


def _update(node: Node, state: str, reason: str) -> None:
    slurm("scontrol", "update", f"NodeName={one_node(node.name)}", f"State={state}", f"Reason={reason}")


def _show(kind: str, name: str, *, unknown: tuple[str, ...]) -> str:
    """Returns what `scontrol show` prints, or nothing if Slurm knows no such thing. Silence is an error."""
    try:
        return slurm("scontrol", "show", kind, name)
    except SDCError as error:
        if any(words in str(error) for words in unknown):
            return ""
        raise


def _field(record: str, name: str) -> str:
    """Returns a field's value up to its first space, or an empty string."""
    found = re.search(rf"(?:^|\s){name}=(\S*)", record)
    return found[1] if found else ""


def _time(record: str, name: str) -> datetime | None:
    seconds = _field(record, name)
    return datetime.fromtimestamp(int(seconds), UTC) if seconds.isdecimal() else None
