"""What an audit has learned about results that healthy devices do not repeat. The same on all ranks."""

from collections import defaultdict
from collections.abc import Mapping

from megatron_sdc.interfaces import Kernels

MARGIN = 4
"""A tolerance is this many times the distance seen between healthy runs."""
MOST_GROWTH = 16
"""How far beyond the usual drift a rounding difference may grow on its way through the model."""


class Tolerances:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.noisy: set[str] = set()
        """Taps that do not repeat. What is computed after one may depend on it, and is sketched too."""
        self.uncomparable: set[str] = set()
        """Taps that vary too much for any tolerance. The audit ends at the first."""
        self.tolerant_ranks: set[int] = set()
        """Healthy ranks that round in their own way. All of their taps are compared with a tolerance."""
        self.unsteady: dict[str, set[int]] = defaultdict(set)
        """For a tap that may be noisy only now and then, the ranks that have failed to repeat it."""
        self._tolerances: dict[str, float] = {}
        self._widest = max(1.0, MOST_GROWTH * kernels.drift)

    def is_noisy(self, point: str) -> bool:
        return point in self.noisy or any(part in point for part in self.kernels.unrepeatable)

    def is_router(self, point: str) -> bool:
        return point.endswith(tuple(self.kernels.routers))

    def is_routers_backward(self, point: str) -> bool:
        modules = (router.removesuffix("output") for router in self.kernels.routers)
        return "grad" in point and any(module in point for module in modules)

    def is_exact(self) -> bool:
        return not (self.noisy or self.uncomparable or self.tolerant_ranks or self.kernels.unrepeatable)

    def tolerance(self, point: str) -> float:
        return self._tolerances.get(point, self.kernels.drift)

    def widen(self, healthy_distances: Mapping[str, float]) -> bool:
        """True if any tolerance has grown."""
        wider = {
            point: MARGIN * d for point, d in healthy_distances.items() if MARGIN * d > self.tolerance(point)
        }
        self._tolerances |= wider
        self.uncomparable |= {point for point, tolerance in wider.items() if tolerance > self._widest}
        return bool(wider)

    def widen_for_a_few(self, distances: Mapping[str, float]) -> None:
        """What only some devices do must not end the audit at a tap."""
        self.widen({point: min(distance, self._widest / MARGIN) for point, distance in distances.items()})
