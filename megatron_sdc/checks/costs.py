"""The cost model's facts about hardware. They are constants, so that all ranks and all runs plan alike."""

from typing import NamedTuple

from megatron_sdc.interfaces import Workload

_FLOPS_PER_TOKEN_AND_PARAMETER = 6


class Hardware(NamedTuple):
    name: str
    flops_per_second: float
    """The rate that training sustains."""
    seconds_per_token: float
    """The further time in each layer. On a CPU, softmax, dropout and norms take as long as the matmuls."""
    bytes_per_second: float
    """The rate at which the checks read memory."""
    seconds_per_step: float
    """The time of the host's bookkeeping and of the two all-reduces, whatever the model's size."""
    snapshot_reads: float
    """What the snapshot's copy costs the step, in readings of the state. On a GPU it runs beside the pass."""


_H100 = Hardware("an H100", 400e12, 0, 2.5e12, 0.003, 0)
# These are fitted to the first two shapes of `bench --suite budget`.
_CPU = Hardware("a CPU core", 60e9, 34e-6, 4e9, 0.014, 1)


def hardware_of(workload: Workload) -> Hardware:
    return _CPU if workload.is_on_cpu else _H100


def step_seconds(workload: Workload) -> float:
    hardware = hardware_of(workload)
    flops = _FLOPS_PER_TOKEN_AND_PARAMETER * workload.tokens * workload.parameters
    return flops / hardware.flops_per_second + workload.layers * workload.tokens * hardware.seconds_per_token


def cost_of_reading(bytes_per_parameter: float, workload: Workload) -> float:
    """Returns the time of one pass over model-sized memory, as a share of a step."""
    seconds = bytes_per_parameter * workload.parameters / hardware_of(workload).bytes_per_second
    return seconds / step_seconds(workload)


def fixed_cost_of_core(workload: Workload, *, has_snapshot: bool) -> float:
    """Returns the cost that belongs to no check, as a share of a step: the snapshot and the bookkeeping."""
    hardware = hardware_of(workload)
    copy = cost_of_reading(hardware.snapshot_reads * workload.state_bytes, workload) if has_snapshot else 0
    return copy + hardware.seconds_per_step / step_seconds(workload)
