"""The optimizer's state must not change between updates, and a peer must get the same update from it."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, Occasion, cost_of_reading
from megatron_sdc.checks.seal import Seal
from megatron_sdc.fingerprint import derive_key, fingerprint
from megatron_sdc.job import Job, Tree, Workload
from megatron_sdc.optimizer import Update
from megatron_sdc.peers.parcel import pack, unpack
from megatron_sdc.peers.ring import Peers

STEPS_BETWEEN_SLICES = 10
SLICE = 1 << 16
# Kernels may round the end of a tensor in another way than its middle.
_ROUNDING = 2**-20
_SEALS, _SLICES = "seals", "slices"


class OptimizerCheck(Check):
    name = "optimizer"
    purpose = f"its state is sealed between updates; every {STEPS_BETWEEN_SLICES} steps a peer redoes a slice"
    is_of_the_pass = False

    def __init__(self, job: Job, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.ring = (
            peers.replicas if peers.layout.replicas > 2 or peers.layout.team_size == 1 else peers.shards
        )
        self.audits_slices = True
        self.is_asked = True
        """Whether the next update gets a slice audit, due or not."""
        self.place: tuple[str, int] | None = None
        """The shard and element that this rank wants it to cover."""
        self.recording: Tree = None
        self._turn = 0
        self._next_key = derive_key(self.name)
        self._written: dict[str, Tensor] = {}

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(2 * workload.state_bytes, workload)

    @property
    def has_passed_a_slice(self) -> bool:
        return _SLICES in self.last_passes

    def subjects(self) -> Iterable[str]:
        return [_SEALS, *[_SLICES] * self.audits_slices]

    def note_weights(self, weights: Mapping[str, Tensor]) -> None:
        """As the update has just written them, before a gather can damage them."""
        self._written |= {name: fingerprint(weight, self._next_key) for name, weight in weights.items()}

    def seal(self, *, follows_update: bool) -> None:
        key, optimizer, written = self._next_key, self.job.optimizer, self._written if follows_update else {}
        self.state_seal = Seal(optimizer.tensors(), key, self.job.device)
        self.weight_seal = Seal(optimizer.own_weights(), key, self.job.device, written)
        self._next_key, self._written = derive_key(key), {}

    def inspect(self, attempt: Attempt) -> Tensor:
        return self.inspect_state(attempt)

    def inspect_state(self, occasion: Occasion) -> Tensor:
        self.subject, optimizer = _SEALS, self.job.optimizer
        return self.state_seal.is_broken(optimizer.tensors()) | self.weight_seal.is_broken(
            optimizer.own_weights()
        )

    def prepare(self, attempt: Attempt) -> None:
        self._written = {}

    def before_kernels(self, attempt: Attempt) -> None:
        self._turn, rest = divmod(attempt.step, STEPS_BETWEEN_SLICES)
        if not self.audits_slices or (rest and not self.is_asked):
            return
        self.is_asked, self.recording, self.subject = False, {}, _SLICES
        if shards := self.job.optimizer.shards():
            cycle, index = divmod(self._turn, len(shards))
            in_turn = shards[index].name, cycle % -(-len(shards[index].master) // SLICE) * SLICE
            (name, element), self.place = self.place or in_turn, None
            start = element - element % SLICE
            self.recording = {"name": name, "start": start, "given": self._slice(name, start)}

    def inspect_update(self, attempt: Attempt, update: Update) -> Tensor | None:
        if self.recording is None:
            return None
        if self.recording:
            self.recording["result"] = _values(self._slice(self.recording["name"], self.recording["start"]))
        self.offset = self.ring.audit_offsets[self._turn % len(self.ring.audit_offsets)]
        self.disputed = self.disputes(self.send(self.offset))
        return self.disputed

    def release(self) -> None:
        self.recording = None

    def send(self, offset: int) -> Tensor | None:
        parcel = None
        with self.failing_softly():
            parcel = pack(self.recording, self.job.device)
        return self.ring.shift(parcel, offset, channel=self.name)

    def disputes(self, parcel: Tensor | None) -> Tensor:
        """Whether this device gets another update from a slice than its origin did."""
        flags = [torch.zeros((), dtype=torch.bool, device=self.job.device)]
        if parcel is not None and (recording := unpack(parcel)):
            with self.failing_softly():
                before = {name: values.abs() for name, values in _values(recording["given"]).items()}
                for name, own in self.job.optimizer.update_slice(recording["given"]).items():
                    theirs = recording["result"][name]
                    room = _ROUNDING * (before.get(name, 0) + torch.minimum(own.abs(), theirs.abs()))
                    is_close = (own - theirs).abs() <= room + torch.finfo(own.dtype).smallest_normal
                    flags.append(~(is_close | (own == theirs) | (own.isnan() & theirs.isnan())).all())
        return torch.stack(flags).any()

    def _slice(self, name: str, start: int) -> Tree:
        return self.job.optimizer.slice_of(name, start, SLICE)


def _values(recording: Tree) -> Mapping[str, Tensor]:
    moments = {name: v for name, v in recording["state"].items() if isinstance(v, Tensor) and v.ndim}
    return {"master": recording["master"], **moments}
