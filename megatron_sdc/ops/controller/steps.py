"""Takes a verdict's node out of service, and on HyperPod has it replaced.

Each step first looks at the cluster as it is now, so a step that is repeated after a crash does no harm.
"""

import dataclasses
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from megatron_sdc.errors import SDCError
from megatron_sdc.ops.controller.hyperpod import HyperPod, Instance
from megatron_sdc.ops.controller.scheduler import Node, RefusedError, Scheduler
from megatron_sdc.ops.controller.state import Journal, Request, Stage
from megatron_sdc.ops.controller.verdicts import HardwareVerdict

_DAY = timedelta(days=1)
_REQUESTS_LAST = timedelta(days=7)
_CLOCKS_MAY_DIFFER = timedelta(minutes=5)


@dataclass(frozen=True, kw_only=True)
class Rules:
    daily_cap: int
    auto_replace: bool
    replace_by_api: bool


class _StaleError(Exception):
    """What the verdict says may no longer hold for the machine that has the name now."""


class _WaitingError(Exception):
    """The request cannot advance now. A later pass goes on from here."""


class Pass:
    """One pass of the controller over all requests. The state folder must be locked while it exists."""

    def __init__(
        self, scheduler: Scheduler, hyperpod: HyperPod | None, rules: Rules, journal: Journal
    ) -> None:
        self._scheduler = scheduler
        self._hyperpod = hyperpod
        self._rules = rules
        self._journal = journal
        self._cluster = hyperpod.arn if hyperpod else scheduler.name
        self._requests = journal.state.requests()

    def run(self, verdicts: list[HardwareVerdict]) -> None:
        """Opens a request for each new verdict's nodes, and advances every open request as far as it can."""
        if self._hyperpod:
            self._hyperpod.clear_cache()
        for verdict in verdicts:
            for node in verdict.stop.bad_nodes:
                self._admit(verdict, node)
        for request in sorted(self._requests.values(), key=lambda request: request.verdict_time):
            if request.stage is not Stage.CLOSED:
                self._advance(request)

    def _admit(self, verdict: HardwareVerdict, name: str) -> None:
        stop = verdict.stop
        request = Request(
            run=stop.run,
            node=name,
            folder=str(verdict.folder),
            step=stop.step,
            devices=stop.devices,
            verdict_time=verdict.time,
            cluster=self._cluster,
            job=(stop.slurm_job or "") if self._scheduler.name == "slurm" else "",
        )
        if request.id in self._requests:
            return
        try:
            self._vet_verdict(verdict)
            self._vet_node(request)
        except RefusedError as error:
            # The refusal is final: Slurm, which may have contradicted it, forgets the job within minutes.
            self._journal.record(request, "refused", f"in {request.folder!r}: {error}", Stage.CLOSED)
        except _StaleError as error:
            self._journal.record(request, "stale", str(error), Stage.CLOSED)
        except SDCError as error:
            self._journal.problem(f"cannot check the verdict on {name} in {request.folder!r}: {error}")
            return
        else:
            self._journal.record(
                request, "accepted", f"hardware verdict at step {stop.step} in {request.folder!r}"
            )
        self._requests[request.id] = request

    def _vet_verdict(self, verdict: HardwareVerdict) -> None:
        """Raises an error if the verdict is old, or names a node that its job did not have."""
        stop = verdict.stop
        age = datetime.now(UTC) - verdict.time
        if age > _DAY:
            raise _StaleError(f"the verdict of {stop.time} was over a day old when it was first seen")
        if -age > _CLOCKS_MAY_DIFFER:
            raise RefusedError(f"the verdict is dated {stop.time}, in the future; check the clocks")
        if stop.job_nodes is None:
            raise RefusedError("neither the verdict nor its run's start event has 'job_nodes'")
        _require_within(stop.nodes, stop.job_nodes, "the job")
        if (allocated := self._scheduler.job_nodes(verdict)) is not None:
            _require_within(stop.nodes, allocated, f"Slurm job {stop.slurm_job}")

    def _vet_node(self, request: Request) -> None:
        """Checks that the node exists, and on HyperPod notes its instance."""
        node = self._scheduler.node(request.node)
        if node is None:
            raise RefusedError(f"{self._scheduler.name} has no node {request.node!r}")
        if not self._hyperpod:
            return
        instance = self._hyperpod.instance_of(node)
        if instance is None:
            raise RefusedError(f"{request.node!r} is no instance of {self._cluster}")
        if instance.launched > request.verdict_time:
            raise _StaleError(f"it is now the instance {instance.id}, which was launched after the verdict")
        request.instance, request.group = instance.id, instance.group

    def _advance(self, request: Request) -> None:
        if datetime.now(UTC) - request.verdict_time > _REQUESTS_LAST:
            text = f"given up after {_REQUESTS_LAST.days} days; the last news was: {request.note}"
            self._journal.record(request, "expired", text, Stage.CLOSED)
            return
        if request.cluster != self._cluster:
            self._journal.problem(
                f"request {request.id} is for {request.cluster}; give each cluster its own --state"
            )
            return
        try:
            if self._hyperpod and request.instance not in self._hyperpod.instances():
                self._await_successor(request, self._hyperpod)
            elif self._hyperpod and request.stage is Stage.REPLACING:
                self._follow(request, self._hyperpod)
            else:
                node = self._faulty_node(request)
                if request.stage is Stage.NEW:
                    node = self._isolate(request, node)
                if self._hyperpod:
                    self._replace(request, node, self._hyperpod)
        except _StaleError as error:
            self._journal.record(request, "stale", str(error), Stage.CLOSED)
        except _WaitingError as error:
            self._journal.record(request, "waiting", str(error))
        except SDCError as error:
            self._journal.record(request, "failed", str(error))

    def _faulty_node(self, request: Request) -> Node:
        """Returns the request's node, if it is still the machine that the verdict is about."""
        node = self._scheduler.node(request.node)
        if node is None:
            raise _StaleError("the node has left the cluster")
        if self._hyperpod:
            instance = self._hyperpod.instance_of(node)
            if instance is None or instance.id != request.instance:
                raise _StaleError(f"the node is no longer the instance {request.instance}")
        elif node.since and node.since > request.verdict_time:
            raise _StaleError("the node booted or joined after the verdict, and may be another machine")
        if node.is_being_rebooted:
            raise _WaitingError("for HyperPod to finish a reboot")
        return node

    def _isolate(self, request: Request, node: Node) -> Node:
        action = self._scheduler.isolation
        stage = Stage.ISOLATED if self._hyperpod else Stage.CLOSED
        if node.is_isolated:
            # The reason that it already has stays: an administrator or HyperPod may depend on it.
            self._journal.record(request, "isolated", "it is out of service already", stage)
            return node
        self._require_below_cap(request, action, lambda other: other.isolation_time)
        request.isolation_time = datetime.now(UTC)
        self._journal.record(request, action, "taking it out of service")
        if self._journal.dry_run:
            request.stage = stage
        else:
            self._scheduler.isolate(node, _reason_of(request))
            self._journal.record(request, "isolated", "it gets no new work", stage)
        return dataclasses.replace(node, is_isolated=True)

    def _replace(self, request: Request, node: Node, hyperpod: HyperPod) -> None:
        if node.is_being_replaced or any(
            other.instance == request.instance and other.stage is Stage.REPLACING
            for other in self._requests.values()
        ):
            self._journal.record(
                request, "replacing", "its replacement is under way already", Stage.REPLACING
            )
            return
        if not node.is_isolated:
            self._journal.record(request, "withdrawn", "someone put it back in service", Stage.CLOSED)
            return
        authority = self._authority(request)
        self._require_below_cap(request, "replace", lambda other: other.replacement_time)
        if self._rules.replace_by_api and node.has_jobs:
            raise _WaitingError("for the jobs on it to end, since replacing it would kill them")
        # The pass may have been long, and a mark goes to whichever machine has the name now.
        hyperpod.clear_cache()
        if not (self._faulty_node(request).is_isolated or self._journal.dry_run):
            raise _WaitingError("since it has just returned to service")
        if not (instance := hyperpod.instances()[request.instance]).is_settled:
            raise _WaitingError(f"while {instance.id} has the status {instance.status}")
        request.replacement_time = datetime.now(UTC)
        self._journal.record(request, "replace", f"asking HyperPod to replace {instance.id}, {authority}")
        if self._journal.dry_run:
            request.stage = Stage.REPLACING
            return
        if self._rules.replace_by_api:
            hyperpod.replace(instance.id)
        else:
            self._scheduler.mark_for_replacement(node)
        self._journal.record(request, "replacing", f"HyperPod is to replace {instance.id}", Stage.REPLACING)

    def _follow(self, request: Request, hyperpod: HyperPod) -> None:
        """Watches a replacement that is under way, and never asks for it again.

        One that was called off is closed, so that it does not stand in for a later one.
        """
        node = self._scheduler.node(request.node)
        instance = hyperpod.instances()[request.instance]
        is_back = node and not (node.is_isolated or node.is_being_replaced)
        if node and is_back and instance.is_settled and hyperpod.instance_of(node) == instance:
            self._journal.record(request, "withdrawn", "someone put it back in service", Stage.CLOSED)
        else:
            self._journal.record(request, "waiting", f"for HyperPod to take {instance.id} away")

    def _await_successor(self, request: Request, hyperpod: HyperPod) -> None:
        """Closes a request whose instance is gone, once another can take work in its place."""
        left = f"{request.instance} has left the cluster"
        was_asked_for = request.replacement_time or request.stage is Stage.REPLACING
        if not (successor := self._successor(request, hyperpod)):
            if was_asked_for:
                raise _WaitingError(f"for a successor to come up; {left}")
            raise _StaleError(left)
        if not self._journal.dry_run:
            self._scheduler.readmit(request.node, _reason_of(request), request.job)
        event = "replaced" if was_asked_for else "stale"
        self._journal.record(request, event, f"{left}, and {successor.id} is up", Stage.CLOSED)

    def _successor(self, request: Request, hyperpod: HyperPod) -> Instance | None:
        for instance in hyperpod.instances().values():
            is_new = instance.launched > request.verdict_time and request.group in ("", instance.group)
            if is_new and instance.status == "Running":
                # On Slurm it takes over the name, and on Kubernetes it brings its own.
                name = request.node if self._scheduler.name == "slurm" else f"hyperpod-{instance.id}"
                node = self._scheduler.node(name)
                if node and not node.is_down and hyperpod.instance_of(node) == instance:
                    return instance
        return None

    def _authority(self, request: Request) -> str:
        """Returns what allows the replacement, for the log, or raises _WaitingError if nothing does yet."""
        if self._rules.auto_replace:
            return "under --auto-replace"
        if person := self._journal.state.approver(request):
            return f"as approved by {person}"
        command = shlex.join(
            ["megatron-sdc", "approve", "--state", str(self._journal.state.path), request.id]
        )
        how = "" if self._journal.dry_run else f": {command}"
        raise _WaitingError(f"for approval to destroy {request.instance} and its volumes{how}")

    def _require_below_cap(
        self, request: Request, action: str, time_of: Callable[[Request], datetime | None]
    ) -> None:
        since = datetime.now(UTC) - _DAY
        cap = self._rules.daily_cap
        recent = [other for other in self._requests.values() if (time_of(other) or since) > since]
        machines = {other.instance or other.node for other in recent}
        if len(machines | {request.instance or request.node}) > cap:
            raise _WaitingError(f"to {action} it, since --daily-cap {cap} is reached for the last 24 hours")


def _reason_of(request: Request) -> str:
    return f"megatron-sdc: hardware verdict, request {request.id}"


def _require_within(named: list[str], nodes: list[str], what: str) -> None:
    if outside := sorted(set(named) - set(nodes)):
        raise RefusedError(f"the verdict names the node {outside[0]!r}, which is not part of {what}")
