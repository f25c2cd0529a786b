"""From the check that raised an alarm to an exhibit with no tokens in it. All ranks go the same way."""

import contextlib
import math
from collections.abc import Set
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.layer_audit import LayerAudit
from megatron_sdc.checks.microbatch_audit import MicrobatchAudit
from megatron_sdc.checks.replay.tolerance import Tolerances
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.checks.shard_audit import ShardAudit, linears_in
from megatron_sdc.comm.packing import pack
from megatron_sdc.interfaces import Observers, Tree
from megatron_sdc.ops.diagnosis.repro import Form, Repro

_USUAL_SCALE = 2**-4


@dataclass(frozen=True, kw_only=True)
class Capture:
    check: Check
    attempt: Attempt
    part: str
    """Empty on the stages that do not hold it."""
    ends: tuple[str, str]
    """The first layer, whose input is the embeddings, and the last, whose gradient tells the labels."""
    whole_layers: Set[str]
    """Those that can be rebuilt on one device."""

    def real_work(self) -> Repro | None:
        """None where it cannot be had."""
        check, part = self.check, self.part
        if self._on_any_rank(bool(part) and part not in check.job.layers):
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
        return self._linears_of(repro) if self._on_any_rank(part not in {"", *self.whole_layers}) else repro

    def matmuls_on_noise(self) -> Repro | None:
        """The production shapes and kernels, with nothing of the job's data or weights."""
        job, operands = self.check.job, {}
        with contextlib.suppress(Exception):
            generator = self._generator()
            for name, linear in linears_in(job, self.part).items():
                outputs, inputs = linear.weight.shape
                shapes = (*job.token_shape, inputs), (outputs, inputs), (*job.token_shape, outputs)
                empty = (torch.empty(s, dtype=linear.weight.dtype, device=job.device) for s in shapes)
                operands[name] = [tensor.normal_(0, _USUAL_SCALE, generator=generator) for tensor in empty]
            return Repro(form=Form.MATMULS, part=self.part, operands=operands, is_real=False)
        return None

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(self.check.peers.world.maximum(torch.tensor([int(condition)])))

    def _generator(self) -> torch.Generator:
        return torch.Generator(self.check.job.device).manual_seed(self.attempt.step)

    def _layer_recording(self) -> Tree:
        """As a layer audit makes it. Other checks' work starts from tokens, so it is redone and watched."""
        check, attempt = self.check, self.attempt
        if isinstance(check, LayerAudit):
            return check.recording if check.subject == self.part else None
        recorder = LayerAudit(check.job, check.peers, 0)
        window = recorder.choose(attempt, self.part)
        if isinstance(check, MicrobatchAudit):
            # What goes wrong here must not switch the audit off.
            failure = check.failure
            with window(check.job.layers[self.part]) if self.part else contextlib.nullcontext():
                check.replay(attempt, check.send(0, recording=True, readings=False))
            check.failure = failure
        elif _can_redo_step(check):
            with recorder.failing_softly():
                attempt.work.replay_step(attempt.work.whole_step(), Observers(first_microbatch=[window]), 1)
        return None if recorder.failure else recorder.recording

    def _without_tokens(self, recording: Tree) -> Repro:
        if not self.part:
            return Repro(form=Form.LAYER, part="", operands={})
        generator, replaced = self._generator(), []

        def safe(value: Tree, *, tells_tokens: bool = False) -> Tree:
            if not isinstance(value, Tensor) or value.dtype == torch.bool:
                return value
            # No layer of a known kind takes whole numbers. One that does may be given the tokens.
            if not value.is_floating_point():
                replaced.append(value)
                return torch.zeros_like(value)
            # A NaN that came in would hide any that arises.
            if not tells_tokens and not (value.isnan().any() or value.isposinf().any()):
                return value
            replaced.append(value)
            return _noise_like(value, generator)

        is_first, is_last = (self.part == end for end in self.ends)
        operands = recording | {
            "args": tuple(
                safe(value, tells_tokens=is_first and not i) for i, value in enumerate(recording["args"])
            ),
            "kwargs": {
                name: safe(value, tells_tokens=is_first and name == "hidden_states")
                for name, value in recording["kwargs"].items()
            },
        }
        if "output_grad" in recording:
            operands["output_grad"] = safe(recording["output_grad"], tells_tokens=is_last)
        return Repro(form=Form.LAYER, part=self.part, operands=operands, is_real=not replaced)

    def _linears_of(self, layer: Repro) -> Repro | None:
        """The team replays the layer once more, and each rank notes what its linears are given."""
        job, peers = self.check.job, self.check.peers
        replayer, shard, buffer = LayerAudit(job, peers, 0), ShardAudit(job, peers, 0), None
        replayer.subject = self.part
        shard.choose(self.part)
        with replayer.failing_softly():
            buffer = pack([layer.operands], job.device)
        with shard.recording_operands():
            readings = replayer.replay(self.attempt, replayer.ring.send_recv(buffer, 0, channel="evidence"))
        if not readings or shard.failure or (self.part and not shard.recording):
            return None
        return Repro(form=Form.LINEARS, part=self.part, operands=shard.recording, is_real=layer.is_real)


def first_non_finite(check: Check, attempt: Attempt) -> str | None:
    """The gradient check knows only where a NaN ended up. All ranks call this, to see where it starts."""
    if not _can_redo_step(check):
        return None
    points, found = TraceHooks(check.job, attempt.key, Tolerances(check.job.kernels), sketch_all=True), None
    with contextlib.suppress(Exception):
        attempt.work.replay_step(attempt.work.whole_step(), Observers(first_microbatch=[points.on]), 1)
        found = next(
            name for name, sums in points.readings().sketches.items() if not sums[0].isfinite().all()
        )
    return next(filter(None, check.peers.world.gather(found).values()), None)


def _can_redo_step(check: Check) -> bool:
    """Only where no rank would wait for one whose replay fails."""
    layout = check.peers.layout
    is_alone = layout.mp_group_size == len(layout.stages) == 1 and not check.job.layers_span_replicas
    return isinstance(check, GradientCheck) and is_alone


def _noise_like(values: Tensor, generator: torch.Generator) -> Tensor:
    """Nothing of `values` is left but the power of two nearest to their usual size."""
    size = float(values.detach().float().nan_to_num(0, 0, 0).abs().mean())
    scale = 2.0 ** round(math.log2(size)) if 0 < size < math.inf else _USUAL_SCALE
    noise = torch.empty_like(values).normal_(0, scale, generator=generator)
    return noise.requires_grad_(values.requires_grad)
