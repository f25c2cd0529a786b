"""All that the core and the checks know about a training job. The adapters in `mcore` implement it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_sdc.workload import Capability

type Tree = Any
"""Tensors, bytes and plain values, nested in lists, tuples and dicts. It can be packed and sent to a peer."""
type MicrobatchContext = Callable[[nn.Module], AbstractContextManager[object]]
"""Gets a model chunk, and returns a context to enter around its forward, and again around its backward."""
type Recomputed = Callable[..., Any]
"""A function that activation recomputation runs twice."""
type OptimizerCounters = Any
"""An optimizer's step counts, rates and loss scaler, in a form that only its adapter reads."""
type WeightObserver = Callable[[Mapping[str, Tensor]], None]

TABLE = "the table "
"""The beginning of a constant's name, if it is a tensor such as the rotary frequencies."""


# What a check can see of a pass.


@dataclass(frozen=True)
class StageBoundary:
    """A microbatch enters or leaves a model chunk."""

    is_forward: bool
    is_entering: bool
    tensor: Tensor | None
    """The tensor that comes from or goes to another pipeline stage."""


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """One bucket of gradients, just before or just after its reduction."""

    group: ProcessGroup
    rows: Tensor
    """The bucket, with a row for each part that goes to different ranks."""
    own_row: int
    factor: float
    """The result is the sum over the group times this."""
    is_done: bool


@dataclass
class Observers:
    """What the checks want to see of one pass. They add to these lists, and the pass serves them."""

    microbatches: dict[int, list[MicrobatchContext]] = field(default_factory=lambda: defaultdict(list))
    """The contexts for each microbatch, by its number from 0."""
    whole_pass: list[AbstractContextManager[object]] = field(default_factory=list)
    whole_update: list[AbstractContextManager[object]] = field(default_factory=list)
    gathers: list[Callable[[Tensor], None]] = field(default_factory=list)
    """Each gets every bucket of gathered weights, once it has arrived and before the pass reads it."""
    boundaries: list[Callable[[StageBoundary], None]] = field(default_factory=list)
    reductions: list[Callable[[Reduction], None]] = field(default_factory=list)
    gradient_reader: Callable[[Reduction], None] | None = None
    """The one among `reductions` that `checks.grad_stats` shares between the checks."""

    def clear(self) -> None:
        """Drops all observers. One that refers to its attempt would keep that, and its tensors, alive."""
        vars(self).update(vars(Observers()))


class ReplayableStep(Protocol):
    """One step's forward and backward passes, which can be run again with the same batches and state.

    All ranks run each pass and each replay together, because a loss function may hold a collective.
    """

    step: int
    microbatches: int
    """The number of this replica's microbatches. In a script's own loop, other replicas may have more."""
    losses: list[Tensor]
    """On the last stage, the loss of each microbatch of the latest `compute` or `replay_step`."""

    def compute(self, observers: Observers) -> None:
        """Runs the real pass, gradient reduction included. Each call starts from the step's beginning."""

    def discard(self) -> None:
        """Takes back what the pass has changed, for a step that is skipped."""

    def mean_losses(self) -> Tensor:
        """Returns `losses` divided by their tokens, in FP64."""

    def samples(self, microbatches: Sequence[int]) -> list[int]:
        """Returns the positions in training order of these microbatches' samples, or by default of all."""

    def first_microbatch(self) -> Tree:
        """Returns what a peer needs to replay it before the real pass, unless `records_microbatch`."""

    def record_microbatch(self, number: int) -> Tree:
        """Returns what a peer needs to replay this stage's part of it. The next `compute` fills that in."""

    def gather_weights(self, observers: Observers) -> None:
        """Completes an overlapped gather for a replay before the real pass, and serves `gathers` now."""

    def replay_microbatch(self, recording: Tree, context: MicrobatchContext, /) -> None:
        """Replays what either has given. That of `first_microbatch` overwrites the gradient buffer."""

    def other_state(self) -> Sequence["ReplicatedWeights"]:
        """Returns the buffers and FP8 state that the latest real pass has read and written."""

    def initial_buffers(self) -> Mapping[str, Tensor]:
        """Returns the copies of `ModelAdapter.trained_buffers` from which each attempt begins."""

    def read_batches_again(self) -> list[bool | None]:
        """Returns for each of this rank's loaders whether it now gives other batches, if that can be told."""

    def use_batches_read_again(self) -> None:
        """Gives later attempts what `read_batches_again` has read."""

    def whole_step(self) -> Tree:
        """Returns what a peer needs to replay all microbatches. Call it after `compute`."""

    def replay_step(self, recording: Tree, observers: Observers, loss_factor: float) -> None:
        """Replays what `whole_step` gave, with no reduction. It changes only the gradients and `losses`."""


