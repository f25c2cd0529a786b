"""A peer replays the step's whole first microbatch, from tokens to loss to every gradient."""

from torch import Tensor

from megatron_sdc.checks.audit import Audit
from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.taps import Taps
from megatron_sdc.job import Tree, Workload
from megatron_sdc.peers.parcel import unpack

# Fingerprints and clearing the gradient buffer, on top of the replay itself.
_SURCHARGE = 1.15


class MicrobatchAudit(Audit):
    name = "microbatch_audit"
    purpose = "a peer replays the whole first microbatch, with embedding, head and loss"
    budget_share = 0.3
    uses_gradient_buffer = True

    @staticmethod
    def cost(workload: Workload) -> float:
        return _SURCHARGE / workload.microbatches

    def prepare(self, attempt: Attempt) -> None:
        self.begin(attempt, turn=attempt.work.step // self.interval)
        self.recording = attempt.work.recording(whole_step=False)
        # Before the real pass the gradient buffer is free, so the replay needs no memory of model size.
        recording, _ = unpack(self.send(self.offset, recording=True, readings=False))
        self.replayed = self.replay(attempt, recording)
        attempt.observers.first_microbatch.append(self.original.on(self.job.model, "loss"))

    def inspect(self, attempt: Attempt) -> Tensor:
        _, readings = unpack(self.send(self.offset, recording=False, readings=True))
        return self.differs_from(readings)

    def replay(self, attempt: Attempt, recording: Tree) -> Taps | None:
        """The loss may hold a collective, so no rank may skip a replay, or leave one and carry on."""
        if recording is None:
            super().replay(attempt, self.recording)
            return None
        if not self.last_passes:
            # A replay that fails its first trial most likely cannot work, and fails on all ranks alike.
            return super().replay(attempt, recording)
        taps = Taps(self.job, attempt.key)
        self.run(attempt, recording, taps)
        return taps

    def run(self, attempt: Attempt, recording: Tree, taps: Taps) -> None:
        with taps.on(self.job.model, "loss"):
            attempt.work.replay(recording)
