"""What an audit has learned about tensors that healthy devices do not reproduce bit for bit.

A trace point is compared by its fingerprint unless it is "noisy": it comes from a nondeterministic kernel, or
after one in the pass. A noisy point is compared by the distance between its sketches, within a tolerance.

In FP8, a rounding difference that passes through a cast is "amplified". A point has one tolerance for such
differences and one for all others, so distances and tolerances go by a key that tells the two apart.
"""

from collections import defaultdict
from collections.abc import Mapping

from megatron_sdc.interfaces import Kernels

MARGIN = 4
"""A tolerance is this many times the distance seen between healthy runs, as later batches may show more."""
MAX_GROWTH = 16
"""A rounding difference may grow to this many times the kernels' drift on its way through the model."""
FP8_DRIFT = 2**-2
"""A rounding difference now and then moves an FP8 operand to its neighbour, which is up to a quarter away."""
EXCURSION_STEPS = 300
"""For so many steps a tolerance covers an excursion: a small excess on few devices, which may be a fault."""
_AMPLIFIED = " (amplified)"


def key_of(point: str, *, is_amplified: bool) -> str:
    """Returns the key of a distance or a tolerance at this point."""
    return point + _AMPLIFIED if is_amplified else point


def point_of(key: str) -> str:
    """Reverses `key_of`."""
    return key.removesuffix(_AMPLIFIED)


class Tolerances:
    """One audit's tolerances, by the name of the trace point. They are the same on all ranks.

    A tolerance starts at the drift, which is what rounding explains, and it shrinks only after an excursion.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.noisy: set[str] = set()
        """The points that were found to be nondeterministic, besides those that are known to be."""
        self.uncomparable: set[str] = set()
        """The points that vary too much for any useful tolerance. A trace ends at the first of them."""
        self.tolerant_ranks: set[int] = set()
        """Healthy ranks that round in their own way. All of their points are compared with a tolerance."""
        self.nondeterministic_ranks: dict[str, set[int]] = defaultdict(set)
        """For each point that may be nondeterministic only rarely, the ranks that failed to repeat it."""
        self._learned: dict[str, float] = {}
        self._excursions: dict[str, float] = {}
        self._steps_since_excursion = 0

    def is_noisy(self, point: str) -> bool:
        """Returns whether the point's own kernel is known, or has been found, to be nondeterministic."""
        return point in self.noisy or any(part in point for part in self.kernels.unrepeatable)

    def is_router(self, point: str) -> bool:
        """Returns whether the point is a router's output, where any difference may reroute tokens."""
        # Activation recomputation runs a router again, and that point has a number.
        return point.partition("#")[0].endswith(tuple(self.kernels.routers))

    def is_router_gradient(self, point: str) -> bool:
        """Returns whether the point is one of a router's gradients."""
        modules = (router.removesuffix("output") for router in self.kernels.routers)
        return "grad" in point and any(module in point for module in modules)

    def is_exact(self) -> bool:
        """Returns whether all points are compared bit for bit, on all ranks."""
        return not (self.noisy or self.uncomparable or self.tolerant_ranks or self.kernels.unrepeatable)

    def drift(self, key: str) -> float:
        """Returns the largest distance that rounding explains."""
        return FP8_DRIFT if key.endswith(_AMPLIFIED) else self.kernels.drift

    def tolerance(self, key: str) -> float:
        """Returns the largest distance that is no mismatch."""
        return max(self._lasting_tolerance(key), self._excursions.get(key, 0))

    def widen(self, healthy_distances: Mapping[str, float]) -> bool:
        """Raises tolerances to cover distances that most devices show. Returns whether any has grown.

        A point whose tolerance grows too large becomes uncomparable.
        """
        has_grown = False
        for key, distance in healthy_distances.items():
            needed = MARGIN * distance
            if needed > self._lasting_tolerance(key):
                self._learned[key] = needed
                has_grown = True
                if needed > self._max_tolerance(key):
                    self.uncomparable.add(point_of(key))
        return has_grown

    def widen_capped(self, distances: Mapping[str, float]) -> None:
        """Raises tolerances for distances that only some devices show, but makes no point uncomparable."""
        self.widen({key: min(gap, self._max_tolerance(key) / MARGIN) for key, gap in distances.items()})

    def allow_excursion(self, distances: Mapping[str, float]) -> None:
        """Raises tolerances until `EXCURSION_STEPS` after the first call, so that faults do not add up."""
        for key, gap in distances.items():
            self._excursions[key] = max(min(MARGIN * gap, self._max_tolerance(key)), self.tolerance(key))

    def end_step(self) -> None:
        self._steps_since_excursion += bool(self._excursions)
        if self._steps_since_excursion >= EXCURSION_STEPS:
            self._excursions, self._steps_since_excursion = {}, 0

    def _lasting_tolerance(self, key: str) -> float:
        return self._learned.get(key) or self.drift(key)

    def _max_tolerance(self, key: str) -> float:
        # At a distance of 1, a difference is about as large as the values themselves.
        return max(1.0, MAX_GROWTH * self.drift(key))
