"""What every check has in common."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from megatron_sdc.comm.ring import Peers
from megatron_sdc.interfaces import ModelAdapter, Observers, ReplayableStep, Update, Workload


@dataclass(frozen=True, kw_only=True)
class Inspection:
    step: int
    key: int
    """For its fingerprints. The same on all ranks, and never used again."""


@dataclass(kw_only=True)
class Agreed:
    update: Update | None = None
    is_finite: bool = True


@dataclass(frozen=True, kw_only=True)
class Attempt(Inspection):
    """One run of a step's real pass, and of the update after it."""

    work: ReplayableStep
    observers: Observers
    agreed: Agreed = field(default_factory=Agreed)
    """The update as all ranks see it, by the time that the shares of `inspect_update` are judged."""


@dataclass(frozen=True)
class Contribution:
    """What a check puts into the step's tally, if a flag will not do. It has the same shape on all ranks."""

    values: Tensor
    judge: Callable[[Tensor], "bool | Tensor | Contribution"]
    """Given the totals over all ranks, on the host: whether there is a finding. Or, after a closer look that
    all ranks take together, a flag or share for another tally."""


class Check(ABC):
    """All ranks run a check together. On a step where it is due: `prepare`, the real pass, `inspect`;
    and if nothing was found, `before_kernels`, the update, `inspect_update`.
    """

    name: ClassVar[str]
    purpose: ClassVar[str]
    """For the start-up block."""
    budget_share: ClassVar[float] = 0.0
    """Its share of the budget. A check with none runs on every step."""
    needs_copies: ClassVar[int] = 1
    """Of the weights."""
    needs_hooks: ClassVar[bool] = False
    is_of_the_pass: ClassVar[bool] = True
    """Whether it checks the forward and backward passes, for which an audit can vouch too."""
    sees_only_gross_faults: ClassVar[bool] = False
    """Passing it then says little about when a lasting fault began."""

    def __init__(self, job: ModelAdapter, peers: Peers, interval: int) -> None:
        self.job = job
        self.peers = peers
        self.ring = peers.replicas
        self.interval = interval
        self.has_compared = True
        """False if this rank had nothing of a peer's to compare with, in the latest run."""
        self.uses_gradient_buffer = False
        """Whether its hearing overwrites the step's gradients."""
        self.subject = ""
        """The part of the model that the current attempt checks; empty for all of it."""
        self.last_passes: dict[str, int] = {}
        self.failure: str | None = None
        """Why the check cannot work, if this rank has found that it cannot."""
        self.alert_until = 0
        """Until this step the check pays for evidence that its last finding lacked: a size, or a rank."""

    @staticmethod
    @abstractmethod
    def cost(workload: Workload) -> float:
        """The estimated time of one run, as a share of a step."""

    @staticmethod
    def lacks(workload: Workload) -> str | None:
        """What the job would need for this check to have anything to look at."""
        return None

    def prepare(self, attempt: Attempt) -> None:  # noqa: B027
        """Before the real pass: ask to observe it."""

    @abstractmethod
    def inspect(self, attempt: Attempt) -> Tensor | Contribution | None:
        """After the real pass: a boolean scalar on the device, true for a finding on this rank.

        None, on all ranks alike, if it has nothing to look at now. On a healthy step it holds no collective
        and does not wait for the device: what it needs to know of other ranks goes into a `Contribution`.
        """

    def before_kernels(self, attempt: Attempt) -> None:  # noqa: B027
        """The gradients are clipped, and the optimizer's state is still the old one."""

    def inspect_update(self, attempt: Attempt) -> Tensor | Contribution | None:
        """Also after an overflow, on which the ranks have not yet agreed. The result is then dropped."""
        return None

    def subjects(self) -> Iterable[str]:
        """All that it takes turns with."""
        return [""]

    def replaying_peer(self) -> int | None:
        """The rank that redoes this one's work in the current attempt, if any does."""
        return None

    def release(self) -> None:  # noqa: B027
        """Let go of the attempt's tensors."""

    def last_pass(self, subject: str) -> int | None:
        """The last step on which all ranks passed this check on `subject`, or on the whole model."""
        return max((self.last_passes[key] for key in (subject, "") if key in self.last_passes), default=None)

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or f"{type(error).__name__}: {error}".splitlines()[0][:300]

    @contextlib.contextmanager
    def failing_softly(self) -> Iterator[None]:
        """A check that cannot work, say for lack of memory, is reported. It does not end training."""
        try:
            yield
        except Exception as error:
            self.fail(error)


def find[C: Check](checks: Iterable[Check], kind: type[C]) -> C:
    return next(check for check in checks if isinstance(check, kind))
