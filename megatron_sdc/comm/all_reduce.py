"""One SUM all-reduce over the job that carries all that the ranks must agree on at one point of a step.

Each collective whose result the CPU reads makes it wait for the device. So the checks hold none of their own
on a healthy step. They add flags, or sums that must come to zero, to this one.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_sdc.comm.group import Group
from megatron_sdc.kernels.transfers import upload


class FusedAllReduce:
    """Collects several small tensors, and sums them over all ranks in one all-reduce.

    Every rank adds the same number of values in the same order, and then runs the all-reduce once.
    Indexing the object then gives each tensor's totals.
    """

    def __init__(self, world: Group) -> None:
        self._world = world
        self._contributions: list[Tensor] = []
        self._totals: Sequence[Tensor] = ()

    def add(self, values: Tensor | Sequence[float]) -> int:
        """Adds this rank's values without communicating. Returns the index at which their totals will be."""
        if not isinstance(values, Tensor):
            values = upload(values, self._world.device, torch.float64)
        self._contributions.append(values)
        return len(self._contributions) - 1

    def run(self) -> None:
        """Runs the all-reduce, if anything was added, and waits for it. All ranks call it together."""
        if self._contributions:
            flat = torch.cat([values.reshape(-1).double() for values in self._contributions])
            sizes = [values.numel() for values in self._contributions]
            self._totals = self._world.all_reduce_sum_to_cpu(flat).split(sizes)

    def __getitem__(self, index: int) -> Tensor:
        """Returns the totals of one added tensor, in its shape, as FP64 on the CPU."""
        return self._totals[index].view(self._contributions[index].shape)


def equality_test_terms(digest: Tensor, group: ProcessGroup, period: int = 1) -> Tensor:
    """Returns this rank's terms of a test, inside a SUM all-reduce, that a group's ranks have equal digests.

    The 64-bit digest is split into four 16-bit integers, which FP64 adds exactly. The group's first rank
    contributes them times minus the number of other ranks, and the others as they are. So the four totals are
    zero if all digests are equal. Unequal ones cancel as rarely as two digests collide, which lets any number
    of groups add their terms to the same four values.

    With a `period`, only the ranks that are a multiple of it apart in the group need to be equal.
    """
    other_ranks = group.size() // period - 1
    factor = -other_ranks if group.rank() < period else 1
    return digest.reshape(1).view(torch.int16).double() * factor


class PiggybackedValues:
    """Brings a few numbers to all ranks in the step's fused all-reduce, so they need no collective."""

    def __init__(self, world: Group, source: Callable[[], Tensor | Sequence[float]] = tuple) -> None:
        self._world = world
        self.source = source
        """Returns this rank's numbers, as many on every rank. Each must be zero on all ranks but one."""
        self._pending: tuple[FusedAllReduce, int] | None = None
        """The all-reduce that last carried the numbers, and their index in it, until they are read."""

    def add_to(self, all_reduce: FusedAllReduce) -> FusedAllReduce:
        """Adds the current numbers to an all-reduce before it runs, and returns it. All ranks call it."""
        self._pending = all_reduce, all_reduce.add(self.source())
        return all_reduce

    @property
    def has_arrived(self) -> bool:
        """Whether `read` would need no collective."""
        return self._pending is not None

    def read(self) -> list[float]:
        """Returns the numbers that the latest all-reduce carried. All ranks call it together.

        If none has carried them since the last call, it runs one for them alone.
        """
        if self._pending is None:
            self.add_to(FusedAllReduce(self._world)).run()
        assert self._pending is not None
        all_reduce, index = self._pending
        self._pending = None
        return all_reduce[index].tolist()