# The optimizer.


class Coefficients(NamedTuple):
    """An update makes `w` into `keep * w - rate * exp_avg / (sqrt(exp_avg_sq) * unbias + epsilon)`."""

    keep: float
    rate: float
    unbias: float
    epsilon: float
    learning_rate: float
    reach: float = 0.0
    """If the update is not elementwise, the most by which it can move a tile's sum, in learning rates."""


@dataclass(frozen=True, kw_only=True)
class Shard:
    """This rank's part of one parameter's optimizer state. Its tensors are flat and contiguous."""

    name: str
    slot: int
    """A number that is the same on all ranks with a part or a copy of this parameter, and on no other."""
    master: Tensor
    exp_avg: Tensor | None
    """Adam's first moment, or SGD's momentum. It is None before the first update."""
    exp_avg_sq: Tensor | None
    coefficients: Coefficients


@dataclass(frozen=True, kw_only=True)
class GatheredWeights:
    """Weights of which each rank of the group updates one part and receives the others."""

    group: ProcessGroup
    buckets: Sequence[Tensor]
    """Each bucket has a row for each rank of the group."""


@dataclass(frozen=True)
class Update:
    """What came of one call of Megatron's optimizer."""

    is_applied: bool
    """Whether it was written. Megatron itself skips an update that overflows."""
    gradient_norm: Tensor | float | None
    """The norm before clipping, which Megatron may leave on the device."""
    result: object
    """What the caller of Megatron's `step` expects back."""


class NormCall(NamedTuple):
    """One norm that Megatron has taken of the gradients of a group of ranks."""

    term: Tensor
    """This rank's sum of squares, as it went into the all-reduce."""
    norm: Tensor | float
    ranks: int


