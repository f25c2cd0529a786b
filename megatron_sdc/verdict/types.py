"""The words in which conclusions are stated."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from megatron_sdc.verdict.suspects import Severity


class Verdict(StrEnum):
    """From the mildest to the gravest."""

    TRANSIENT = "transient"
    TRANSPORT = "transport"
    SOFTWARE = "software"
    REPRODUCIBLE = "reproducible"
    INCONCLUSIVE = "inconclusive"
    HARDWARE = "hardware"
    CHECKPOINT = "checkpoint"


class Action(StrEnum):
    NONE = "none"
    RESEND = "resend"
    RECOMPUTE = "recompute"
    REPAIR = "repair"
    SKIP = "skip"
    STOP = "stop"


class Moment(StrEnum):
    STEP = "step"
    SAVE = "save"
    LOAD = "load"


@dataclass(frozen=True, kw_only=True)
class Attribution:
    """One conclusion from one cross-examination."""

    verdict: Verdict
    check: str
    reason: str
    """What was seen, as a sentence."""
    ranks: tuple[int, ...] = ()
    """The rank held responsible, or for `inconclusive` the candidates."""
    candidates: tuple[int, ...] = ()
    """The ranks that it may have started on, if the evidence does not single one out."""
    tensor: str | None = None
    """The first tensor that differed."""
    size: Severity = Severity.LARGE
    is_strike: bool = True
    """False for a one-off difference that a healthy device's rounding could explain."""
    links: tuple[tuple[int, int], ...] = ()
    """Sender and receiver of each damaged transfer."""
    proposed_action: Action = Action.RECOMPUTE
    """What would make the step good. The policy may stop instead."""
    is_already_fixed: bool = False
    """The attempt in which it is given was itself the remedy."""
    samples: tuple[int, ...] = ()
    """Those that give NaN or Inf, by their position in the order of training."""
    last_pass: int | None = None
    """The last step on which this work passed its check; a fault that is no one-off may be that old."""
    suspect_from: int | None = None
    """The first step whose update may be wrong."""
    intermittent: bool = False
    predates_launch: bool = False
    """The work has not passed since the job resumed, so a lasting fault may be in the checkpoint too."""

    @property
    def parties(self) -> tuple[int, ...]:
        return self.ranks or self.candidates


@dataclass(frozen=True, kw_only=True)
class Incident:
    """All that one step's rulings say under one verdict."""

    step: int
    verdict: Verdict
    action: Action
    attempts: int
    attributions: tuple[Attribution, ...] = field(repr=False)
    moment: Moment = Moment.STEP

    @staticmethod
    def before_training(step: int, attributions: Sequence[Attribution]) -> "Incident":
        verdict, action = attributions[0].verdict, attributions[0].proposed_action
        return Incident(
            step=step,
            verdict=verdict,
            action=action,
            attempts=1,
            attributions=tuple(attributions),
            moment=Moment.LOAD,
        )

    @property
    def samples(self) -> list[int]:
        return sorted({sample for attribution in self.attributions for sample in attribution.samples})

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for attribution in self.attributions for rank in attribution.ranks})

    @property
    def candidates(self) -> list[int]:
        return sorted({rank for attribution in self.attributions for rank in attribution.candidates})

    @property
    def links(self) -> list[tuple[int, int]]:
        return sorted({link for attribution in self.attributions for link in attribution.links})

    @property
    def tensor(self) -> str | None:
        return next((attribution.tensor for attribution in self.attributions if attribution.tensor), None)

    @property
    def suspect_from(self) -> int | None:
        """The first earlier step in doubt, or None if the weights from before this step are sound."""
        starts = (attribution.suspect_from for attribution in self.attributions)
        end = self.step + (self.moment is Moment.SAVE)
        return min((start for start in starts if start is not None and start < end), default=None)

    @property
    def may_predate_launch(self) -> bool:
        return any(
            attribution.predates_launch and attribution.suspect_from for attribution in self.attributions
        )
