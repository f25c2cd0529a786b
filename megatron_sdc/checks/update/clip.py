"""The `clip` check: the optimizer must get the reduced gradients, unscaled and clipped by their true norm."""

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, CheckContext, Contribution, Planning
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.update.local import LocalCheck
from megatron_sdc.interfaces import NormCall
from megatron_sdc.kernels import update_sums
from megatron_sdc.kernels.shards import Shards
from megatron_sdc.kernels.transfers import upload
from megatron_sdc.verdict import state_rules
from megatron_sdc.verdict.types import Resolution
from megatron_sdc.workload import Capability, Workload

# Two sums of the same squares, in other orders, may be this share apart.
_ROUNDING_OF_SQUARES = 2**-7
# FP32 rounds away this share of a tile's magnitudes, in the scaling and in our sums.
_ROUNDING_OF_TILES = 2**-18
_UNDERFLOW = update_sums.TILE * torch.finfo().smallest_normal
# Megatron adds this to the norm that it divides by.
_CLIP_EPSILON = 1e-6
_DTYPE = operator.attrgetter("dtype")
_PLACES = ("unscaled gradient", "gradient norm", "clipped gradient")


class ClipCheck(LocalCheck):
    """Sums each tile of the gradients before and after Megatron scales them, and takes their norm again."""

    name = "clip"
    purpose = "the optimizer must get the reduced gradients, unscaled and clipped by their true norm"
    work = "the unscale, norm and clip"
    other_way = "most ranks scale or clip their gradients in a way of their own"

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self._calls: list[NormCall] = []
        self._rounding = _ROUNDING_OF_TILES
        self._squares: list[Tensor] = []
        self._before: Tensor | None = None
        self._after: Tensor | None = None

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(3 * workload.reduced_bytes, workload)

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterator[str]:
        if not intervals[cls.name]:
            yield "The unscale, norm and clip of the gradients are not checked."
        elif Capability.OPTIMIZER_STATE in planning.workload.unsupported:
            yield "The gradient norm is checked, but not the unscale and the clip."

    def before_forward(self, attempt: Attempt) -> None:
        attempt.observers.whole_update.append(self._watching())

    def before_update(self, attempt: Attempt) -> None:
        if self._before is not None:
            with self.failing_softly():
                gradients = self.model.optimizer.master_gradients()
                self._rounding = max(
                    _ROUNDING_OF_TILES, *(torch.finfo(t).eps for t in {*map(_DTYPE, gradients)})
                )
                self._after = update_sums.plain_sums(gradients)

    def after_update(self, attempt: Attempt) -> Contribution:
        assert attempt.facts.update
        self._flags = torch.zeros(len(_PLACES), dtype=torch.bool, device=self.model.device)
        squares = torch.zeros(2, dtype=torch.float64, device=self.model.device)
        with self.failing_softly():
            if self._calls:
                squares = self._compare_norms()
            if self._before is not None and self._after is not None:
                self._compare_tiles(self._before, self._after, attempt.facts.update.gradient_norm)

        def evaluate(totals: Tensor) -> bool:
            ranks, own, received = totals.tolist()
            return bool(ranks) or abs(own - received) > _ROUNDING_OF_SQUARES * own + _UNDERFLOW

        return Contribution(torch.cat([self._flags.any().double().view(1), squares]), evaluate)

    def first_wrong(self) -> str | None:
        return next((place for place, flag in zip(_PLACES, self._flags.tolist(), strict=True) if flag), None)

    def attribute_without_rank(self, attempt: Attempt) -> Resolution:
        if not self.last_passes:
            self.switch_off(attempt.step, "the ranks' squares do not add up to Megatron's norm")
            return Resolution()
        return Resolution([state_rules.attribute_damaged_norm(self.name)])

    def release(self) -> None:
        self._calls, self._squares, self._before, self._after = [], [], None, None

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        optimizer = self.model.optimizer
        with self.failing_softly():
            if gradients := optimizer.model_gradients():
                sums, scales = update_sums.plain_sums(gradients), optimizer.unscaled_by()
                if scales.numel() > 1:
                    scales = scales[update_sums.tile_owners(Shards.of(optimizer.shards()))]
                self._before = sums / scales.view(-1, 1)
        with optimizer.watching_norms(self._on_norm):
            yield

    def _on_norm(self, gradients: Sequence[Tensor], call: NormCall) -> None:
        with self.failing_softly():
            squares = torch.zeros((), dtype=torch.float64, device=self.model.device)
            if gradients:
                norms = torch._foreach_norm(list(gradients), 2, dtype=torch.float32)
                squares = torch.stack(norms).double().square().sum()
            self._squares.append(squares)
            self._calls.append(call)

    def _compare_norms(self) -> Tensor:
        """Flags a wrong term of this rank. Returns two sums of squares whose totals must be equal."""
        own = torch.stack(self._squares)
        sent = torch.stack([call.term.reshape(()) for call in self._calls])
        received = torch.stack([self._on_device(call.norm) ** 2 / call.ranks for call in self._calls])
        is_close = (sent - own).abs() <= _ROUNDING_OF_SQUARES * own + _UNDERFLOW
        self._flags[1] = (own.isfinite() & ~is_close).any()
        if self._before is not None:
            # The clip spreads a NaN to all ranks, so only this tells where it has come from.
            self._flags[0] = self._before[:, 1].square().sum().isfinite() & ~own.isfinite().all()
        return torch.stack([own.sum(), received.sum()])

    def _compare_tiles(self, before: Tensor, after: Tensor, norm: Tensor | float | None) -> None:
        if (limit := self.model.optimizer.clip_limit) is None:
            return
        if limit > 0 and norm is not None:
            before = before * (limit / (self._on_device(norm) + _CLIP_EPSILON)).clamp_max(1).float()
        tolerance = self._rounding * before[:, 1:] + _UNDERFLOW
        is_close = ((after - before).abs() <= tolerance).all()
        # A norm that is not finite is a finding of its own, and may be another rank's doing.
        is_known = before.isfinite().all() & self._on_device(0 if norm is None else norm).isfinite()
        self._flags[2] = is_known & ~is_close

    def _on_device(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor) and value.device == self.model.device:
            return value.double().reshape(())
        return upload(float(value), self.model.device, torch.float64)
