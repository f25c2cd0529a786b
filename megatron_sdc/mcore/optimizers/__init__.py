"""The optimizer adapter, and one file for each optimizer."""

from megatron_sdc.mcore.optimizers.adam import Adam
from megatron_sdc.mcore.optimizers.algorithm import Algorithm
from megatron_sdc.mcore.optimizers.sgd import SGD

# Any other value of --optimizer is refused.
OPTIMIZERS: list[Algorithm] = [Adam(), SGD()]


def algorithm_named(name: str) -> Algorithm:
    """Returns the algorithm for a value of --optimizer that has not been refused."""
    return {algorithm.name: algorithm for algorithm in OPTIMIZERS}[name]
