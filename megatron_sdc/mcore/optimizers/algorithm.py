"""The interface of an optimizer's algorithm: all that differs between Adam, SGD and their like."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_sdc.interfaces import Coefficients


class Algorithm(abc.ABC):
    """Describes an elementwise update, as torch, Transformer Engine or Apex implements it."""

    name: ClassVar[str]
    """The value of Megatron's `--optimizer`."""
    title: ClassVar[str]
    """The name in messages."""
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

    def state_bytes(self, master_bytes: float) -> int:
        """Returns the size of these master weights together with their moments."""
        return int((1 + self.moments) * master_bytes)
