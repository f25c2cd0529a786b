"""What the checks and the transaction know about a training job. An adapter implements it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

type Tree = Any
"""Tensors, bytes and plain values, nested in lists, tuples and dicts: what a parcel can hold."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The size of a step on one rank, for the cost model."""

    microbatches: int
    tokens: int
    layers: int
    head_in_layers: float
    """The arithmetic of the output layer, as a multiple of one layer's."""
    weight_bytes: float
    """Per parameter, the bytes that every replica must hold alike."""
    gradient_bytes: float
    """Per parameter, the bytes of gradient before the reduction plus those kept after it."""


@dataclass
class Observers:
    """What the checks want to see of one real pass."""

    first_microbatch: list[AbstractContextManager[object]] = field(default_factory=list)
    """Entered before the first microbatch's forward, left after its backward."""
    before_reduction: list[Callable[[Tensor], None]] = field(default_factory=list)
    """Called with each stretch of this rank's own gradient, just before it is reduced."""


class Linear(Protocol):
    """One rank's shard of a linear layer. It runs the production kernels, on scratch weights and with no
    collective, and training does not notice. Any rank that holds the same layer can run any rank's operands.
    """

    module: nn.Module
    weight: Tensor
    """For its shape (outputs x inputs) and dtype. Of grouped experts, the first."""

    def operands(self, args: Sequence[Any], output_gradient: Tensor) -> Tree:
        """All that `run` needs, weights and scales too, from one real call of `module` and its backward.

        A sequence shard is repeated to the gathered length, so that the kernels get their real shapes.
        """

    def run(self, operands: Tree) -> Mapping[str, Tensor]:
        """`output`, `input_grad`, and `NAME.grad` for each weight. `operands` stay as they are."""

    def multiply(self, inputs: Tensor, weight: Tensor, output_gradient: Tensor) -> Sequence[Tensor]:
        """Output, input gradient and weight gradient of the bare matmuls: no norm, no bias, unit scales."""


class Job(Protocol):
    """One rank's model, for as long as training lasts."""

    device: torch.device
    model: nn.Module
    layers: Mapping[str, nn.Module]
    workload: Workload
    unrepeatable_taps: Mapping[str, str]
    """Parts of the names of taps whose kernels are known not to repeat, each with that kernel's name."""

    def state(self) -> Tree:
        """A copy of what a forward pass reads and changes: random generators and module buffers."""

    def replaying_layer(self, layer: nn.Module, state: Tree) -> AbstractContextManager[None]:
        """Inside, `layer` runs forward and backward from `state`, and training does not notice."""

    def tapped_modules(self, root: nn.Module) -> Mapping[str, nn.Module]:
        """The modules below `root` whose results are worth a fingerprint of their own."""

    def produced_gradients(self, parameter: nn.Parameter, incoming: Tensor) -> Sequence[Tensor]:
        """Where a first microbatch's weight gradient is, when a hook on `parameter` gets `incoming`."""

    def weights(self) -> Mapping[str, Tensor]:
        """The tensors that every replica must hold alike. Valid between backward and update."""

    def outlives_update(self, weight_name: str) -> bool:
        """Whether damage to this weight survives an update, which rewrites copies from their masters."""

    def replicated_optimizer_state(self) -> Sequence[Tensor]:
        """The optimizer's state, if every replica holds the same."""

    def gradients(self) -> Mapping[str, Tensor]:
        """The accumulated gradient of each parameter."""

    def reduced_gradients(self) -> Sequence[Tensor]:
        """The stretches of gradient that this rank's update will read."""

    def parked_gradients(self) -> AbstractContextManager[None]:
        """Keep the step's gradients in host memory while replays use their buffer."""


class Work(Protocol):
    """One step's forward and backward passes, which can be run again with the same batches and state."""

    step: int
    losses: list[Tensor]
    """One for each microbatch of the latest `compute` or `replay`."""

    def compute(self, observers: Observers) -> None:
        """Run the real pass, gradient reduction included. Each call starts from the step's beginning."""

    def recording(self, *, whole_step: bool) -> Tree:
        """What a peer needs to redo the first microbatch or, after `compute`, all of them."""

    def replay(self, recording: Tree) -> None:
        """Run a recording with no reduction. It leaves its gradient in the buffer, and no other trace.

        All ranks call it together, because a loss function may hold a collective.
        """
