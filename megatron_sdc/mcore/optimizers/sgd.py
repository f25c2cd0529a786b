"""SGD with momentum."""

from collections.abc import Mapping
from typing import Any

from megatron_sdc.interfaces import Coefficients
from megatron_sdc.mcore.optimizers.algorithm import Algorithm


class SGD(Algorithm):
    name = "sgd"
    moments = 1
    first_moment = "momentum_buffer"

    def fits(self, group: Mapping[str, Any]) -> bool:
        return "betas" not in group

    def coefficients(self, inner: Any, group: Mapping[str, Any], state: Mapping[str, Any]) -> Coefficients:
        learning_rate = float(group["lr"])
        # Weight decay is part of the momentum.
        return Coefficients(keep=1, rate=learning_rate, unbias=1, epsilon=0, learning_rate=learning_rate)
