"""The interface of a kind of data parallelism: who holds the weights and gradients, and when they travel."""

import abc
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_sdc.interfaces import GatheredWeights, Reduction


class DataParallel(abc.ABC):
    """Adapts the data-parallel wrappers of this rank's model chunks. It keeps no state of its own."""

    wrapper_class: ClassVar[type[nn.Module]]
    is_sharded: bool
    """Whether each replica updates only a shard of the weights, and gathers the rest."""
    dense_group: ProcessGroup
    """The ranks that hold the same dense weights."""
    expert_group: ProcessGroup
    """The ranks that hold the same experts."""

    def __init__(self, chunks: Sequence[Any]) -> None:
        self._chunks = chunks

    @abc.abstractmethod
    def without_sync(self) -> AbstractContextManager[None]:
        """Keeps the passes inside from reducing gradients and gathering weights. Every replay runs in it."""

    @abc.abstractmethod
    def gather_weights(self) -> None:
        """Completes an overlapped gather. All ranks call it before a replay that precedes the real pass."""

    @abc.abstractmethod
    def keep_gathered_weights(self) -> None:
        """Makes the next pass use the weights as they are. The step calls it before a recompute.

        Gathering again would spread damage in one rank's shard to every replica.
        """

    @abc.abstractmethod
    def finish_gathers(self) -> None:
        """Waits for the gathers that are under way. All ranks call it before they rewrite the weights."""

    @abc.abstractmethod
    def gather_weights_again(self) -> None:
        """Gathers all weights from their shards, and waits for them. All ranks call it."""

    @abc.abstractmethod
    def watching_forced_gathers(
        self, watch: Callable[[], AbstractContextManager[None]]
    ) -> AbstractContextManager[None]:
        """Makes each overlapped gather that the trainer forces to run at once do so within `watch`."""

    @abc.abstractmethod
    def gathered_weights(self) -> Sequence[GatheredWeights]:
        """Returns the weight buffers of each group that gathers. It is called only if `is_sharded`."""

    @abc.abstractmethod
    def clear_gradients(self) -> None:
        """Zeroes the accumulated gradients, for another pass in the same step."""

    @abc.abstractmethod
    def gradients(self) -> Sequence[Tensor]:
        """Returns all the memory in which this rank accumulates gradients."""

    @abc.abstractmethod
    def reduced_gradients(self) -> Sequence[Tensor]:
        """Returns the stretches of gradient that this rank's update will read."""

    @abc.abstractmethod
    def watching_reductions(
        self, observers: Sequence[Callable[[Reduction], None]]
    ) -> AbstractContextManager[None]:
        """Shows the observers each bucket just before and just after its reduction, for one pass."""

    @abc.abstractmethod
    def watching_gathers(self, observers: Sequence[Callable[[Tensor], None]]) -> AbstractContextManager[None]:
        """Shows the observers each bucket of gathered weights before one pass first reads it."""

    @abc.abstractmethod
    def watching_accumulation(
        self, parameters: Collection[nn.Parameter], observer: Callable[[nn.Parameter], None]
    ) -> AbstractContextManager[None]:
        """Calls `observer` when a gradient of these has been added to its buffer, and is not yet reduced."""

    @contextlib.contextmanager
    def parked_gradients(self) -> Iterator[None]:
        """Keeps the gradients in host memory while replays use their buffers, and then puts them back."""
        parked = [gradient.to("cpu", copy=True) for gradient in self.gradients()]
        try:
            yield
        finally:
            for gradient, saved in zip(self.gradients(), parked, strict=True):
                gradient.copy_(saved)