class OptimizerAdapter(Protocol):
    """This rank's part of the optimizer, for as long as training lasts."""

    unsupported_reason: str
    """Why its state cannot be fingerprinted or restored, if so. It then has no `tensors` and no `shards`."""
    is_sharded: bool
    gathers_between_steps: bool
    """Whether the update starts a parameter gather that it does not wait for."""
    changes_after_step: bool
    """Whether Megatron goes on to change weights after the optimizer's step, as qk-clip does."""
    slots: int
    """The number of different values of `Shard.slot` in the job."""
    state_bytes: int
    """The size of `tensors`, once all of them exist."""
    clip_limit: float | None
    """The norm to which the gradients are clipped, 0 if they are not, or None if some go by another norm."""

    def step(self, before_kernels: Callable[[], None], before_gather: WeightObserver | None) -> Update:
        """Runs Megatron's own step. All ranks call it together.

        `before_kernels` is called when the gradients are unscaled and clipped. `before_gather` gets those of
        `own_weights` that have just been written, if they are gathered before this returns.
        """

    def watching_norms(
        self, observer: Callable[[Sequence[Tensor], NormCall], None]
    ) -> AbstractContextManager[None]:
        """Shows `observer` each norm that `step` takes, with this rank's gradients as they still are."""

    def settings(self) -> dict[str, str]:
        """Returns the rate and the other settings of each parameter group, as text by name."""

    def model_gradients(self) -> Sequence[Tensor]:
        """Returns the part of the reduced gradients that belongs to each shard."""

    def master_gradients(self) -> Sequence[Tensor]:
        """Returns the gradient of each shard as the kernels read it. It is valid in `before_kernels`."""

    def casts(self) -> tuple[Sequence[str], Sequence[Tensor], Sequence[Tensor]]:
        """Returns the names, masters and 16-bit weights of the shards that no other rank casts too."""

    def has_step_hooks(self) -> bool:
        """Returns whether the script takes part in the update."""

    def loss_scale(self) -> Tensor:
        """Returns the factor on the gradients, which is 1 without loss scaling."""

    def unscaled_by(self) -> Tensor:
        """Returns the loss scale that the update divides by: one for all shards, or one for each."""

    def tensors(self) -> Mapping[str, Tensor]:
        """Returns the masters and moments on this rank, and the weights that do not follow from those."""

    def readable_state(self, on: torch.device | None = None) -> Mapping[str, Tensor]:
        """Returns all masters and moments, or those on one device, for reading only. It always works."""

    def counters(self) -> OptimizerCounters:
        """Returns a copy of the state that is not in `tensors`."""

    def set_counters(self, counters: OptimizerCounters) -> None:
        """Puts back what `counters` returned, and drops the moments that did not exist then."""

    def shards(self) -> Sequence[Shard]:
        """Returns this rank's part of each parameter's state, with the coefficients of the latest update."""

    def own_weights(self) -> Mapping[str, Tensor]:
        """Returns the weights that this rank writes for all replicas, or of which it has the only copy."""

    def gathered_weights(self) -> Sequence[GatheredWeights]:
        """Returns the weights that a sharded optimizer gathers after an update, or nothing."""

    def cast_again(self) -> None:
        """Writes this rank's part of the weights from its masters, and gathers nothing. All ranks call it."""

    def rewrite_weights(self) -> None:
        """Makes the model's weights from the masters again, as an update does. All ranks call it together."""

    def is_elementwise(self, name: str) -> bool:
        """Returns whether a part of this shard can be updated by itself."""

    def slice_of(self, name: str, start: int, length: int) -> Tree:
        """Returns a copy of all that the update of this part of a shard reads, repeated up to `length`."""

    def values_of(self, recording: Tree) -> Mapping[str, Tensor]:
        """Returns the master and the moments in what `slice_of` gave."""

    def update_slice(self, recording: Tree) -> Mapping[str, Tensor]:
        """Runs the production kernel on what `slice_of` gave, and returns the new master and moments."""


# The model.


class Cast(Enum):
    """What a module casts to FP8. A cast can turn a difference in the last place into one of a quarter."""

    OPERANDS = auto()
    """It casts its input and its output gradient as they come, so equal ones stay equal."""
    NORMED_INPUT = auto()
    """It casts its output gradient as it comes, but its input only after a norm, which rounds."""
    INTERMEDIATES = auto()
    """It casts what it has computed itself, in both passes."""


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """What is known about the kernels before any has run. Trace points are given by parts of their names."""

    drift: float
    """The largest distance between sketches that rounding explains, if no FP8 cast has amplified it."""
    casts: Mapping[str, Cast] = field(default_factory=dict)
    """The modules that compute in FP8, by their whole names."""
    unrepeatable: Mapping[str, str] = field(default_factory=dict)
    """The points that are known not to repeat bit for bit, each with the name of its kernel."""
    hidden_collectives: Sequence[str] = ()
    """The points that may have crossed ranks where `watching_collectives` does not see it."""
    routers: Sequence[str] = ()
    """The points on which tokens are routed. The least difference in one can change all that follows."""
    routed: Sequence[str] = ()
    """The points that exist only if the router sends tokens their way."""


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    is_static: bool
    at_floor: Callable[[], bool]
    """Returns whether the scale can go no lower."""


