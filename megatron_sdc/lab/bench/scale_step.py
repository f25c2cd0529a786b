"""The part of one rank's healthy step that knows about other ranks or the past, in a simulated cluster.

Only torch.distributed is replaced. On a healthy step a peer's buffer is like a rank's own and all that is
summed comes to zero, so it echoes, clears and counts.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from megatron_sdc.checks import grad_stats
from megatron_sdc.checks.base import Attempt, Check, Contribution
from megatron_sdc.checks.collective import CollectiveCheck
from megatron_sdc.checks.replay.transfer import PeerTransfer, Unpack
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.comm.all_reduce import PiggybackedValues
from megatron_sdc.comm.group import Group
from megatron_sdc.comm.ring import Peers
from megatron_sdc.config import SDCConfig
from megatron_sdc.core.check_runner import CheckRunner
from megatron_sdc.core.device_history import DeviceHistory
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.formats.events import EventFiles
from megatron_sdc.interfaces import Observers, Reduction
from megatron_sdc.kernels.checksum import COLUMNS, ROW_BUCKETS
from megatron_sdc.lab.bench.scale_cluster import Cluster
from megatron_sdc.verdict.policy import RetryPolicy
from megatron_sdc.verdict.strikes import Strike, Strikes

_CPU = torch.device("cpu")
_GRADIENTS = 1 << 30
_NOT_USED: Any = None
_DONE = SimpleNamespace(wait=lambda: None)


class Wire:
    """Counts what a rank hands to torch.distributed, not what that makes of it."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self.calls = self.bytes = 0
        self.peers: set[int] = set()

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        with mock.patch.multiple(
            dist,
            get_rank=lambda *_: self._ranks - 1,
            get_process_group_ranks=lambda _: list(range(self._ranks)),
            get_backend=lambda _: "gloo",
            all_reduce=self._all_reduce,
            P2POp=lambda op, tensor, peer, *_, **__: (op is dist.isend, tensor, peer),
            batch_isend_irecv=self._send_recv,
        ):
            yield

    def _all_reduce(self, tensor: torch.Tensor, op: Any, **_: Any) -> Any:
        if op == dist.ReduceOp.SUM:
            tensor.zero_()
        self.calls += 1
        self.bytes += tensor.nbytes
        return _DONE

    def _send_recv(self, operations: Sequence[tuple[bool, torch.Tensor, int]]) -> list[Any]:
        sent, received = ([t for sends, t, _ in operations if sends == way] for way in (True, False))
        for source, target in zip(sent, received, strict=True):
            target.copy_(source)
        self.calls += 1
        self.bytes += sum(tensor.nbytes for tensor in sent)
        self.peers.update(peer for _, _, peer in operations)
        return [_DONE]


class HealthySteps:
    """The healthy steps of the last rank, which any search through the ranks finds last."""

    def __init__(self, cluster: Cluster, strikes: Sequence[Strike] = ()) -> None:
        self.wire, self._devices, self._step = Wire(cluster.ranks), cluster.devices, 0
        handle: Any = object()
        with self.wire.connected():
            self._world = Group(handle, _CPU)
            peers = Peers(cluster.layout, self._world, cluster.nodes)
        replicas = cluster.layout.replicas
        group: Any = mock.Mock(spec=(), size=lambda: replicas, rank=lambda: replicas - 1)
        weights = SimpleNamespace(group=group, tensors={"weight": torch.ones(128, 128)})
        model = SimpleNamespace(device=_CPU, weights=lambda: [weights], tied_weights=list)
        context: Any = SimpleNamespace(config=SDCConfig(), model=model, peers=peers)
        self._collective = CollectiveCheck(context, 1)
        self._weights = WeightsCheck(context, 1)
        self._runner = CheckRunner([], context, _NOT_USED)
        # As the ranks agree on the first step.
        groups = cluster.ranks // replicas
        self._collective.slots, self._collective.slot_count = {group: groups - 1}, groups
        # An audit would replay what it is handed. This check stands in for one, and only unpacks it.
        self._audit = WeightsCheck(context, 1)
        self._transfer = PeerTransfer(self._audit, "audit")
        rows = torch.ones(()).expand(replicas, _GRADIENTS // replicas)
        self._reductions = [
            Reduction(group=group, rows=rows, own_row=replicas - 1, factor=1 / replicas, is_done=is_done)
            for is_done in (False, True)
        ]
        self._piggybacked = PiggybackedValues(self._world, lambda: (0, 0))
        # Only rank 0 touches files.
        self._reporter = Reporter(SDCConfig(), cluster.devices, EventFiles(Path()), speaks=False)
        self._history = DeviceHistory(Path(), Path(), cluster.devices, self._world, self._reporter)
        self._strikes = Strikes(cluster.ranks, cluster.nodes, strikes)
        self._recording = {"input": torch.ones(128, 128), "output_grad": torch.ones(128, 128)}

    def run(self, steps: int) -> None:
        with self.wire.connected(), mock.patch.object(grad_stats, "column_sums", _column_sums):
            for _ in range(steps):
                self._step += 1
                self._communicate()
                self._record()

    def _communicate(self) -> None:
        work: Any = SimpleNamespace(other_state=list)
        attempt = Attempt(step=self._step, key=self._step, work=work, observers=Observers())
        self._collective.before_forward(attempt)
        for reduction, observer in itertools.product(self._reductions, attempt.observers.reductions):
            observer(reduction)
        offsets = self._audit.ring.audit_offsets
        evidence: dict[Check, Contribution] = {
            self._audit: self._transfer.send_and_compare(
                self._recording, offsets[self._step % len(offsets)], _only_unpack
            ),
            **{check: check.after_backward(attempt) for check in (self._collective, self._weights)},
        }
        flags, failed = self._runner.agree(evidence)
        assert not (failed or any(flags.values()))
        # In a job, this second all-reduce also holds the update's sizes: three numbers for each parameter.
        self._piggybacked.read()

    def _record(self) -> None:
        retry_policy = RetryPolicy(self._step, self._strikes)
        retry_policy.decide([])
        incidents = retry_policy.incidents()
        self._history.note(self._strikes.take_new(), incidents)
        self._reporter.incidents(incidents)
        self._strikes.count_by_device(lambda rank: self._devices[rank].place)


def _only_unpack(unpack: Unpack | None) -> torch.Tensor:
    return torch.tensor(unpack is None or not unpack())


def _column_sums(rows: torch.Tensor) -> torch.Tensor:
    """Leaves out the reading of the gradient, which depends on the model's size alone."""
    return torch.ones(2, min(len(rows), ROW_BUCKETS), COLUMNS, dtype=torch.float64)
