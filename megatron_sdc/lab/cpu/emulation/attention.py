"""Attention for context parallelism and packed sequences, which Megatron's own module refuses."""

import copy
import itertools
import types
from typing import Any

import torch
from megatron.core import parallel_state, utils
from megatron.core.datasets import data_schedule
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import transformer_config
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_sdc.lab.cpu import engine
from megatron_sdc.mcore.compat import is_packed_run

# The version of Transformer Engine that the packing scheduler asks for, on account of its attention.
_PACKING_VERSION = "2.9.0"


def positions_on_rank(boundaries: Tensor, tokens: int, ranks: int, rank: int) -> Tensor:
    """Returns the positions of a rank's tokens in the whole sequence.

    Each document is cut into 2 * ranks chunks, and rank n holds the n-th from either end.
    """
    if ranks == 1:
        return torch.arange(tokens, device=boundaries.device)
    chunks = []
    for start, end in itertools.pairwise([*boundaries.tolist(), tokens]):
        document = torch.arange(start, end, device=boundaries.device).view(
            2 * ranks, (end - start) // (2 * ranks)
        )
        chunks += [document[rank], document[-1 - rank]]
    return torch.cat(chunks)


def _boundaries(packing: Any) -> Tensor:
    """Returns where documents start. Their padding comes last, where causality hides it."""
    if packing is None:
        return torch.tensor([0])
    padded: Tensor | None = packing.cu_seqlens_q_padded
    return packing.cu_seqlens_q if padded is None else padded


class GatheringAttention(DotProductAttention):  # type: ignore[misc]
    """Gathers every rank's keys and values, and leaves the arithmetic and the dropout to Megatron.

    Like Transformer Engine's causal attention, it ignores the mask that the loader made. Evidence
    bundles hold the name of this class.
    """

    emulates_context_parallelism = True
    """The marker by which the model adapter finds this attention, since it does not import the lab."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        unsliced = copy.copy(config)
        unsliced.context_parallel_size = 1
        super().__init__(unsliced, *args, **kwargs)
        self.config = config
        if self.attn_mask_type != AttnMaskType.causal:
            raise ValueError("--cpu has only causal attention for context parallelism and packed sequences")
        # The softmax would lay its window over the keys in the order in which they were gathered.
        self.window = self.scale_mask_softmax.window_size
        self.scale_mask_softmax.window_size = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        is_packed = packed_seq_params is not None
        if is_packed:
            query, key, value = (tensor.unsqueeze(1) for tensor in (query, key, value))
        group = getattr(packed_seq_params, "cp_group", None) or self.pg_collection.cp
        key, value = (gather_from_sequence_parallel_region(tensor, group=group) for tensor in (key, value))
        mask = self._mask(_boundaries(packed_seq_params), len(key), group)
        context: Tensor = super().forward(query, key, value, mask, attn_mask_type, attention_bias)
        return context.squeeze(1) if is_packed else context

    def _mask(self, boundaries: Tensor, tokens: int, group: ProcessGroup) -> Tensor:
        """Returns a mask that is True where one of this rank's queries may not see a gathered key."""
        by_rank = [positions_on_rank(boundaries, tokens, group.size(), rank) for rank in range(group.size())]
        queries = by_rank[group.rank()].unsqueeze(1)
        keys = torch.cat(by_rank)
        earliest = boundaries[torch.searchsorted(boundaries, queries, right=True) - 1]
        if self.window is not None and self.window[0] >= 0:
            earliest = earliest.maximum(queries - self.window[0])
        return torch.logical_or(keys < earliest, keys > queries)[None, None]


def _core_attention(provider: Any) -> Any:
    is_split = parallel_state.is_initialized() and parallel_state.get_context_parallel_world_size() > 1
    return GatheringAttention if is_split or is_packed_run() else DotProductAttention


def enable() -> None:
    """Makes Megatron's local layers use this attention where they need it. CPU mode calls it once."""
    LocalSpecProvider.core_attention = _core_attention
    if engine.is_loaded():
        return
    utils.tex = data_schedule.tex = types.SimpleNamespace(thd_get_partitioned_indices=positions_on_rank)
    has_version = transformer_config.is_te_min_version
    transformer_config.is_te_min_version = lambda version, *args, **kwargs: (
        version == _PACKING_VERSION or has_version(version, *args, **kwargs)
    )
