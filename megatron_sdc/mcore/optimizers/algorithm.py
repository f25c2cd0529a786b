"""The interface of an optimizer's algorithm: all that differs between Adam, SGD and their like."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from megatron_sdc.interfaces import Coefficients


class Algorithm(abc.ABC):
    """Describes an update, as torch, Transformer Engine or Apex implements it."""

    name: ClassVar[str]
    """The value of Megatron's `--optimizer`."""
    moments: ClassVar[int]
    """How many tensors of a parameter's size the optimizer keeps besides the master weight."""
    first_moment: ClassVar[str]
    """The key, in the optimizer's state, of the tensor that `Coefficients` calls `exp_avg`."""
    second_moment: ClassVar[str | None] = None
    """The key of the tensor that `Coefficients` calls `exp_avg_sq`, if the update divides by one."""

    @abc.abstractmethod
    def fits(self, group: Mapping[str, Any]) -> bool:
        """Returns whether a parameter group has the hyperparameters of this algorithm."""

    @abc.abstractmethod
    def coefficients(self, inner: Any, group: Mapping[str, Any], state: Mapping[str, Any]) -> Coefficients:
        """Returns the formula of the update that `inner` has just applied to a parameter group.

        The adapter calls it once for each group and step. `state` is that of one parameter in the group.
        """

    def reach(self, config: Any, masters: Sequence[Tensor], tensor_shards: int) -> float:
        """Returns `Coefficients.reach` for a group's masters, given the optimizer's config."""
        return 0

    def bytes_for_each_parameter(self, settings: Any) -> int:
        """Returns the size of a master weight together with its moments."""
        if not getattr(settings, "use_precision_aware_optimizer", False):
            return 4 * (1 + self.moments)
        # Megatron's arguments name a type, and its configs hold one.
        types = settings.exp_avg_dtype, settings.exp_avg_sq_dtype
        return 4 + sum(4 if dtype in ("fp32", torch.float32) else 2 for dtype in types)
