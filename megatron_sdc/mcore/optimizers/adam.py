"""Adam and AdamW."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from megatron_sdc.interfaces import Coefficients
from megatron_sdc.mcore.optimizers.algorithm import Algorithm


class Adam(Algorithm):
    name = "adam"
    moments = 2
    first_moment = "exp_avg"
    second_moment = "exp_avg_sq"

    def fits(self, group: Mapping[str, Any]) -> bool:
        return "betas" in group

    def coefficients(self, inner: Any, group: Mapping[str, Any], state: Mapping[str, Any]) -> Coefficients:
        learning_rate = float(group["lr"])
        first_correction = second_correction = 1.0
        if group.get("bias_correction", True):
            # torch counts steps for each parameter, Transformer Engine and Apex for each group.
            steps = max(1, int(state.get("step", group.get("step", 0))))
            first_correction, second_correction = (1 - beta**steps for beta in group["betas"])
        # Weight decay that is not decoupled is part of the moments.
        keep = 1 - learning_rate * group["weight_decay"] if _is_decoupled(inner, group) else 1.0
        return Coefficients(
            keep=keep,
            rate=learning_rate / first_correction,
            unbias=1 / math.sqrt(second_correction),
            epsilon=group["eps"],
            learning_rate=learning_rate,
        )


def _is_decoupled(inner: Any, group: Mapping[str, Any]) -> bool:
    if isinstance(inner, torch.optim.AdamW):
        return True
    return bool(getattr(inner, "adam_w_mode", group.get("decoupled_weight_decay", False)))
