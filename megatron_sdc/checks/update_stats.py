"""How large the latest update was, and whether the masters moved as the moments say that they did."""

import torch
from torch import Tensor

from megatron_sdc.interfaces import OptimizerAdapter
from megatron_sdc.kernels import update_sums
from megatron_sdc.kernels.transfers import upload

# Of a tile's weights, what FP32 rounds away; and of its steps, what a fast division may be off by.
_ROUNDING, _DIVISION = 2**-21, 2**-12


class UpdateStats:
    """It keeps one sum for each tile of the masters, so it needs no copy of them."""

    def __init__(self, optimizer: OptimizerAdapter, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._before: Tensor | None = None
        self._after: Tensor | None = None
        self.strays = torch.zeros(1, device=device)
        """For each tile, how far its masters are from where the moments put them. Up to 1 is rounding."""
        self._excused: set[str] = set()
        """Shards that follow another formula."""

    def accept(self, *, is_stale: bool) -> None:
        """The masters as they are now are what the next update starts from."""
        if is_stale or self._before is None:
            shards = self._optimizer.shards()
            self._after = update_sums.tile_sums(shards) if shards else None
        self._before, self._after = self._before if self._after is None else self._after, None

    def forget(self) -> None:
        """The update was undone."""
        self._after = None

    def measure(self) -> Tensor:
        """For each slot: squared steps in units of the learning rate, the published squares, and a count."""
        totals = torch.zeros(self._optimizer.slots, 3, dtype=torch.float64, device=self._device)
        if self._before is None or not (shards := self._optimizer.shards()):
            return totals
        self._after = update_sums.tile_sums(shards)
        counts = update_sums.tile_counts(shards)
        owners = update_sums.tile_owners(tuple(counts), self._device)
        rows = [
            (*s.coefficients, s.slot, len(s.master), s.exp_avg is not None and s.name not in self._excused)
            for s in shards
        ]
        keep, rate, _, _, learning_rate, slot, size, is_compared = upload(
            rows, self._device, torch.float64
        ).t()
        before, after = self._before.double().t(), self._after.double().t()
        expected = keep[owners] * before[update_sums.WEIGHTS] - rate[owners] * after[update_sums.STEPS]
        steps = rate[owners] * (update_sums.TILE * after[update_sums.SQUARED_STEPS]).sqrt()
        room = _ROUNDING * before[update_sums.MAGNITUDES] + _DIVISION * steps + torch.finfo().smallest_normal
        strays = ((after[update_sums.WEIGHTS] - expected).abs() / room).nan_to_num(torch.inf)
        self.strays = strays.where(is_compared[owners] > 0, 0)
        squares = totals.new_zeros(len(shards), 2).index_add_(
            0, owners, after[update_sums.SQUARED_STEPS :].t()
        )
        unbias = (rate / learning_rate).nan_to_num(0)
        own = torch.stack([squares[:, 0] * unbias**2, squares[:, 1] * learning_rate**2, size], 1)
        return totals.index_add_(0, slot.long(), own)

    def excuse_strays(self) -> None:
        """The shards that stray now are no longer compared."""
        if shards := self._optimizer.shards():
            of_shards = self.strays.split(update_sums.tile_counts(shards))
            self._excused |= {
                shard.name for shard, own in zip(shards, of_shards, strict=True) if own.amax() > 1
            }

    def is_finite(self) -> Tensor:
        """After an update: a boolean scalar on the device. It reads the shards only if `measure` has not."""
        sums = self._sums()
        return (
            torch.ones((), dtype=torch.bool, device=self._device) if sums is None else sums.isfinite().all()
        )

    def first_non_finite_place(self) -> tuple[str, int] | None:
        sums = self._sums()
        if sums is None or sums.isfinite().all():
            return None
        return self._place_of(int((~sums.isfinite()).any(1).nonzero()[0]))

    def own_size(self) -> float:
        """Of this rank's part of the latest update."""
        return 0.0 if self._after is None else float(self._after[:, update_sums.SQUARED_STEPS].double().sum())

    def worst_place(self) -> tuple[str, int] | None:
        """The shard and the first element of the tile that strays most, if any does."""
        tile = int(self.strays.argmax())
        return self._place_of(tile) if self.strays[tile] > 1 else None

    def _sums(self) -> Tensor | None:
        if self._after is not None:
            return self._after
        shards = self._optimizer.shards()
        return update_sums.tile_sums(shards) if shards else None

    def _place_of(self, tile: int) -> tuple[str, int] | None:
        shards = self._optimizer.shards()
        for shard, count in zip(shards, update_sums.tile_counts(shards), strict=True):
            if tile < count:
                return shard.name, tile * update_sums.TILE
            tile -= count
        return None
