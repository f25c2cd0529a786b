"""The types in which the checks state their conclusions, and the user is told of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from megatron_sdc.python310 import StrEnum
from megatron_sdc.verdict.suspects import Severity


class Verdict(StrEnum):
    """The kind of cause, in order from the mildest to the gravest."""

    TRANSIENT = "transient"
    TRANSPORT = "transport"
    SOFTWARE = "software"
    REPRODUCIBLE = "reproducible"
    INCONCLUSIVE = "inconclusive"
    HARDWARE = "hardware"
    CHECKPOINT = "checkpoint"


class Action(StrEnum):
    """What is done about a finding, in order from the mildest to the gravest."""

    NONE = "none"
    RESEND = "resend"
    RECOMPUTE = "recompute"
    REPAIR = "repair"
    SKIP = "skip"
    STOP = "stop"

    @property
    def is_harmless(self) -> bool:
        """Whether the step's result stands as it is."""
        return self in (Action.NONE, Action.RESEND)


class Moment(StrEnum):
    """When an incident happened."""

    STEP = "step"
    SAVE = "save"
    LOAD = "load"


@dataclass(frozen=True, kw_only=True)
class Attribution:
    """One conclusion about one finding: its cause, and what would make the step good."""

    verdict: Verdict
    check: str
    reason: str
    """What was seen, as a sentence."""
    ranks: tuple[int, ...] = ()
    """The rank that is held responsible, or for `inconclusive` all that may be."""
    candidates: tuple[int, ...] = ()
    """The ranks that the fault may have started on, if the evidence does not single one out."""
    tensor: str | None = None
    """The first tensor that differed."""
    operator: str | None = None
    """The first operator whose results differed, with its call site."""
    severity: Severity = Severity.LARGE
    is_strike: bool = True
    """Whether it counts against the rank. A one-off difference that rounding could explain does not."""
    may_follow_data: bool = False
    """Whether a bug that strikes only certain batches could give it, and so again in the recompute."""
    strikes_all: bool = False
    """Whether a trial has shown that the rank's peers are wrong as often."""
    links: tuple[tuple[int, int], ...] = ()
    """The sender and the receiver of each damaged transfer."""
    proposed_action: Action = Action.RECOMPUTE
    """What would make the step good. The policy may stop the job instead."""
    is_already_fixed: bool = False
    """Whether the attempt that gave this attribution was itself the proposed action."""
    samples: tuple[int, ...] = ()
    """The samples that give NaN or Inf, by their position in the order of training."""
    last_pass: int | None = None
    """The last step on which this work passed its check. A fault that is no one-off may be that old."""
    suspect_from: int | None = None
    """The first step whose update may be wrong."""
    intermittent: bool = False
    predates_launch: bool = False
    """Whether the work has not passed since the job resumed, so that the checkpoint may be affected too."""

    @property
    def parties(self) -> tuple[int, ...]:
        return self.ranks or self.candidates

    @property
    def counts_against_a_rank(self) -> bool:
        return self.verdict in (Verdict.TRANSIENT, Verdict.HARDWARE) and bool(self.ranks) and self.is_strike


@dataclass(frozen=True)
class Resolution:
    """What a check makes of its finding. Those of one attempt add up, and are the same on all ranks."""

    attributions: Sequence[Attribution] = ()
    retry: bool = False
    """Asks for another attempt. With no attribution, this one does not count towards `MAX_ATTEMPTS`."""
    skip: bool = False
    """Asks to drop the step, whatever the attributions propose short of a stop."""
    repair: Callable[[], None] | None = None
    """Puts the weights right. All ranks call it, if the policy chooses `REPAIR`."""
    explains_others: bool = False
    """Whether the state itself is damaged, so that other findings say nothing about a device."""

    def __add__(self, later: "Resolution") -> "Resolution":
        return Resolution(
            (*self.attributions, *later.attributions),
            retry=self.retry or later.retry,
            skip=self.skip or later.skip,
            repair=later.repair or self.repair,
            explains_others=self.explains_others or later.explains_others,
        )

    @property
    def can_commit(self) -> bool:
        """Whether the attempt's result may be kept."""
        are_settled = all(a.proposed_action.is_harmless or a.is_already_fixed for a in self.attributions)
        return are_settled and not (self.retry or self.skip)


@dataclass(frozen=True, kw_only=True)
class Incident:
    """All attributions of one step that have the same verdict. The user gets one message for it."""

    step: int
    verdict: Verdict
    action: Action
    attempts: int
    attributions: tuple[Attribution, ...] = field(repr=False)
    moment: Moment = Moment.STEP

    @staticmethod
    def before_training(step: int, attributions: Sequence[Attribution]) -> "Incident":
        return Incident(
            step=step,
            verdict=attributions[0].verdict,
            action=attributions[0].proposed_action,
            attempts=1,
            attributions=tuple(attributions),
            moment=Moment.LOAD,
        )

    @property
    def samples(self) -> list[int]:
        return sorted({sample for a in self.attributions for sample in a.samples})

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for a in self.attributions for rank in a.ranks})

    @property
    def candidates(self) -> list[int]:
        return sorted({rank for a in self.attributions for rank in a.candidates})

    @property
    def links(self) -> list[tuple[int, int]]:
        return sorted({link for a in self.attributions for link in a.links})

    @property
    def tensor(self) -> str | None:
        return next((a.tensor for a in self.attributions if a.tensor), None)

    @property
    def suspect_from(self) -> int | None:
        """The first earlier step in doubt, or None if the weights from before this step are sound."""
        # At a save, the step itself has been applied.
        end = self.step + 1 if self.moment is Moment.SAVE else self.step
        starts = (a.suspect_from for a in self.attributions)
        return min((start for start in starts if start is not None and start < end), default=None)

    @property
    def may_predate_launch(self) -> bool:
        return any(a.predates_launch and a.suspect_from for a in self.attributions)