@dataclass(frozen=True, kw_only=True)
class ReplicatedWeights:
    """Weights that all ranks of a group must hold alike."""

    group: ProcessGroup
    tensors: Mapping[str, Tensor]
    """The weights, and any masters that are not sharded. They are valid between backward and update."""
    outlives_update: Callable[[str], bool]
    """Returns whether damage to the tensor of this name would survive the next update."""
    optimizer_state: Callable[[], Sequence[Tensor]]
    """Returns these weights' masters and moments, or nothing if the optimizer is sharded."""
    is_recomputed: bool = False
    """Whether each pass makes them anew, so that a repair has nothing to copy."""


class Linear(Protocol):
    """One rank's shard of a linear layer, which can be run alone.

    It runs the production kernels, on scratch weights and with no collective, and training does not notice.
    Any rank that holds the same layer can run any rank's operands.
    """

    module: nn.Module
    weight: Tensor
    """The weight, for its dtype and shape (outputs x inputs). Grouped experts give their first."""
    is_fp8: bool

    def operands(self, args: Sequence[Any], output_gradient: Tensor) -> Tree:
        """Returns all that `run` needs, weights and scales too, from a real call of `module`.

        A sequence shard is repeated to the gathered length, so that the kernels get their real shapes.
        """

    def run(self, operands: Tree) -> Mapping[str, Tensor]:
        """Returns `output`, `input_grad`, and `NAME.grad` for each weight. `operands` stay as they are."""

    def multiply(
        self, inputs: Tensor, weight: Tensor, output_gradient: Tensor, accumulated: float = 0.0
    ) -> Sequence[Tensor]:
        """Returns the output and both gradients of the bare matmuls: no norm, no bias, unit scales.

        A kernel that adds the weight gradient to a buffer finds `accumulated` in it.
        """


