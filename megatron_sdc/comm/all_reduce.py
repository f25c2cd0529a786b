"""All that the ranks must agree on at one point of a step, in one sum over the job and one wait for it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_sdc.comm.group import Group
from megatron_sdc.kernels.transfers import upload


class FusedAllReduce:
    """All ranks add as many values, in the same order."""

    def __init__(self, world: Group) -> None:
        self._world = world
        self._values: list[Tensor] = []
        self._totals: Sequence[Tensor] = ()

    def add(self, values: Tensor | Sequence[float]) -> int:
        """Returns the number under which their totals will be found."""
        if not isinstance(values, Tensor):
            values = upload(values, self._world.device, torch.float64)
        self._values.append(values)
        return len(self._values) - 1

    def count(self) -> None:
        if self._values:
            own = torch.cat([values.reshape(-1).double() for values in self._values])
            self._totals = self._world.total_on_host(own).split([values.numel() for values in self._values])

    def __getitem__(self, number: int) -> Tensor:
        """On the host, in FP64."""
        return self._totals[number].view(self._values[number].shape)


def cancelling(digest: Tensor, group: ProcessGroup, kinds: int = 1) -> Tensor:
    """Four whole numbers whose totals are zero if the group's ranks have the same 64-bit digest.

    Unequal digests cancel as rarely as two collide. So any number of groups can share the four places.
    With several `kinds`, only ranks that are a multiple of that apart need to be equal.
    """
    factor = 1 - group.size() // kinds if group.rank() < kinds else 1
    return digest.reshape(1).view(torch.int16).double() * factor


class PiggybackedValues:
    def __init__(self, world: Group, source: Callable[[], Sequence[float]] = tuple) -> None:
        self._world = world
        self.source = source
        """As many numbers on every rank. Each is zero on all ranks but one."""
        self._ride: tuple[FusedAllReduce, int] | None = None

    def join(self, tally: FusedAllReduce) -> FusedAllReduce:
        self._ride = tally, tally.add(self.source())
        return tally

    def read(self) -> list[float]:
        """As of the latest tally. If there has been none since the last call, all ranks hold one now."""
        if self._ride is None:
            self.join(FusedAllReduce(self._world)).count()
        assert self._ride is not None
        (tally, number), self._ride = self._ride, None
        return tally[number].tolist()
