"""Disputed work in a form that one device can run alone, in the job or long after it."""

import contextlib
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


class Form(StrEnum):
    LAYER = "layer"
    """The operands are a layer audit's recording."""
    LINEARS = "linears"
    """For each linear, what `Linear.run` takes."""
    MATMULS = "matmuls"
    """For each linear, what `Linear.multiply` takes."""


@dataclass(frozen=True, kw_only=True)
class Repro:
    form: Form
    part: str
    """A layer, or the output layer. Empty on the pipeline stages that do not hold it."""
    operands: Tree
    is_real: bool = True


def run(job: ModelAdapter, form: Form, part: str, operands: Tree, key: int) -> TensorTrace:
    """Training does not notice. The operands may be changed."""
    points = TraceHooks(job, key, Tolerances(job.kernels), sketch_all=True)
    if form == Form.LAYER and part:
        with points.on(job.layers[part]):
            job.replay_layer(job.layers[part], operands)
    for name, linear in job.linears.items():
        if form != Form.LAYER and name in operands:
            results = (
                linear.run(operands[name])
                if form == Form.LINEARS
                else dict(zip(_PRODUCTS, linear.multiply(*operands[name]), strict=True))
            )
            for result, tensor in results.items():
                points.read(f"{name}.{result}".removeprefix(f"{part}."), tensor)
    return points.readings().on_host()


_REPEATS = 2
# A parcel is padded, received and unpacked.
_COPIES_IN_TRANSIT = 3


@dataclass(frozen=True)
class Result:
    rank: int
    readings: TensorTrace
    is_original: bool = False


def depose(check: Check, repro: Repro | None, key: int) -> list[Result] | None:
    """None on all ranks, if any has no exhibit, or one that is too large."""
    job, ring, world = check.job, check.peers.shards, check.peers.world
    buffer = None
    if repro:
        with contextlib.suppress(Exception):
            buffer = pack(repro.operands, job.device)
    size = int(world.maximum(torch.tensor([bundle.MOST_BYTES + 1 if buffer is None else len(buffer)])))
    if size > bundle.MOST_BYTES or repro is None:
        return None
    try:
        # A rank that ran out of memory in the middle of the exchange would leave its neighbours waiting.
        torch.empty(_COPIES_IN_TRANSIT * size, dtype=torch.uint8, device=job.device)
    except RuntimeError:
        buffer = None

    results = []
    for offset in dict.fromkeys((0, ring.audit_offsets[0])):
        if (received := ring.send_recv(buffer, offset, channel=f"evidence {key} {repro.form}")) is None:
            return None
        answer = pack([], job.device)
        with contextlib.suppress(Exception):
            runs = [run(job, repro.form, repro.part, unpack(received), key) for _ in range(_REPEATS)]
            answer = pack([readings.as_tree() for readings in runs], job.device)
        del received
        returned = ring.send_recv(answer, -offset, channel="evidence results")
        assert returned is not None
        results += [Result(ring.neighbour(offset), TensorTrace.from_tree(tree)) for tree in unpack(returned)]
    return results


def show_dispute(results: list[Result], noise: Tolerances) -> bool:
    return any(Comparator(noise, "").mismatch(results[0].readings, other.readings) for other in results[1:])
