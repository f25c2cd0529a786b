"""How large the latest update was, and whether the masters moved as the moments say that they did."""

import numpy as np
import torch
from torch import Tensor

from megatron_sdc.interfaces import OptimizerAdapter
from megatron_sdc.kernels import update_sums
from megatron_sdc.kernels.shards import Shards
from megatron_sdc.kernels.transfers import upload

# FP32 rounds away this share of a tile's weights.
_ROUNDING = 2**-21
# A fast division may be off by this share of a tile's steps.
_DIVISION = 2**-12
# Moments that are stored in 16 bits are rounded after the update has used them.
_SHORT_MOMENTS = 2**-7

type Place = tuple[str, int]
"""The name of a shard, and the index of an element in it."""


class UpdateStats:
    """Measures updates from a few sums for each tile of the masters, so it needs no copy of them."""

    def __init__(self, optimizer: OptimizerAdapter, device: torch.device) -> None:
        self._optimizer = optimizer
        self._device = device
        self.is_tracking = False
        """Whether a check calls `measure`, which needs the sums of each committed state."""
        self._before: Tensor | None = None
        self._after: Tensor | None = None
        self.residuals = torch.zeros(1, device=device)
        """For each tile, how far its masters are from where the moments put them. Up to 1 is rounding."""
        self._excused: set[str] = set()
        """The shards that follow another formula."""

    def commit(self, *, is_stale: bool) -> None:
        """Takes the masters as they are now for the start of the next update."""
        if not self.is_tracking:
            return
        if is_stale or self._before is None:
            self._after = self._read_sums()
        if self._after is not None:
            self._before, self._after = self._after, None

    def forget(self) -> None:
        """Drops the sums of an update that was undone."""
        self._after = None

    def measure(self) -> Tensor:
        """Reads the update that has just been written, and sets `residuals`.

        Returns a row for each slot: the squared steps in units of the learning rate, the squares that the
        published rule uses, and the count of elements.
        """
        totals = torch.zeros(self._optimizer.slots, 3, dtype=torch.float64, device=self._device)
        if self._before is None or not (shards := self._shards()):
            return totals
        self._after = update_sums.tile_sums(shards)
        owners = update_sums.tile_owners(shards)
        keep, rate, learning_rate = map(shards.coefficient, ("keep", "rate", "learning_rate"))
        with np.errstate(all="ignore"):
            unbias = np.nan_to_num(rate / learning_rate)
        is_skipped = (shards.address_table[:, 1] == 0) | [*map(self._excused.__contains__, shards.names)]
        reach = learning_rate * shards.coefficient("reach")
        rows = keep, rate, is_skipped, reach, unbias**2, learning_rate**2, shards.lengths, shards.slots
        columns = upload(np.stack(rows), self._device)
        keep_of_tile, rate_of_tile, skips_tile, reach_of_tile = columns[:4].index_select(1, owners)
        before, after = self._before.double().unbind(1), self._after.double()
        weights, _, steps, squared_steps, _ = after.unbind(1)
        expected = keep_of_tile * before[update_sums.WEIGHTS] - rate_of_tile * steps
        steps = rate_of_tile * (update_sums.TILE * squared_steps).sqrt()
        tolerance = _ROUNDING * before[update_sums.MAGNITUDES] + torch.finfo().smallest_normal
        tolerance += (_DIVISION if shards.is_fp32 else _SHORT_MOMENTS) * steps + reach_of_tile
        residuals = ((weights - expected).abs() / tolerance).nan_to_num(torch.inf)
        self.residuals = residuals.masked_fill(skips_tile.bool(), 0)
        squares = totals.new_zeros(len(shards), 2).index_add_(
            0, owners, after[:, update_sums.SQUARED_STEPS :]
        )
        own = columns[4:7].t()
        own[:, :2].mul_(squares)
        return totals.index_add_(0, columns[7].long(), own)

    def excuse_residuals(self) -> None:
        """Stops comparing the shards whose residuals are too large now."""
        if shards := self._shards():
            of_shards = self.residuals.split(update_sums.tile_counts(shards).tolist())
            self._excused |= {s.name for s, own in zip(shards, of_shards, strict=True) if own.amax() > 1}

    def is_finite(self) -> Tensor:
        """Returns a boolean scalar on the device. It reads masters and moments only if `measure` has not."""
        sums = self._latest_sums()
        if sums is None:
            return torch.ones((), dtype=torch.bool, device=self._device)
        return sums.isfinite().all()

    def first_non_finite_place(self) -> Place | None:
        sums = self._latest_sums()
        if sums is None or sums.isfinite().all():
            return None
        return self._place_of(int((~sums.isfinite()).any(1).nonzero()[0]))

    def own_size(self) -> float:
        """Returns the sum of squared steps in this rank's part of the latest update."""
        return 0.0 if self._after is None else float(self._after[:, update_sums.SQUARED_STEPS].double().sum())

    def worst_place(self) -> Place | None:
        """Returns the start of the tile with the largest residual, if that is more than rounding."""
        tile = int(self.residuals.argmax())
        return self._place_of(tile) if self.residuals[tile] > 1 else None

    def _shards(self) -> Shards:
        return Shards.of(self._optimizer.shards())

    def _latest_sums(self) -> Tensor | None:
        return self._read_sums() if self._after is None else self._after

    def _read_sums(self) -> Tensor | None:
        shards = self._optimizer.shards()
        return update_sums.tile_sums(shards) if shards else None

    def _place_of(self, tile: int) -> Place | None:
        shards = self._shards()
        for name, count in zip(shards.names, update_sums.tile_counts(shards).tolist(), strict=True):
            if tile < count:
                return name, tile * update_sums.TILE
            tile -= count
        return None
