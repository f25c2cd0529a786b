"""The optimizer adapter under Megatron-FSDP, whose masters and moments are distributed tensors."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_sdc.mcore.data_parallel import data_parallel_of
from megatron_sdc.mcore.data_parallel.base import LOCAL, local
from megatron_sdc.mcore.data_parallel.fsdp import FSDP
from megatron_sdc.mcore.optimizers.algorithm import Algorithm
from megatron_sdc.mcore.optimizers.base import MegatronOptimizer
from megatron_sdc.mcore.optimizers.state_reader import Entry, StateReader
from megatron_sdc.mcore.patch import patched


def optimizer_of(optimizer: Any, chunks: Sequence[Any], args: Any) -> MegatronOptimizer:
    """Returns the adapter for the optimizer of these model chunks."""
    kind = FSDPOptimizer if isinstance(data_parallel_of(chunks), FSDP) else MegatronOptimizer
    return kind(optimizer, chunks, args)


class _LocalReader(StateReader):
    """Gives this rank's part of each distributed tensor."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        super().__init__(entries)
        self.masters = [local(master).detach() for master in self.masters]

    def _read(self) -> tuple[Any, list[Any]]:
        order, values = super()._read()
        return order, [*map(getattr, values, itertools.repeat(LOCAL), values)]


class FSDPOptimizer(MegatronOptimizer):
    """Each rank updates its shard of each master, and casts that into its shard of the weights."""

    _data_parallel: FSDP

    def __init__(self, optimizer: Any, chunks: Sequence[Any], args: Any) -> None:
        super().__init__(optimizer, chunks, args)
        self._state = _LocalReader(self._entries)
        self._masters = [entry.master for entry in self._entries.values()]
        # So far this counts whole tensors, where the weights that are kept count as shards.
        kept = sum(weights.nbytes for weights in self._kept_weights.values())
        self.state_bytes = kept + sum(
            master.numel() * entry.algorithm.bytes_for_each_parameter(args)
            for master, entry in zip(self._state.masters, self._entries.values(), strict=True)
        )
        is_decoupled = chunks[0].ddp_config.megatron_fsdp_use_decoupled_grad
        self._gradient_of = operator.attrgetter(f"{'decoupled_grad' if is_decoupled else 'grad'}.{LOCAL}")

    def model_gradients(self) -> Sequence[Tensor]:
        # The sums over tensor ranks and stages change only the copies that FSDP has made for the optimizer.
        has_later_sums = self._groups.tp.size() > 1 or self._groups.pp.size() > 1
        return self.master_gradients() if has_later_sums else self._model_gradients

    def master_gradients(self) -> Sequence[Tensor]:
        return [*map(self._gradient_of, self._masters)]

    def own_weights(self) -> Mapping[str, Tensor]:
        return self._weight_shards

    @functools.cached_property
    def _weight_shards(self) -> dict[str, Tensor]:
        return self._data_parallel.weight_shards(
            {n: p for n, p in self._parameters.items() if p.requires_grad}
        )

    @functools.cached_property
    def _model_gradients(self) -> list[Tensor]:
        return [self._data_parallel.gradient_shard(self._parameters[name]) for name in self._entries]

    @functools.cached_property
    def _casts(self) -> tuple[list[str], list[Tensor], list[Tensor]]:
        masters, weights = dict(zip(self._entries, self._state.masters, strict=True)), self._weight_shards
        names = [name for name in masters if weights[name].dtype not in (masters[name].dtype, torch.uint8)]
        return names, [masters[name] for name in names], [weights[name] for name in names]

    def _find_entries(self, configured: Algorithm) -> dict[str, Entry]:
        masters = {name: self._data_parallel.master_of(p) for name, p in self._parameters.items()}
        with patched(self, _parameters={name: m for name, m in masters.items() if local(m).numel()}):
            return super()._find_entries(configured)
