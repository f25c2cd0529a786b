"""What a check is: the hooks that the step loop calls, what they are given, and what they return."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Protocol

from torch import Tensor

from megatron_sdc.checks.costs import HostTime
from megatron_sdc.comm.ring import Peers
from megatron_sdc.config import INTERVAL_FIELDS, SDCConfig
from megatron_sdc.interfaces import ModelAdapter, Observers, ReplayableStep, Update
from megatron_sdc.state.rollback import StateRollback
from megatron_sdc.verdict.policy import ReproduciblePolicy
from megatron_sdc.verdict.strikes import Strikes
from megatron_sdc.verdict.types import Attribution, Resolution
from megatron_sdc.verdict.votes import Vote
from megatron_sdc.verdict.watch import Watch
from megatron_sdc.workload import Capability, Workload

if TYPE_CHECKING:
    from megatron_sdc.checks.failures import Failures
    from megatron_sdc.checks.follow_up import FollowUp
    from megatron_sdc.checks.replay.audit import Audit
    from megatron_sdc.checks.replay.kernel_tests import KernelTests
    from megatron_sdc.checks.replay.memory import AuditMemory
    from megatron_sdc.checks.suspect_window import SuspectWindows


LATER = " in a later microbatch"
"""The suffix of `Check.checked_work`."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """One occasion on which the checks run: an attempt at a step, or the moment before a save."""

    step: int
    key: int
    """The key for its fingerprints. It is the same on all ranks, and never used again."""


@dataclass(kw_only=True)
class Facts:
    """What is known about an attempt so far. One check may add to it for the others."""

    update: Update | None = None
    """This rank's update, until the ranks have agreed on one. It is None if they have seen different ones."""
    is_update_finite: bool = True
    are_gradients_finite: bool = True
    non_finite_ranks: frozenset[int] = frozenset()
    """The ranks whose own pass gave NaN or Inf, unless that was a routine FP16 overflow."""


@dataclass(frozen=True, kw_only=True)
class Attempt(Inspection):
    """One run of a step's forward and backward passes, and of the update after them."""

    work: ReplayableStep
    observers: Observers
    facts: Facts = field(default_factory=Facts)


@dataclass(frozen=True)
class Contribution:
    """What a check adds to the step's fused all-reduce, where a flag will not do."""

    values: Tensor
    """The values to be summed over all ranks, on each of which they have the same shape."""
    evaluate: Callable[[Tensor], "bool | Tensor | Contribution"]
    """Gets the totals on the host, and returns whether there is a finding.

    All ranks call it together. So it may take a closer look, and return a flag or a contribution for one
    more all-reduce.
    """


type Measurement = Tensor | Contribution
"""A boolean scalar on the device that is true for a finding on this rank, or else a contribution."""


@dataclass(frozen=True, kw_only=True)
class Planning:
    """What the plan of checks is made from. It is the same on every rank."""

    config: SDCConfig
    workload: Workload
    replicas: int
    device_kinds: Sequence[str]

    def given_interval(self, check: str) -> int | None:
        """Returns the interval that a flag sets for this check, if one does."""
        return getattr(self.config, INTERVAL_FIELDS[check]) if check in INTERVAL_FIELDS else None

    @property
    def can_replay(self) -> bool:
        return Capability.RERUN_STEP not in self.workload.unsupported

    def is_asked_for(self, check: str) -> bool:
        return bool(self.given_interval(check)) or check in (self.config.checks or ())


class Notices(Protocol):
    """How a check tells the user something that is no incident. All ranks call it, and one prints."""

    def notice(self, step: int, check: str, text: str) -> None: ...

    def switched_off(self, step: int, check: str, why: str, part: str = "") -> None: ...

    def demoted(self, step: int, check: str, point: str, *, is_cut_short: bool) -> None: ...


@dataclass(kw_only=True)
class CheckContext:
    """The job, and the services that all checks share. `build_checks` makes it."""

    config: SDCConfig
    model: ModelAdapter
    peers: Peers
    reporter: Notices
    rollback: StateRollback
    on_reproducible: ReproduciblePolicy
    failures: "Failures"
    strikes: Strikes
    why_no_replay: str = ""
    """Why no pass may be run again, if so. It changes only between steps."""
    checks: list["Check"] = field(default_factory=list)
    """All checks that have a row in the plan, those that are off too."""
    parts: list["Check"] = field(default_factory=list)
    windows: "SuspectWindows" = field(init=False)
    workload: Workload = field(init=False)
    """The size of a step, as the plan now has it."""
    watch: Watch = field(init=False)
    kernel_tests: "KernelTests" = field(init=False)
    follow_up: "FollowUp" = field(init=False)
    judge_linear: Callable[["Audit", Attempt, Sequence[Attribution], Vote], list[Attribution]] = field(
        init=False
    )
    memory: "AuditMemory" = field(init=False)

    @property
    def protects(self) -> bool:
        """Whether findings are acted on, which `observe` mode never does."""
        return self.config.mode != "observe"

    @property
    def can_retry(self) -> bool:
        """Whether a rejected attempt is followed by another."""
        return self.protects and not self.why_no_replay

    def find[C: Check](self, kind: type[C]) -> C:
        return next(check for check in (*self.checks, *self.parts) if isinstance(check, kind))


