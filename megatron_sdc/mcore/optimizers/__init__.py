"""The optimizer adapter, and one file for each optimizer."""

from megatron_sdc.mcore.optimizers.adam import Adam
from megatron_sdc.mcore.optimizers.algorithm import Algorithm
from megatron_sdc.mcore.optimizers.muon import Muon
from megatron_sdc.mcore.optimizers.sgd import SGD

# With any other value of --optimizer, the state is neither fingerprinted nor restored.
OPTIMIZERS: list[Algorithm] = [Adam(), SGD(), Muon()]


def algorithm_named(name: str) -> Algorithm | None:
    """Returns the algorithm for a value of --optimizer, if it is known."""
    return next((known for known in OPTIMIZERS if known.name == name.removeprefix("dist_")), None)
