"""Muon, which orthogonalizes each matrix's momentum. Megatron gives all other parameters to Adam."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from megatron_sdc.interfaces import Coefficients
from megatron_sdc.kernels.update_sums import TILE
from megatron_sdc.mcore.optimizers.algorithm import Algorithm

# A tile's sum is at most the matrix's largest singular value, which is near 1, times the root of 3 * TILE.
_MOST_IN_A_TILE = 4 * math.sqrt(TILE)


class Muon(Algorithm):
    name = "muon"
    moments = 1
    first_moment = "momentum_buffer"

    def fits(self, group: Mapping[str, Any]) -> bool:
        return "betas" not in group and "dampening" not in group

    def coefficients(self, inner: Any, group: Mapping[str, Any], state: Mapping[str, Any]) -> Coefficients:
        learning_rate = float(group["lr"])
        keep = 1 - learning_rate * group["weight_decay"]
        return Coefficients(keep=keep, rate=0, unbias=1, epsilon=0, learning_rate=learning_rate)

    def reach(self, config: Any, masters: Sequence[Tensor], tensor_shards: int) -> float:
        # No mode scales the orthogonal matrix by more than the root of its longer side.
        longest = max(max(master.shape) for master in masters) * tensor_shards
        return float(_MOST_IN_A_TILE * math.sqrt(longest) * config.muon_extra_scale_factor)
