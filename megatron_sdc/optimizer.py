"""What the checks and the transaction know about a job's optimizer. An adapter implements it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

type WeightObserver = Callable[[Mapping[str, Tensor]], None]


class Coefficients(NamedTuple):
    """The latest update, as `keep * w - rate * first / (sqrt(second) * unbias + epsilon)`."""

    keep: float
    rate: float
    unbias: float
    epsilon: float
    learning_rate: float


@dataclass(frozen=True, kw_only=True)
class Shard:
    """This rank's part of one parameter. Its tensors are flat, contiguous and FP32."""

    name: str
    slot: int
    """The same on all ranks that hold a part or a copy of this parameter, and on no other."""
    master: Tensor
    first: Tensor | None
    """Adam's first moment, or SGD's momentum. None before the first update."""
    second: Tensor | None
    coefficients: Coefficients


@dataclass(frozen=True, kw_only=True)
class GatheredWeights:
    """Weights of which each rank of the group updates one part and receives the others."""

    group: ProcessGroup
    buckets: Sequence[Tensor]
    """With a row for each rank."""


@dataclass(frozen=True)
class Update:
    is_applied: bool
    """Megatron itself skips one that overflows."""
    gradient_norm: Tensor | float | None
    """Before clipping. Megatron may leave it on the device."""
    result: Any
    """For the caller of Megatron's step."""


class Optimizer(Protocol):
    hindrance: str
    """Why its state cannot be sealed or restored, if that is so. It then has no `tensors` or `shards`."""
    is_sharded: bool
    gathers_between_steps: bool
    """The update starts a gather that it does not wait for."""
    slots: int
    state_bytes: int
    """Of `tensors`, once all of them exist."""

    def step(self, before_kernels: Callable[[], None], before_gather: WeightObserver | None) -> Update:
        """Megatron's own.

        `before_kernels` is called when the gradients are unscaled and clipped. `before_gather` gets those of
        `own_weights` that have just been written, if they are gathered before this returns.
        """

    def has_step_hooks(self) -> bool:
        """Whether the script takes part in the update."""

    def loss_scale(self) -> Tensor: ...

    def tensors(self) -> Mapping[str, Tensor]:
        """The masters and moments on this rank."""

    def readable_state(self, on: torch.device | None = None) -> Mapping[str, Tensor]:
        """The masters and moments even under a hindrance, all or those on one device. Only for reading."""

    def counters(self) -> Any:
        """A copy of the rest of its state: step counts, rates and the loss scaler."""

    def set_counters(self, counters: Any) -> None:
        """Also drops the moments that did not exist then."""

    def shards(self) -> Sequence[Shard]: ...

    def own_weights(self) -> Mapping[str, Tensor]:
        """The model's weights that this rank writes for all replicas, or of which it has the only copy."""

    def gathered_weights(self) -> Sequence[GatheredWeights]: ...

    def rewrite_weights(self) -> None:
        """Make the model's weights from the masters again, as an update does. All ranks call it."""

    def slice_of(self, name: str, start: int, length: int) -> Any:
        """A copy, which can travel, of all that the update of this part of a shard reads.

        A part that is shorter than `length` is repeated.
        """

    def update_slice(self, recording: Any) -> Mapping[str, Tensor]:
        """Run the production kernel on it. Returns its master and moments."""
