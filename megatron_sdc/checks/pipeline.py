"""The `pipeline` check: what a stage receives must be what its neighbour has sent, in both directions."""

import itertools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, CheckContext, Contribution, Planning
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.interfaces import StageBoundary
from megatron_sdc.kernels.fingerprint import fingerprint
from megatron_sdc.verdict import state_rules
from megatron_sdc.verdict.types import Resolution
from megatron_sdc.workload import Capability, Workload

_FORWARD, _BACKWARD = _DIRECTIONS = range(2)
_SENT, _RECEIVED = _ENDS = range(2)


class PipelineCheck(Check):
    """Fingerprints both ends of each transfer, so that they cancel in the step's all-reduce."""

    name = "pipeline"
    purpose = "each stage must receive the activations and gradients that its neighbour sent"
    requires = Capability.STAGE_BOUNDARIES
    checks_forward_backward = False

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self._fingerprints: dict[tuple[int, int], list[Tensor]] = {}

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.boundary_bytes, workload)

    @staticmethod
    def why_not_applicable(workload: Workload) -> str:
        return "" if workload.boundary_bytes else "it needs pipeline parallelism"

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterator[str]:
        if planning.workload.boundary_bytes and not intervals[cls.name]:
            yield "Damage between pipeline stages goes unseen, or is held against the sender."

    def before_forward(self, attempt: Attempt) -> None:
        self._fingerprints = {place: [] for place in itertools.product(_DIRECTIONS, _ENDS)}

        def note(boundary: StageBoundary) -> None:
            if boundary.tensor is not None:
                direction = _FORWARD if boundary.is_forward else _BACKWARD
                end = _RECEIVED if boundary.is_entering else _SENT
                self._fingerprints[direction, end].append(fingerprint(boundary.tensor, attempt.key))

        attempt.observers.boundaries.append(note)

    def after_backward(self, attempt: Attempt) -> Contribution:
        self._digests = torch.stack([*map(self._digest, self._fingerprints.values())]).view(2, 2, -1)
        return Contribution(
            self._digests[:, _SENT] - self._digests[:, _RECEIVED], lambda totals: bool(totals.any())
        )

    def attribute(self, attempt: Attempt) -> Resolution:
        digests, layout = self.peers.world.gather(self._digests.tolist()), self.peers.layout
        links, damaged = 0, []
        for (sender, own), (direction, distance) in itertools.product(
            digests.items(), ((_FORWARD, 1), (_BACKWARD, -1))
        ):
            receiver = layout.neighbour(sender, distance)
            links += any(own[direction][_SENT])
            if own[direction][_SENT] != digests[receiver][direction][_RECEIVED]:
                damaged.append((sender, receiver))
        # The two directions between two ranks may share one bad cable.
        is_everywhere = len(damaged) >= links and len({frozenset(link) for link in damaged}) > 1
        if is_everywhere and attempt.facts.are_gradients_finite and not self.last_passes:
            self.switch_off(attempt.step, "every stage gets other tensors than its neighbour has computed")
            return Resolution()
        # A stage that was handed wrong values is not to blame for its NaN or its spike.
        return Resolution([state_rules.attribute_damaged_transfers(self.name, damaged)], explains_others=True)

    def _digest(self, fingerprints: list[Tensor]) -> Tensor:
        """Returns four integers that FP64 adds exactly. They depend on the order of the transfers too."""
        device = self.model.device
        if not fingerprints:
            return torch.zeros(4, dtype=torch.float64, device=device)
        numbers = torch.arange(1, len(fingerprints) + 1, dtype=torch.float64, device=device)
        return (torch.stack(fingerprints).view(torch.int16).view(-1, 4) * numbers[:, None]).sum(0)
