"""Makes a repro, with no tokens in it, from the check that raised an alarm."""

import contextlib
import math
from collections.abc import Set
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.checks.follow_up import own_work, record_part
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.layer_audit import LayerAudit
from megatron_sdc.checks.microbatch_audit import MicrobatchAudit
from megatron_sdc.checks.replay.tolerance import Tolerances
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.checks.shard_audit import ShardAudit, linears_in
from megatron_sdc.comm.packing import pack
from megatron_sdc.interfaces import Observers, Tree
from megatron_sdc.ops.diagnosis.repro import Form, Repro

# Noise has this standard deviation where no real values suggest another.
_USUAL_SCALE = 2**-4


@dataclass(frozen=True, kw_only=True)
class Capture:
    """The ways to get a repro of one part of the model. All ranks make one, and call the same methods."""

    check: Check
    attempt: Attempt
    part: str
    """The name of a layer or of the output layer. It is empty on the pipeline stages that do not hold it."""
    ends: tuple[str, str]
    """The first layer, whose input is the embeddings, and the last, whose gradient reveals the labels."""
    whole_layers: Set[str]
    """The layers that can be rebuilt on one device. Of any other, only the linears are saved."""

    def real_work(self) -> Repro | None:
        """Returns the disputed work itself, or None if it cannot be recorded. This runs collectives."""
        check = self.check
        part = self.part
        if self._on_any_rank(bool(part) and part not in check.model.layers):
            return None
        if isinstance(check, ShardAudit):
            if part and (part in self.ends or part != check.subject or not check.recording):
                return None
            return Repro(form=Form.LINEARS, part=part, operands=check.recording if part else {})
        repro = None
        recording = self._layer_recording()
        with contextlib.suppress(Exception):
            repro = self._without_tokens(recording)
        if self._on_any_rank(repro is None) or repro is None:
            return None
        if self._on_any_rank(bool(part) and part not in self.whole_layers):
            return self._linears_of(repro)
        return repro

    def matmuls_on_noise(self) -> Repro | None:
        """Returns matmuls of the real shapes, with none of the job's data or weights, or None on an error."""
        model = self.check.model
        operands = {}
        with contextlib.suppress(Exception):
            generator = self._generator()
            for name, linear in linears_in(model, self.part).items():
                outputs, inputs = linear.weight.shape
                shapes = (*model.token_shape, inputs), (outputs, inputs), (*model.token_shape, outputs)
                empty = (torch.empty(s, dtype=linear.weight.dtype, device=model.device) for s in shapes)
                operands[name] = [tensor.normal_(0, _USUAL_SCALE, generator=generator) for tensor in empty]
            return Repro(form=Form.MATMULS, part=self.part, operands=operands, is_real=False)
        return None

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(self.check.peers.world.all_reduce_max(torch.tensor([int(condition)])))

    def _generator(self) -> torch.Generator:
        return torch.Generator(self.check.model.device).manual_seed(self.attempt.step)

    def _layer_recording(self) -> Tree:
        """Returns the part's recording as a layer audit makes it, or None.

        The work of any other check starts from tokens, so it is run again while the layer is recorded.
        """
        check = self.check
        attempt = self.attempt
        if isinstance(check, LayerAudit):
            return check.recording if check.subject == self.part else None
        recorder = LayerAudit(check.context, 0)
        record = recorder.choose(attempt, self.part)
        if isinstance(check, MicrobatchAudit):
            recording = record(check.model.layers[self.part]) if self.part else contextlib.nullcontext()
            record_part(own_work(check), attempt, recorder, recording)
        elif _can_replay_step(check):
            with recorder.failing_softly():
                attempt.work.replay_step(attempt.work.whole_step(), Observers(microbatches={0: [record]}), 1)
        return None if recorder.failure else recorder.recording

    def _without_tokens(self, recording: Tree) -> Repro:
        """Returns a repro of the recording in which no value reveals the tokens or the labels."""
        if not self.part:
            return Repro(form=Form.LAYER, part="", operands={})
        generator = self._generator()
        is_real = True

        def redacted(value: Tree, *, reveals_tokens: bool) -> Tree:
            nonlocal is_real
            if not isinstance(value, Tensor) or value.dtype == torch.bool:
                return value
            # No layer of a known kind takes integers. One that does may be given the tokens.
            if not value.is_floating_point():
                is_real = False
                return torch.zeros_like(value)
            # A NaN that came in would hide any that arises.
            if reveals_tokens or value.isnan().any() or value.isposinf().any():
                is_real = False
                return _noise_like(value, generator)
            return value

        is_first, is_last = (self.part == end for end in self.ends)
        # Earlier microbatches' gradients may reveal their tokens.
        operands = {key: value for key, value in recording.items() if key != "accumulated"} | {
            "args": tuple(
                redacted(value, reveals_tokens=is_first and position == 0)
                for position, value in enumerate(recording["args"])
            ),
            "kwargs": {
                name: redacted(value, reveals_tokens=is_first and name == "hidden_states")
                for name, value in recording["kwargs"].items()
            },
        }
        if "output_grad" in recording:
            operands["output_grad"] = redacted(recording["output_grad"], reveals_tokens=is_last)
        return Repro(form=Form.LAYER, part=self.part, operands=operands, is_real=is_real)

    def _linears_of(self, layer: Repro) -> Repro | None:
        """Replays the layer in its model-parallel group, and returns the operands of this rank's linears."""
        model = self.check.model
        replayer = LayerAudit(self.check.context, 0)
        recorder = ShardAudit(self.check.context, 0)
        replayer.subject = self.part
        recorder.choose(self.part)
        buffer = None
        with replayer.failing_softly():
            buffer = pack([layer.operands], model.device)
        with recorder.recording_operands():
            trace = replayer.replay(self.attempt, replayer.ring.send_recv(buffer, 0, channel="evidence"))
        if not trace or recorder.failure or (self.part and not recorder.recording):
            return None
        return Repro(form=Form.LINEARS, part=self.part, operands=recorder.recording, is_real=layer.is_real)


def first_non_finite(check: Check, attempt: Attempt) -> str | None:
    """Replays the step, and returns the first trace point that is not finite on some rank, or None.

    All ranks call this together after an alarm, since the gradient check knows only where a NaN ended up.
    """
    if not _can_replay_step(check):
        return None
    tracer = TraceHooks(check.model, attempt.key, Tolerances(check.model.kernels), sketch_all=True)
    found = None
    with contextlib.suppress(Exception):
        attempt.work.replay_step(
            attempt.work.whole_step(), Observers(microbatches={0: [tracer.attached_to]}), 1
        )
        sketches = tracer.get_trace().sketches
        found = next((name for name, sums in sketches.items() if not sums[0].isfinite().all()), None)
    return next(filter(None, check.peers.world.gather(found).values()), None)


def _can_replay_step(check: Check) -> bool:
    """Returns whether this is the gradient check, in a job where no rank waits for another's replay."""
    layout = check.peers.layout
    is_alone = layout.mp_group_size == len(layout.stages) == 1 and not check.model.layers_span_replicas
    return isinstance(check, GradientCheck) and is_alone and not check.context.why_no_replay


def _noise_like(values: Tensor, generator: torch.Generator) -> Tensor:
    """Returns noise that reveals nothing of `values` but the power of two nearest to their mean size."""
    size = float(values.detach().float().nan_to_num(0, 0, 0).abs().mean())
    scale = 2.0 ** round(math.log2(size)) if 0 < size < math.inf else _USUAL_SCALE
    noise = torch.empty_like(values).normal_(0, scale, generator=generator)
    return noise.requires_grad_(values.requires_grad)
