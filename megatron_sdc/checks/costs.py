"""The cost model's facts about hardware. They are constants, so that all ranks and all runs plan alike."""

from typing import NamedTuple

from megatron_sdc.workload import Workload

_FLOPS_PER_TOKEN_AND_PARAMETER = 6
HOST_LINK_BYTES_PER_SECOND = 20e9
"""The rate of a paced copy from a GPU to its host, while the node's other GPUs copy too."""


class HostTime(NamedTuple):
    """Seconds of the plugin's Python, from `bench.host_time`. The device is taken to be idle meanwhile."""

    fixed: float = 0.0
    per_layer: float = 0.0
    per_microbatch: float = 0.0


_EVERY_STEP = HostTime(0.005, 0.00027, 0.0007)
"""The checks that always run, the bookkeeping and the two all-reduces."""
REPLAY_OF_A_LAYER = HostTime(0.0063, 0.00007, 0.00034)
REPLAY_OF_A_MICROBATCH = HostTime(0.0053, 0.0033)
READING_OF_WEIGHTS = HostTime(0.0004, 0.00007)
_REPLAY_WITHOUT_TRANSFERS = HostTime(0.002)


class Hardware(NamedTuple):
    name: str
    flops_per_second: float
    """The rate that training sustains."""
    seconds_per_token: float
    """The further time in each layer. On a CPU, softmax, dropout and norms take as long as the matmuls."""
    bytes_per_second: float
    """The rate at which the checks read memory."""
    snapshot_reads: float
    """What a copy of the state within the device's memory takes, in readings of the state."""
    indirect_share: float
    """The share by which the passes themselves are slower. On a CPU they share caches and heap with us."""


_H100 = Hardware("an H100", 400e12, 0, 2.5e12, 2, 0)
# These are fitted to `bench.side_by_side`. A step leaves none of the state in a cache, so reading is slow.
_CPU = Hardware("a CPU core", 60e9, 52e-6, 2.2e9, 1, 0.008)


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


def cost_of_host(time: HostTime, workload: Workload) -> float:
    """Returns this time of the host as a share of a step."""
    seconds = time.fixed + workload.layers * time.per_layer + workload.microbatches * time.per_microbatch
    return seconds / step_seconds(workload)


def cost_of_every_step(workload: Workload) -> float:
    """Returns the share of a step that belongs to no check."""
    return cost_of_host(_EVERY_STEP, workload) + hardware_of(workload).indirect_share


def least_cost_of_replay(workload: Workload) -> float:
    """Returns the host's time for one replay, however small its kernels are, as a share of a step."""
    return cost_of_host(_REPLAY_WITHOUT_TRANSFERS, workload)


def cost_of_copy_on_device(workload: Workload) -> float:
    """Returns the time of one snapshot in the device's own memory, as a share of a step."""
    return cost_of_reading(hardware_of(workload).snapshot_reads * workload.state_bytes, workload)


def copy_to_host_seconds(workload: Workload) -> float:
    """Returns the time for which one snapshot occupies a GPU's link to its host."""
    return workload.snapshot_bytes / HOST_LINK_BYTES_PER_SECOND


def cost_of_copy_to_host(workload: Workload) -> float:
    """Returns the time that the update waits for one snapshot on the host, as a share of a step.

    On a GPU that is the part of the copy which outlasts the forward and backward passes.
    """
    if workload.is_on_cpu:
        return cost_of_copy_on_device(workload)
    return max(copy_to_host_seconds(workload) / step_seconds(workload) - 1, 0)
