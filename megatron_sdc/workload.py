"""What the plan of checks is made from: the size of a step, and what the job lets a check do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto


class Capability(Flag):
    """Something that a check may need of a job, and that a feature of Megatron may take away."""

    RERUN_STEP = auto()
    """A pass can be run again and leave no trace, so that work can be replayed and a step recomputed."""
    MODULE_HOOKS = auto()
    """Hooks on modules see each layer at work in the real pass."""
    LAYER_CALLS = auto()
    """Python calls each layer as a whole in the real pass, if only to start its graphs."""
    STAGE_BOUNDARIES = auto()
    """Each microbatch can be seen as it enters and leaves a pipeline stage."""
    GRAD_BUCKETS = auto()
    """Gradients can be seen before and after their reduction."""
    REPLICATED_WEIGHTS = auto()
    """Replicas hold whole copies of the weights between the backward pass and the update."""
    OPTIMIZER_STATE = auto()
    """The optimizer's masters and moments can be fingerprinted and restored."""
    RESCUE = auto()
    """A checkpoint of an earlier step can be written."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The size and shape of a step, on a rank of the stage with the most layers."""

    microbatches: int
    tokens: int
    parameters: float
    """The number of parameters that a token meets on this rank."""
    is_on_cpu: bool = False
    layers: int
    head_in_layers: float
    """The arithmetic of the output layer, as a multiple of one layer's."""
    weight_bytes: float
    """The bytes for each parameter that every replica must hold alike."""
    gradient_bytes: float
    """The bytes of gradient for each parameter before the reduction, plus those kept after it."""
    reduced_bytes: float = 0.0
    """The bytes of gradient for each parameter that are kept after the reduction."""
    state_bytes: float = 0.0
    """The bytes of masters and moments for each parameter, on this rank."""
    snapshot_bytes: int = 0
    """The bytes of all masters and moments, on the rank that has most."""
    recomputed_bytes: float = 0.0
    """The bytes of output for each parameter that a step's activation recomputation computes again."""
    boundary_bytes: float = 0.0
    """The bytes for each parameter that a step sends to and receives from other pipeline stages."""
    stages: int = 1
    """The number of pipeline stages."""
    mp_group_size: int = 1
    """The number of ranks that run one replica's stage together, by tensor, context or expert parallelism."""
    weight_copies: int = 0
    """The number of ranks that hold the same dense weights, if that is more than there are replicas."""
    attention_replicas: int = 0
    """The number of replicas of attention, if it needs its own peers because the experts have too few."""
    has_tied_weights: bool = False
    host_bytes: int | None = None
    """The memory that the hosts can spare for each rank, if that is known."""
    has_sole_casts: bool = False
    """Whether a rank casts masters to 16-bit weights that no other rank casts too."""
    has_own_casts: bool = False
    """Whether each replica casts its weights to FP8 with scales of its own, and keeps that for the step."""
    unsupported: Mapping[Capability, str] = field(default_factory=dict)
    """Each capability that the job lacks, with the reason as a clause."""
    blind_spots: Sequence[str] = ()
    """The blind spots that only the adapter knows of, as sentences."""