class Attention(Protocol):
    """One rank's heads of a layer's causal attention, on the real kernels with no dropout or collective."""

    dtype: torch.dtype
    heads: int
    groups: int
    """The number of heads of the keys and values."""
    features: int
    scale: float
    scales_once: bool
    """Whether the scores get all of `scale` before they are stored."""
    reach: int
    """The most keys that a query sees, its own included."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context_gradient: Tensor) -> Sequence[Tensor]:
        """Returns the context and the three gradients, each as sequence x batch x heads x features."""


class ModelAdapter(Protocol):
    """This rank's part of the model, for as long as training lasts. Names count layers over all stages."""

    device: torch.device
    layers: Mapping[str, nn.Module]
    parameters: Mapping[str, nn.Parameter]
    linears: Mapping[str, Linear]
    attentions: Mapping[str, Attention]
    """The attention of each layer that has one of this kind, by the layer's name."""
    token_shape: tuple[int, int]
    """The sequence length and the batch size of a microbatch, as a linear sees them."""
    kernels: Kernels
    warm_up_steps: int
    loss_scaling: LossScaling | None
    unseen: Capability
    """The capabilities that the model's options take away, for a check that can make do without one."""
    records_microbatch: bool
    """Whether even the first microbatch can be replayed only after the real pass, as in a pipeline."""
    infects_whole_mp_group: bool
    """Whether a NaN that one rank passes to its model-parallel group always comes back to that rank."""
    layers_span_replicas: bool
    """Whether a layer holds a collective over all replicas."""
    trains_buffers: bool
    """Whether any stage has `trained_buffers`."""

    @property
    def optimizer(self) -> OptimizerAdapter: ...

    @property
    def scratch_bytes(self) -> int:
        """The memory for the gradients of a microbatch that is replayed after the real pass."""

    @property
    def attention_only(self) -> "ModelAdapter":
        """The model with each layer's attention as its `layers`. Those use no collective of the experts."""

    def state(self, layer: nn.Module) -> Tree:
        """Returns a copy of what the layer's forward reads and changes: RNG states, buffers and scales."""

    def noting_scales(self, layer: nn.Module, notes: dict[str, Tree]) -> AbstractContextManager[None]:
        """Notes the FP8 scales that each backward in `layer` gets. They change even within a microbatch."""

    def portable(self, argument: Any) -> Tree:
        """Returns an argument of a layer in a form that lasts until the end of the step, and can be sent."""

    def replay_layer(self, layer: nn.Module, recording: Tree) -> None:
        """Runs a layer's forward and backward, unnoticed by training. All ranks that share it call this.

        The recording has `state`, `args`, `kwargs`, `scales` and, if there was a backward, `output_grad`.
        That of a later microbatch also has `accumulated`: for some weights, a start and the values that the
        gradient's buffer held from there on.
        """

    def take_changes_by_replays(self) -> dict[str, Tensor]:
        """Returns a flag on the device for each tensor that a self-test has watched since the last call.

        The first replay of each part is one. It watches the weights, and all else that it cannot put back.
        """

    def traced_modules(self, root: nn.Module) -> Mapping[str, nn.Module]:
        """Returns the modules whose outputs an audit of `root`, a layer or a model chunk, fingerprints."""

    def traced_parameters(self, root: nn.Module) -> Mapping[str, nn.Parameter]:
        """Returns the parameters whose gradients an audit of `root` fingerprints."""

    def produced_gradients(self, parameter: nn.Parameter, incoming: Tensor) -> Sequence[Tensor]:
        """Returns where a microbatch's gradient is, when a hook on `parameter` gets `incoming`."""

    def gradient_buffers(self, root: nn.Module) -> Mapping[str, Tensor]:
        """Returns the flat buffer of each parameter below `root` to which all microbatches add."""

    def watching_accumulation(
        self, root: nn.Module, observer: Callable[[str, nn.Parameter], None]
    ) -> AbstractContextManager[None]:
        """Gives `observer` each parameter below `root` whose gradient has just been added to `main_grad`.

        It leaves out those whose own kernel writes there, which `produced_gradients` shows.
        """

    def watching_collectives(self, observer: Callable[[Tensor, bool], None]) -> AbstractContextManager[None]:
        """Gives `observer` what this rank puts into each collective in a layer, and whether it is a sum."""

    def watching_recomputation(
        self, wrap: Callable[[str, str, Recomputed], Recomputed]
    ) -> AbstractContextManager[None]:
        """Has activation recomputation run what `wrap` returns, both times, in place of each function.

        `wrap` also gets the name of the function's module, and a name that is the same in all layers.
        """

    def weights(self) -> Sequence[ReplicatedWeights]:
        """Returns the dense weights and any experts' weights, in a list of the same length on all ranks."""

    def tied_weights(self) -> Sequence[tuple[ProcessGroup, Mapping[str, Tensor]]]:
        """Returns the weights that several ranks of one replica hold, under the same names on all of them.

        These are the copies on each tensor-parallel rank, and the embedding at both ends of a pipeline.
        """

    def largest_attention_logit(self) -> Tensor:
        """Returns the largest logit of this rank's latest pass, or zero unless Megatron tracks it."""

    def other_state(self) -> Sequence[ReplicatedWeights]:
        """Returns the trained buffers, FP8 weights' scales and transposes, and delayed scaling's state."""

    def trained_buffers(self) -> Mapping[str, Tensor]:
        """Returns the buffers that training changes alike on all replicas, such as the expert bias."""

    def constants(self) -> dict[str, str]:
        """Returns all else that ranks must share, as text by name: arguments, libraries and tables."""

    def gradients(self) -> Mapping[str, Tensor]:
        """Returns the accumulated gradient of each parameter."""

    def reduced_gradients(self) -> Sequence[Tensor]:
        """Returns the stretches of gradient that this rank's update will read."""

    def parked_gradients(self) -> AbstractContextManager[None]:
        """Keeps the step's gradients in host memory while replays inside use their buffer."""
