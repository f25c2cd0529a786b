"""The interface of a kind of data parallelism: who holds the weights and gradients, and when they travel."""

import abc
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, cast

from megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp import MegatronFSDP
from megatron.core.utils import unwrap_model
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_sdc.interfaces import GatheredWeights, Linear, Reduction
from megatron_sdc.mcore.replay_state import scratch_gradients

LOCAL = "_local_tensor"
"""The attribute in which a distributed tensor holds this rank's part."""


def unwrapped(chunk: Any) -> Any:
    """Returns a model chunk without its wrappers. Megatron's own function leaves FSDP's inner one on."""
    model = unwrap_model(chunk)
    return unwrap_model(model.module) if isinstance(model, MegatronFSDP) else model


def working(parameter: Tensor) -> nn.Parameter:
    """Returns the parameter that the passes use. Between them, FSDP puts its master in its place."""
    return cast(nn.Parameter, getattr(parameter, "orig_param", parameter))


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a distributed tensor, or any other tensor as it is."""
    return getattr(tensor, LOCAL, tensor)


class DataParallel(abc.ABC):
    """Adapts the data-parallel wrappers of this rank's model chunks."""

    wrapper_class: ClassVar[type[nn.Module]]
    is_sharded: bool
    """Whether each replica updates only a shard of the weights, and gathers the rest."""
    gathers_in_layers: ClassVar[bool] = False
    """Whether every pass through a layer gathers its weights from the other replicas."""
    dense_group: ProcessGroup
    """The ranks that hold the same dense weights."""
    expert_group: ProcessGroup
    """The ranks that hold the same experts."""

    def __init__(self, chunks: Sequence[Any]) -> None:
        self._chunks = chunks

    def whole(self, parameters: Mapping[str, nn.Parameter]) -> Mapping[str, nn.Parameter]:
        """Returns those of the parameters whose values stay on this rank. No other may be read."""
        return parameters

    def adapted(self, linear: Linear) -> Linear:
        """Returns a form of `linear` that can be used at any time."""
        return linear

    def gradients_of(self, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        """Returns what this rank holds of each parameter's gradient, or a tensor with the same norm."""
        return {name: p.main_grad for name, p in parameters.items() if hasattr(p, "main_grad")}

    def gradient_buffer(self, parameter: nn.Parameter) -> Tensor | None:
        """Returns the flat buffer to which all microbatches add a parameter's gradient, if there is one."""
        return None

    def bytes_to_reduce(self, microbatches: int) -> int:
        """Returns the bytes of gradient that this rank puts into the reductions of one step."""
        return sum(gradient.nbytes for gradient in self.gradients())

    def scratch_gradients(
        self, root: nn.Module, layers: Mapping[str, nn.Module]
    ) -> AbstractContextManager[None]:
        """Keeps a replay of `root` out of the step's gradients. `layers` are those below `root`."""
        return scratch_gradients(root, layers)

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
