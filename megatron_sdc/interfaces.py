"""What the checks and the transaction know about a job's optimizer. An adapter implements it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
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
    exp_avg: Tensor | None
    """Adam's first moment, or SGD's momentum. None before the first update."""
    exp_avg_sq: Tensor | None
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


class OptimizerAdapter(Protocol):
    unsupported_reason: str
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


type Tree = Any
"""Tensors, bytes and plain values, nested in lists, tuples and dicts: what a parcel can hold."""
type MicrobatchContext = Callable[[nn.Module], AbstractContextManager[object]]
"""Entered around a model chunk's forward, and again around its backward."""


class Capability(Enum):
    """Something that a check may need of a job, and that a feature of Megatron may take away."""

    MODULE_HOOKS = auto()
    """Hooks on modules see each layer at work."""
    OPTIMIZER_STATE = auto()
    """The optimizer's masters and moments can be fingerprinted and restored."""
    RESCUE = auto()
    """A checkpoint of an earlier step can be written."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The size and shape of a step on one rank, for the plan of checks."""

    microbatches: int
    tokens: int
    parameters: float
    """Those that a token meets on this rank."""
    is_on_cpu: bool = False
    layers: int
    head_in_layers: float
    """The arithmetic of the output layer, as a multiple of one layer's."""
    weight_bytes: float
    """Per parameter, the bytes that every replica must hold alike."""
    gradient_bytes: float
    """Per parameter, the bytes of gradient before the reduction plus those kept after it."""
    reduced_bytes: float = 0.0
    """The latter alone."""
    state_bytes: float = 0.0
    """Per parameter, the bytes of masters and moments on this rank."""
    snapshot_bytes: int = 0
    """All of them, on the rank that has most."""
    recomputed_bytes: float = 0.0
    """Per parameter, the bytes of output that a step's activation recomputation gives again."""
    mp_group_size: int = 1
    weight_copies: int = 0
    """How many ranks hold the same dense weights, if more do than there are replicas."""
    has_tied_weights: bool = False
    unsupported: Mapping[Capability, str] = field(default_factory=dict)
    """Each capability that the job lacks, with the reason as a clause."""
    blind_spots: Sequence[str] = ()
    """Those that only the adapter knows."""


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """What is known about the kernels before any has run. Taps are given by parts of their names."""

    drift: float
    """The largest distance between sketches that rounding explains, also in operations between two taps."""
    unrepeatable: Mapping[str, str] = field(default_factory=dict)
    """Taps that are known not to repeat, each with the kernel's name."""
    hidden_collectives: Sequence[str] = ()
    """Taps that may have crossed ranks where `watching_collectives` does not see it."""
    routers: Sequence[str] = ()
    """Taps on which tokens are routed: after one, the least difference can change everything."""
    routed: Sequence[str] = ()
    """Parts of the names of taps that exist only if the router sends tokens their way."""


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    is_static: bool
    at_floor: Callable[[], bool]


@dataclass(frozen=True, kw_only=True)
class ReplicatedWeights:
    group: ProcessGroup
    tensors: Mapping[str, Tensor]
    """What all ranks of the group must hold alike. Valid between backward and update."""
    derived: Callable[[str], Sequence[Tensor]]
    """What else a repair of this tensor must copy: a quantized weight's scales and transpose."""
    optimizer_state: Callable[[], Sequence[Tensor]]
    """Empty if the optimizer is sharded."""


@dataclass(frozen=True)
class StageBoundary:
    """A microbatch enters or leaves a model chunk."""

    is_forward: bool
    is_entering: bool
    tensor: Tensor | None
    """What comes from or goes to another pipeline stage."""


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """One bucket of gradients, just before or just after its reduction."""

    group: ProcessGroup
    rows: Tensor
    """One for each part that goes to other ranks."""
    own_row: int
    factor: float
    """The result is the sum over the group times this."""
    is_done: bool


@dataclass
class Observers:
    """What the checks want to see of one pass."""

    first_microbatch: list[MicrobatchContext] = field(default_factory=list)
    whole_pass: list[AbstractContextManager[object]] = field(default_factory=list)
    boundaries: list[Callable[[StageBoundary], None]] = field(default_factory=list)
    reductions: list[Callable[[Reduction], None]] = field(default_factory=list)
    gradient_reader: Any = None
    """The one among them that several checks share."""


class Linear(Protocol):
    """One rank's shard of a linear layer. It runs the production kernels, on scratch weights and with no
    collective, and training does not notice. Any rank that holds the same layer can run any rank's operands.
    """

    module: nn.Module
    weight: Tensor
    """For its shape (outputs x inputs) and dtype. Of grouped experts, the first."""
    is_fp8: bool

    def operands(self, args: Sequence[Any], output_gradient: Tensor) -> Tree:
        """All that `run` needs, weights and scales too, from one real call of `module` and its backward.

        A sequence shard is repeated to the gathered length, so that the kernels get their real shapes.
        """

    def run(self, operands: Tree) -> Mapping[str, Tensor]:
        """`output`, `input_grad`, and `NAME.grad` for each weight. `operands` stay as they are."""

    def multiply(
        self, inputs: Tensor, weight: Tensor, output_gradient: Tensor, accumulated: float = 0.0
    ) -> Sequence[Tensor]:
        """Output, input gradient and weight gradient of the bare matmuls: no norm, no bias, unit scales.

        A kernel that adds the weight gradient to a buffer finds `accumulated` in it.
        """


