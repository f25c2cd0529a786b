"""Disputed work in a form that one device can run alone, in the job or long after it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import torch

from megatron_sdc.checks.base import Check
from megatron_sdc.checks.replay.tolerance import Tolerances
from megatron_sdc.checks.replay.trace import TensorTrace
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.interfaces import ModelAdapter, Tree
from megatron_sdc.ops.diagnosis import bundle
from megatron_sdc.ops.diagnosis.comparison import Comparator

_PRODUCTS = ("output", "input_grad", "weight.grad")
_RUNS_IN_JOB = 2
# A packed buffer is padded, received and unpacked.
_COPIES_IN_TRANSIT = 3


class Form(StrEnum):
    LAYER = "layer"
    """The operands are a layer audit's recording."""
    LINEARS = "linears"
    """The operands hold, for each linear, what `Linear.run` takes."""
    MATMULS = "matmuls"
    """The operands hold, for each linear, what `Linear.multiply` takes."""


@dataclass(frozen=True, kw_only=True)
class Repro:
    form: Form
    part: str
    """The name of a layer or of the output layer. It is empty on the pipeline stages that do not hold it."""
    operands: Tree
    is_real: bool = True
    """Whether all operands are the job's own. It is false if noise has taken the place of any."""


def run(model: ModelAdapter, form: Form, part: str, operands: Tree, key: int) -> TensorTrace:
    """Runs a repro once, and returns its trace in host memory. It may change `operands`, but not training."""
    tracer = TraceHooks(model, key, Tolerances(model.kernels), sketch_all=True)
    if form == Form.LAYER:
        if part:
            with tracer.attached_to(model.layers[part]):
                model.replay_layer(model.layers[part], operands)
        return tracer.get_trace().to_cpu()
    for name, linear in model.linears.items():
        if name not in operands:
            continue
        if form == Form.LINEARS:
            results = linear.run(operands[name])
        else:
            results = dict(zip(_PRODUCTS, linear.multiply(*operands[name]), strict=True))
        for result, tensor in results.items():
            tracer.read(f"{name}.{result}".removeprefix(f"{part}."), tensor)
    return tracer.get_trace().to_cpu()


@dataclass(frozen=True)
class InJobResult:
    """One run of a repro by a rank of the training job."""

    rank: int
    trace: TensorTrace
    is_original: bool = False
    """Whether this is the training pass, and not a replay."""


def run_in_job(check: Check, repro: Repro | None, key: int) -> list[InJobResult] | None:
    """Has this rank and a neighbour in its ring run this rank's repro, and returns their results.

    All ranks call this together. All get None if any of them has no repro, or one that is too large.
    """
    model = check.model
    ring = check.peers.shards
    buffer = None
    if repro:
        with contextlib.suppress(Exception):
            buffer = pack(repro.operands, model.device)
    own_size = bundle.MOST_BYTES + 1 if buffer is None else len(buffer)
    size = int(check.peers.world.all_reduce_max(torch.tensor([own_size])))
    if size > bundle.MOST_BYTES or repro is None:
        return None
    try:
        # A rank that ran out of memory in the middle of the transfer would leave its neighbours waiting.
        torch.empty(_COPIES_IN_TRANSIT * size, dtype=torch.uint8, device=model.device)
    except RuntimeError:
        buffer = None

    results = []
    for offset in dict.fromkeys((0, ring.audit_offsets[0])):
        if (received := ring.send_recv(buffer, offset, channel=f"evidence {key} {repro.form}")) is None:
            return None
        answer = pack([], model.device)
        with contextlib.suppress(Exception):
            runs = [run(model, repro.form, repro.part, unpack(received), key) for _ in range(_RUNS_IN_JOB)]
            answer = pack([trace.as_tree() for trace in runs], model.device)
        del received
        returned = ring.send_recv(answer, -offset, channel="evidence results")
        assert returned is not None
        rank = ring.peer_at(offset)
        results += [InJobResult(rank, TensorTrace.from_tree(tree)) for tree in unpack(returned)]
    return results


def results_differ(results: Sequence[InJobResult], tolerances: Tolerances, part: str) -> bool:
    comparator = Comparator(tolerances, f"{part}.")
    return any(comparator.mismatch(results[0].trace, other.trace) for other in results[1:])