class Check(ABC):
    """One way of finding a fault, with its cost, its blind spots and the attribution of what it finds.

    All ranks call every method together. On a step where the check is due, the order is:

    1. `before_forward`, then Megatron's forward and backward passes, then `after_backward`.
    2. One all-reduce tells all ranks which checks have a finding. Those get `attribute`, others `on_pass`.
    3. If the gradients may be applied: `before_update`, the optimizer's kernels, `after_update`, and 2 again.

    A check takes no action. It returns a `Resolution`, from which `RetryPolicy` chooses one.
    """

    name: ClassVar[str]
    purpose: ClassVar[str]
    """What the check does, as the start-up block says it."""
    requires: ClassVar[Capability] = Capability(0)
    is_part: ClassVar[bool] = False
    """Whether it is only a part of the check called `name`. A part has no row in the plan."""

    budget_share: ClassVar[float] = 0.0
    """The check's share of the budget, from which its interval follows. With none, it runs on every step."""
    budget_lead: ClassVar[str] = ""
    """The name of another check whose share and interval it goes with."""
    most_share_for_every_step: ClassVar[float] = 0.0
    """It may exceed its share up to this one, if it can then run on every step."""
    takes_rest_of_budget: ClassVar[bool] = False
    host_time: ClassVar[HostTime] = HostTime()
    """What a run adds to `cost` and to the host's time of every step."""
    uses_snapshot: ClassVar[bool] = False
    """Whether it finds faults in an update, so that a snapshot to undo one is worth its memory."""

    is_audit: ClassVar[bool] = False
    """Whether it replays work of the forward and backward passes, and so sees even the smallest fault."""
    checks_forward_backward: ClassVar[bool] = True
    """Whether it checks the forward and backward passes, which a passed audit verifies as well."""
    sees_only_gross_faults: ClassVar[bool] = False
    """Whether a mild fault would pass it, so that a pass says little about when a lasting fault began."""

    def __init__(self, context: CheckContext, interval: int) -> None:
        self.context = context
        self.model = context.model
        self.peers = context.peers
        self.ring = context.peers.replicas
        self.interval = interval
        """The number of steps from one run to the next. With 0, the check is off."""
        self.subject = ""
        """The part of the model that the current attempt checks, or an empty string for all of it."""
        self.last_passes: dict[str, int] = {}
        """For each value of `checked_work`, the last step on which all ranks passed."""
        self.extra_bytes = 0
        """The device memory that the current run needs beyond a usual one's."""
        self.pending: list[Attribution] | None = None
        """Attributions from an earlier attempt at this step, which stand only if the check passes now."""
        self.uses_gradient_buffer = False
        """Whether `attribute` overwrites the step's gradients."""
        self.is_last_resort = False
        """Whether its finding is attributed only if no other check has rejected the attempt."""
        self.alert_until = 0
        """Up to this step, the check pays for evidence that its last finding lacked: a size, or a rank."""
        self.failure: str | None = None
        """The error that has kept this rank from running the check, until it is reported."""
        self.makes_up_operands = False
        """Whether the audit runs on made-up operands, which cannot show that real work was right."""
        self.has_compared = True
        """Whether this rank had anything of a peer's to compare with, in the latest run."""

    # The plan calls these before any check exists, in a job and in `doctor`.

    @staticmethod
    @abstractmethod
    def cost(workload: Workload) -> float:
        """Returns the estimated time of one run, as a share of a step."""

    @staticmethod
    def why_not_applicable(workload: Workload) -> str:
        """Returns why such a job has nothing for this check to look at, or an empty string."""
        return ""

    @classmethod
    def goes_with(cls, workload: Workload) -> str:
        """Returns the `budget_lead` in such a job."""
        return cls.budget_lead

    @classmethod
    def why_off(cls, planning: Planning) -> str:
        """Returns why the check is off although it is wanted and supported, or an empty string."""
        return ""

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterable[str]:
        """Returns a sentence for each thing that the check, on or off, leaves unseen under this plan."""
        return ()

    # The step loop calls these.

    def begin_step(self) -> None:
        """Forgets the attempts at the previous step. Every check gets this call, due or not."""
        self.pending = None

    def is_due(self, step: int, *, is_first: bool, is_after_repair: bool) -> bool:
        """Returns whether the check runs in this attempt. On a launch's first step, all that are on do."""
        return bool(self.interval) and (is_first or step % self.interval == 0)

    def before_forward(self, attempt: Attempt) -> None:  # noqa: B027
        """Adds to `attempt.observers` what the check needs to see of the pass."""

    def after_backward(self, attempt: Attempt) -> Measurement | None:
        """Returns this rank's measurement of the pass, or None on all ranks alike.

        On a healthy step it runs no collective and does not wait for the device. What it needs to know of
        other ranks goes into a `Contribution`.
        """
        return None

    def before_update(self, attempt: Attempt) -> None:  # noqa: B027
        """Runs when the gradients are unscaled and clipped, and the optimizer's state is not yet changed."""

    def after_update(self, attempt: Attempt) -> Measurement | None:
        """Returns this rank's measurement of the update, which is dropped if Megatron skipped an overflow."""
        return None

    def before_save(self, inspection: Inspection) -> Measurement | None:
        """Returns this rank's measurement of the state that is about to be saved."""
        return None

    def gather_finding(self, attempt: Attempt) -> bool:
        """Gathers what a replay would overwrite, and returns False if the finding needs no attribution.

        It is called for each finding of `after_backward`, before any check replays anything.
        """
        return True

    @abstractmethod
    def attribute(self, attempt: Attempt) -> Resolution:
        """Works out who or what caused the check's finding, and returns the same result on all ranks.

        It runs only after a finding, and only if weights and optimizer state have proved whole. It may run
        collectives and replay work.
        """

    def review(self, resolution: Resolution) -> Resolution:
        """Returns what an attempt has come to, in view of what this check knows. It may run collectives.

        Every check gets this call, due or not, if any has attributed a finding.
        """
        return resolution

    def on_pass(self) -> list[Attribution]:
        """Returns the attributions that this pass confirms: the fault of an earlier attempt was a one-off."""
        confirmed, self.pending = self.pending or [], None
        return confirmed

    def on_new_plan(self) -> None:  # noqa: B027
        """Runs between steps, when the snapshots' interval has changed."""

    def release(self) -> None:  # noqa: B027
        """Lets go of the tensors of the pass or of the update."""

    def end_step(self, *, is_committed: bool) -> None:  # noqa: B027
        """Runs after each step, on every check."""

    def on_pause(self) -> None:  # noqa: B027
        """Runs when the checks are paused, again when they go on, and before a rescue is saved."""

    def learned_state(self) -> dict[str, object]:
        """Returns the JSON values that a checkpoint keeps for the check, under keys of its own."""
        return {}

    def load_learned_state(self, state: Mapping[str, object]) -> None:  # noqa: B027
        """Takes up what all checks' `learned_state` held when the loaded checkpoint was saved."""

    # These say how far back a lasting fault may reach.

    @property
    def checked_work(self) -> str:
        """The subject, with a suffix if the current attempt's pass would not show all faults in it."""
        return self.subject

    def subjects(self) -> Iterable[str]:
        """Returns all the subjects that the check rotates over."""
        return [""]

    def later_works(self) -> list[str]:
        """Returns all values of `checked_work` that have the suffix, and that the check rotates over."""
        return []

    def last_pass(self, subject: str) -> int | None:
        """Returns the last step on which all ranks passed this check on `subject`, or on the whole model."""
        return max((self.last_passes[key] for key in (subject, "") if key in self.last_passes), default=None)

    def verifies_other_checks(self) -> bool:
        """Returns whether its pass on a subject counts for all checks of the forward and backward passes."""
        return False

    def dated(self, attributions: Sequence[Attribution]) -> list[Attribution]:
        """Returns the attributions with the last step on which the same work passed."""
        return self.context.windows.dated(attributions, self)

    # These keep an error in a check from ending training.

    def replaying_peer(self) -> int | None:
        """Returns the rank that replays this rank's work in the current attempt, if any does."""
        return None

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or f"{type(error).__name__}: {error}".splitlines()[0][:300]
        # Its frames refer to it in turn, so their tensors would wait for the garbage collector.
        error.__traceback__ = None

    @contextlib.contextmanager
    def failing_softly(self) -> Iterator[None]:
        """Turns an error inside, such as a lack of memory, into `failure`. The block holds no collective."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def switch_off(self, step: int, why: str) -> None:
        """Ends the check for the rest of the launch, with a notice."""
        if self.interval:
            self.interval = 0
            self.context.reporter.switched_off(step, self.name, why)