class Attention(Protocol):
    """One rank's heads of a layer's causal attention: its real kernels, with no dropout or collective."""

    dtype: torch.dtype
    heads: int
    groups: int
    """The heads of the keys and values."""
    features: int
    scale: float
    scales_once: bool
    """Whether scores get all of `scale` before they are stored."""
    reach: int
    """How many keys a query sees at most, its own included."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context_gradient: Tensor) -> Sequence[Tensor]:
        """The context and the three gradients, as sequence x batch x heads x features. It leaves no trace."""


class ModelAdapter(Protocol):
    """One rank's part of the model, for as long as training lasts. Names count layers over all stages."""

    device: torch.device
    layers: Mapping[str, nn.Module]
    parameters: Mapping[str, nn.Parameter]
    linears: Mapping[str, Linear]
    attentions: Mapping[str, Attention]
    """By layer, where it has one of this kind."""
    recomputed: Mapping[str, nn.Module]
    """The modules that activation recomputation runs a second time."""
    token_shape: tuple[int, int]
    """Sequence and batch of a microbatch, as a linear sees them."""
    kernels: Kernels
    warm_up_steps: int
    loss_scaling: LossScaling | None
    records_microbatch: bool
    """Whether a microbatch can be replayed only after the real pass, as in a pipeline."""
    infects_whole_mp_group: bool
    """Whether a NaN that one rank passes to its team always comes back to that rank."""
    layers_span_replicas: bool
    """Whether a layer holds a collective over all replicas."""

    @property
    def optimizer(self) -> OptimizerAdapter: ...

    def state(self, layer: nn.Module) -> Tree:
        """A copy of what the layer's forward reads and changes: random generators, buffers and scales."""

    def noting_scales(self, layer: nn.Module, notes: dict[str, Tree]) -> AbstractContextManager[None]:
        """Note the FP8 scales that each backward in `layer` gets. They change even within a microbatch."""

    def portable(self, argument: Any) -> Tree:
        """An argument of a layer, in a form that lasts until the end of the step and can travel."""

    def replay_layer(self, layer: nn.Module, recording: Tree) -> None:
        """Run forward and backward, and training does not notice. The whole team calls it together.

        The recording has `state`, `args`, `kwargs`, `scales` and, if there was a backward, `output_grad`.
        """

    def traced_modules(self, root: nn.Module) -> Mapping[str, nn.Module]:
        """The modules whose results are worth a fingerprint: of a layer or a model chunk, and itself."""

    def traced_parameters(self, root: nn.Module) -> Mapping[str, nn.Parameter]:
        """The parameters whose gradients are."""

    def produced_gradients(self, parameter: nn.Parameter, incoming: Tensor) -> Sequence[Tensor]:
        """Where a first microbatch's weight gradient is, when a hook on `parameter` gets `incoming`."""

    def watching_collectives(self, observer: Callable[[Tensor, bool], None]) -> AbstractContextManager[None]:
        """Inside, `observer` gets what this rank puts into each team collective, and if it is summed."""

    def weights(self) -> Sequence[ReplicatedWeights]:
        """As many on every rank: the dense weights and, if the model has any, the experts'."""

    def twins(self) -> Sequence[tuple[ProcessGroup, Mapping[str, Tensor]]]:
        """Weights that several ranks of one replica hold, under the same names on all of them."""

    def largest_attention_logit(self) -> Tensor:
        """In this rank's latest pass. Zero unless Megatron tracks it."""

    def outlives_update(self, weight_name: str) -> bool:
        """Whether damage to this weight survives an update, which rewrites copies from their masters."""

    def gradients(self) -> Mapping[str, Tensor]:
        """The accumulated gradient of each parameter."""

    def reduced_gradients(self) -> Sequence[Tensor]:
        """The stretches of gradient that this rank's update will read."""

    def parked_gradients(self) -> AbstractContextManager[None]:
        """Keep the step's gradients in host memory while replays use their buffer."""


class ReplayableStep(Protocol):
    """One step's forward and backward passes, which can be run again with the same batches and state.

    All ranks run each replay together, because a loss function may hold a collective.
    """

    step: int
    losses: list[Tensor]
    """On the last stage, one for each microbatch of the latest `compute` or `replay_step`."""

    def compute(self, observers: Observers) -> None:
        """Run the real pass, gradient reduction included. Each call starts from the step's beginning."""

    def discard(self) -> None:
        """The step is skipped: take back what its pass has changed."""

    def mean_losses(self) -> Tensor:
        """`losses` for each token, in FP64."""

    def samples(self, microbatches: Sequence[int]) -> list[int]:
        """The positions of this replica's samples in the order of training. For no microbatch, of all."""

    def first_microbatch(self) -> Tree:
        """What a peer needs to redo this stage's part of it. If it is recorded, `compute` fills it in."""

    def replay_microbatch(self, recording: Tree, window: MicrobatchContext) -> None:
        """A recorded one leaves no trace. Any other uses the gradient buffer."""

    def whole_step(self) -> Tree:
        """After `compute`: what a peer needs to redo all microbatches."""

    def replay_step(self, recording: Tree, observers: Observers, loss_factor: float) -> None:
        """Run it with no reduction. It leaves its gradient in the buffer, and no other trace."""
