"""A model chunk's place in the job. Megatron's own classes hold it, but a script's class need not."""

from collections.abc import Sequence
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn
from torch.distributed import ProcessGroup


def groups_of(chunk: nn.Module) -> Any:
    """Returns the process groups of an unwrapped chunk, or else Megatron's global ones."""
    return getattr(chunk, "pg_collection", None) or ProcessGroupCollection.use_mpu_process_groups()


def has_loss(chunk: nn.Module) -> bool:
    """Returns whether the chunk is the pipeline's last."""
    if hasattr(chunk, "post_process"):
        return bool(chunk.post_process)
    stages = groups_of(chunk).pp
    later_chunks = (getattr(chunk.config, "virtual_pipeline_model_parallel_size", None) or 1) - 1
    return bool(stages.rank() == stages.size() - 1 and (getattr(chunk, "vp_stage", 0) or 0) == later_chunks)


def shares_embedding(chunk: Any) -> bool:
    """Returns whether a later stage has a copy of the embedding, for its head or multi-token prediction."""
    has_copy = getattr(chunk, "share_embeddings_and_output_weights", False) or chunk.config.mtp_num_layers
    return bool(has_copy and chunk.config.pipeline_model_parallel_size > 1)


def shared_embedding(chunks: Sequence[Any], groups: Any) -> Tensor | None:
    """Returns this rank's copy, if Megatron sums its gradient over the group `embd`."""
    chunk = chunks[-1 if groups.pp.rank() else 0]
    if not (shares_embedding(chunk) and isinstance(getattr(groups, "embd", None), ProcessGroup)):
        return None
    weight: Tensor | None = chunk.shared_embedding_or_output_weight()
    return weight
