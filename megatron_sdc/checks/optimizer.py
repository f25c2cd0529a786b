"""The optimizer's state must not change between updates, and a peer must get the same update from it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, Contribution, Inspection
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.replay.transfer import Opener, PeerTransfer
from megatron_sdc.checks.state_fingerprint import StateFingerprint
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.comm.ring import Peers
from megatron_sdc.interfaces import ModelAdapter, Tree, Workload
from megatron_sdc.kernels.fingerprint import derive_key, fingerprints

STEPS_BETWEEN_SLICES = 10
SLICE = 1 << 16
# Kernels may round the end of a tensor in another way than its middle.
_ROUNDING = 2**-20
_SEALS, _SLICES = "seals", "slices"


class OptimizerCheck(Check):
    name = "optimizer"
    purpose = f"its state is sealed between updates; every {STEPS_BETWEEN_SLICES} steps a peer redoes a slice"
    is_of_the_pass = False

    def __init__(self, job: ModelAdapter, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.ring = (
            peers.replicas if peers.layout.replicas > 2 or peers.layout.mp_group_size == 1 else peers.shards
        )
        self.audits_slices = True
        self.is_asked = True
        """Whether the next update gets a slice audit, due or not."""
        self.place: tuple[str, int] | None = None
        """The shard and element that this rank wants it to cover."""
        self.recording: Tree = None
        self.shard: str | None = None
        """Whose slice the recording holds."""
        self._start = self.offset = 0
        self._handover = PeerTransfer(self, _SLICES)
        self._next_key = derive_key(self.name)
        self._written: dict[str, Tensor] = {}
        self.weight_fingerprint = StateFingerprint({}, self._next_key, job.device)
        self._changed_in_gather: Tensor | None = None
        """Of the latest update, if it gathered the weights at once."""
        self._changed_before_step: Tensor | None = None
        """Since the seal, if the gather is left to the next forward."""
        self._changed_in_forced_gather = False
        """Since the latest update."""

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(2 * workload.state_bytes, workload)

    @property
    def has_passed_a_slice(self) -> bool:
        return _SLICES in self.last_passes

    @property
    def last_passed_slice(self) -> int | None:
        return self.last_passes.get(_SLICES)

    def replaying_peer(self) -> int:
        return self.ring.neighbour(self.offset)

    def subjects(self) -> Iterable[str]:
        return [_SEALS, *[_SLICES] * self.audits_slices]

    def note_weights(self, weights: Mapping[str, Tensor]) -> None:
        """As the update has just written them, before a gather can damage them."""
        if weights:
            self._written |= zip(weights, fingerprints(list(weights.values()), self._next_key), strict=True)

    def note_gathered(self) -> None:
        """Right after an update: its gather must have left this rank's own weights as they were written."""
        self._changed_in_gather, self._changed_in_forced_gather = None, False
        if self._written:
            own = self.job.optimizer.own_weights()
            now = fingerprints([own[name] for name in self._written], self._next_key)
            self._changed_in_gather = torch.ne(now, torch.stack([*self._written.values()])).any()

    def note_step_start(self) -> None:
        """Before the forward, in which an overlapped gather runs."""
        if self.interval and self.job.optimizer.is_sharded and self._changed_in_gather is None:
            self._changed_before_step = self.weight_fingerprint.is_broken(self.job.optimizer.own_weights())

    @contextlib.contextmanager
    def watching_forced_gather(self) -> Iterator[None]:
        """An overlapped gather is forced for an evaluation or a save, so the host may wait here."""
        before = StateFingerprint(self.job.optimizer.own_weights(), self._next_key, self.job.device)
        yield
        self._changed_in_forced_gather |= bool(before.is_broken(self.job.optimizer.own_weights()))

    def gather_may_have_changed_weights(self, *, is_after_forward: bool) -> bool:
        """For a broken seal on the weights: False if the change was seen to happen elsewhere."""
        if self.job.optimizer.gathers_between_steps:
            return True
        is_left_to_forward = self.job.optimizer.is_sharded and self._changed_in_gather is None
        is_unseen = is_left_to_forward and is_after_forward and not self._changed_before_step
        return is_unseen or self._changed_in_forced_gather or bool(self._changed_in_gather)

    def seal(self, *, follows_update: bool, is_late: bool = False) -> None:
        """A late seal takes in what a script has changed since the update, but not what its gather has."""
        key, optimizer, written = self._next_key, self.job.optimizer, self._written if follows_update else {}
        self.state_fingerprint = StateFingerprint(optimizer.tensors(), key, self.job.device)
        if not (is_late and self.gather_may_have_changed_weights(is_after_forward=False)):
            # Ranks compare these seals, so one that is kept must have the same key as those that are not.
            shared_key = self.weight_fingerprint.key if is_late else key
            self.weight_fingerprint = StateFingerprint(
                optimizer.own_weights(), shared_key, self.job.device, written
            )
        self._next_key, self._written, self._changed_before_step = derive_key(key), {}, None

    def inspect(self, attempt: Attempt) -> Tensor:
        return self.inspect_state(attempt)

    def inspect_state(self, occasion: Inspection) -> Tensor:
        self.subject, optimizer = _SEALS, self.job.optimizer
        return self.state_fingerprint.is_broken(optimizer.tensors()) | self.weight_fingerprint.is_broken(
            optimizer.own_weights()
        )

    def prepare(self, attempt: Attempt) -> None:
        self._written = {}

    def before_kernels(self, attempt: Attempt) -> None:
        if not self._is_due(attempt):
            return
        self.recording = {}
        if shards := self.job.optimizer.shards():
            cycle, index = divmod(attempt.step // STEPS_BETWEEN_SLICES, len(shards))
            in_turn = shards[index].name, cycle % -(-len(shards[index].master) // SLICE) * SLICE
            (self.shard, element), self.place = self.place or in_turn, None
            self._start = element - element % SLICE
            self.recording = {"given": self.job.optimizer.slice_of(self.shard, self._start, SLICE)}

    def inspect_update(self, attempt: Attempt) -> Contribution | None:
        if not self._is_due(attempt):
            return None
        if self.shard:
            self.recording["result"] = _values(self.job.optimizer.slice_of(self.shard, self._start, SLICE))
        offsets = self.ring.audit_offsets
        self.offset = offsets[attempt.step // STEPS_BETWEEN_SLICES % len(offsets)]

        def look(opener: Opener | None) -> Tensor:
            self.has_compared = opener is not None
            self.disputed = self._disputes(opener() if opener else None)
            return self.disputed

        share = self._handover.share(self.recording, self.offset, look)

        def judge(totals: Tensor) -> bool | Tensor | Contribution:
            self.is_asked, self.subject = False, _SLICES
            return share.judge(totals)

        return Contribution(share.values, judge)

    def release(self) -> None:
        self.recording = self.shard = None

    def send(self, offset: int) -> Tensor | None:
        buffer = None
        with self.failing_softly():
            buffer = pack(self.recording, self.job.device)
        return self.ring.send_recv(buffer, offset, channel=self.name)

    def disputes(self, buffer: Tensor | None) -> Tensor:
        """Whether this device gets another update from a slice than its origin did."""
        return self._disputes(None if buffer is None else unpack(buffer))

    def _disputes(self, recording: Tree) -> Tensor:
        flags = [torch.zeros((), dtype=torch.bool, device=self.job.device)]
        if recording:
            with self.failing_softly():
                before = {name: values.abs() for name, values in _values(recording["given"]).items()}
                for name, own in self.job.optimizer.update_slice(recording["given"]).items():
                    theirs = recording["result"][name]
                    room = _ROUNDING * (before.get(name, 0) + torch.minimum(own.abs(), theirs.abs()))
                    is_close = (own - theirs).abs() <= room + torch.finfo(own.dtype).smallest_normal
                    # The same NaN here clears the origin's kernel. The NaN itself is a finding of its own.
                    flags.append(~(is_close | (own == theirs) | (own.isnan() & theirs.isnan())).all())
        return torch.stack(flags).any()

    def _is_due(self, attempt: Attempt) -> bool:
        return self.audits_slices and (self.is_asked or attempt.step % STEPS_BETWEEN_SLICES == 0)


def _values(recording: Tree) -> Mapping[str, Tensor]:
    moments = {name: v for name, v in recording["state"].items() if isinstance(v, Tensor) and v.ndim}
    return {"master": recording["master"], **moments}
