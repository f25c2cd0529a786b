"""Disputed work in a form that one device can run alone, in the job or long after it."""

from dataclasses import dataclass
from enum import StrEnum

from megatron_sdc.checks.noise import Noise
from megatron_sdc.checks.readings import Readings
from megatron_sdc.checks.taps import Taps
from megatron_sdc.job import Job, Tree

_PRODUCTS = ("output", "input_grad", "weight.grad")


class Form(StrEnum):
    LAYER = "layer"
    """The operands are a layer audit's recording."""
    LINEARS = "linears"
    """For each linear, what `Linear.run` takes."""
    MATMULS = "matmuls"
    """For each linear, what `Linear.multiply` takes."""


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    form: Form
    part: str
    """A layer, or the output layer. Empty on the pipeline stages that do not hold it."""
    operands: Tree
    is_real: bool = True


def run(job: Job, form: Form, part: str, operands: Tree, key: int) -> Readings:
    """Training does not notice. The operands may be changed."""
    taps = Taps(job, key, Noise(job.kernels), sketch_all=True)
    if form == Form.LAYER and part:
        with taps.on(job.layers[part]):
            job.replay_layer(job.layers[part], operands)
    for name, linear in job.linears.items():
        if form != Form.LAYER and name in operands:
            results = (
                linear.run(operands[name])
                if form == Form.LINEARS
                else dict(zip(_PRODUCTS, linear.multiply(*operands[name]), strict=True))
            )
            for result, tensor in results.items():
                taps.read(f"{name}.{result}".removeprefix(f"{part}."), tensor)
    return taps.readings().on_host()
