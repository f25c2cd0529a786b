"""The text of an incident's message, written for an operator who has just been woken up."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.formats.identity import Identity
from megatron_sdc.verdict.types import Action, Incident, Moment, Verdict

# Longer lists are cut, so that the message stays readable in a large job. events.jsonl has the rest.
_MAX_LISTED = 8
_LABEL_WIDTH = 15


class _HarmlessTexts(NamedTuple):
    """The lines of the message for an incident that needs no action."""

    headline: str
    weights: str
    done: str
    advice: str


_HEADLINES = {
    Verdict.TRANSIENT: "a one-off fault",
    Verdict.HARDWARE: "a device computes wrong results",
    Verdict.REPRODUCIBLE: "a NaN, Inf or spike that follows the data, not a device",
    Verdict.CHECKPOINT: "what was loaded is not what was saved",
    Verdict.SOFTWARE: "wrong results that no single device explains",
    Verdict.TRANSPORT: "data was damaged between devices",
    Verdict.INCONCLUSIVE: "something is wrong, but it is not clear which device",
}
_HARMLESS = {
    Verdict.INCONCLUSIVE: _HarmlessTexts(
        headline="devices that round differently; no sign of a fault",
        weights="sound: the difference is no larger than rounding",
        done="nothing; from now on audits compare these ranks with a tolerance, and miss smaller faults",
        advice="drain nothing; in the daytime, compare these devices' drivers and libraries with the others'",
    ),
    Verdict.REPRODUCIBLE: _HarmlessTexts(
        headline="a real spike; no sign of a fault",
        weights="as they would be without the plugin",
        done="applied the step; the rest of this spike is not reported",
        advice=(
            "nothing; if spikes recur, look at the data and the learning rate, "
            "or at --sdc-on-reproducible skip"
        ),
    ),
    Verdict.SOFTWARE: _HarmlessTexts(
        headline="copies of a weight have drifted apart",
        weights="as they would be without the plugin; a checkpoint holds only the first copy",
        done="nothing; copies inside a replica are no longer compared",
        advice="drain nothing; in the daytime, look for code or kernels that update the copies differently",
    ),
}
_DONE = {
    Action.SKIP: "skipped the step; the rest of this spike, if it is finite, is skipped without a report",
    Action.RESEND: "sent the data again",
    Action.RECOMPUTE: "threw the result away and recomputed the step from the same batches and RNG",
    Action.REPAIR: "restored a good copy, and recomputed any step that had used the bad one",
}
_STOPPED_BEFORE = {Moment.STEP: "the update", Moment.SAVE: "the save", Moment.LOAD: "training"}


def incident_message(
    incident: Incident, devices: Sequence[Identity], *, observe: bool, stops: bool
) -> list[str]:
    """Returns the lines that the log shows for an incident.

    `devices` holds each rank's node and device. `observe` says that the job runs in observe mode, which does
    not act on incidents, and `stops` that the job ends with this step.
    """
    evidence = [f"{attribution.check}: {attribution.reason}" for attribution in incident.attributions]
    rows = {
        **_location_rows(incident, devices),
        "evidence": _shortened(evidence),
        "first differs": [incident.tensor or "no single tensor"],
        "operator": [a.operator for a in incident.attributions if a.operator][:1],
        "weights": _state_of_weights(incident, observe, stops),
        "done": [_action_taken(incident, observe)],
        "next": [advice(incident, (devices[rank].node for rank in incident.ranks))],
    }
    lines = [f"INCIDENT at step {incident.step}: {incident.verdict} ({headline(incident)})"]
    for name, texts in rows.items():
        label = f"{name}:"
        for text in texts:
            lines.append(f"  {label:<{_LABEL_WIDTH}}{text}")
            label = ""
    return lines


def headline(incident: Incident) -> str:
    """Returns what the incident's verdict means, in a few words."""
    if incident.action is Action.NONE:
        return _HARMLESS[incident.verdict].headline
    return _HEADLINES[incident.verdict]


def advice(incident: Incident, named_nodes: Iterable[str]) -> str:
    """Returns what the operator should do next. `named_nodes` are the nodes of the incident's ranks."""
    attributions = incident.attributions
    resume = _how_to_resume(incident)
    must_stop = any(attribution.proposed_action is Action.STOP for attribution in attributions)
    has_strike = any(attribution.ranks and attribution.is_strike for attribution in attributions)
    match incident.verdict:
        case Verdict.HARDWARE:
            nodes = ", ".join(_shortened(sorted(set(named_nodes))))
            return f"take {nodes} out of service, then {resume}"
        case _ if incident.action is Action.NONE:
            return _HARMLESS[incident.verdict].advice
        case Verdict.CHECKPOINT:
            return "drain nothing; have the storage checked, and resume from an older checkpoint"
        case Verdict.INCONCLUSIVE:
            return f"drain nothing yet; diagnose the candidates, or {resume} with 3 or more replicas"
        case Verdict.REPRODUCIBLE if incident.action is Action.SKIP:
            return "nothing; if it recurs, look at these steps' data and the learning rate"
        case Verdict.REPRODUCIBLE:
            return "look at this step's data and the learning rate; a restart alone will fail the same way"
        case Verdict.SOFTWARE if must_stop:
            return f"drain nothing; look at recent changes to code, libraries and drivers, then {resume}"
        case Verdict.SOFTWARE:
            return "drain nothing; if it goes on, look at recent changes to code, libraries and drivers"
        case Verdict.TRANSPORT if must_stop:
            return f"have the network between the nodes checked, then {resume}"
        case Verdict.TRANSIENT if must_stop:
            return f"drain nothing; {resume}"
        case Verdict.TRANSIENT if incident.suspect_from is not None:
            return f"training can go on; to rule out any effect, {resume}"
        case Verdict.TRANSIENT if has_strike:
            return "nothing; the device has a strike, and is named as faulty if strikes add up"
    return "nothing, unless it happens again"


def _how_to_resume(incident: Incident) -> str:
    start = incident.suspect_from
    if start is None:
        text = "resume from the latest checkpoint"
    elif start > 1:
        text = f"resume from a checkpoint of step {start - 1} or earlier"
    else:
        text = "start afresh"
    if incident.may_predate_launch:
        text += " (or, if earlier launches used this device, from before their last audit of this work)"
    return text


def _location_rows(incident: Incident, devices: Sequence[Identity]) -> dict[str, list[str]]:
    """Returns the lines that say where the fault is, by label. A label with no lines is not printed."""

    def describe(rank: int) -> str:
        return f"rank {rank}, node {devices[rank].node}, device {devices[rank].device}"

    label = "candidates" if incident.verdict is Verdict.INCONCLUSIVE else "at fault"
    samples = ", ".join(_shortened([str(sample) for sample in incident.samples]))
    links = [f"from {describe(sender)} to {describe(receiver)}" for sender, receiver in incident.links]
    return {
        label: _shortened([describe(rank) for rank in incident.ranks]) or ["no device is blamed"],
        "shared by": _shortened([describe(rank) for rank in incident.candidates]),
        "samples": [samples] if samples else [],
        "link": _shortened(links),
    }


def _state_of_weights(incident: Incident, observe: bool, stops: bool) -> list[str]:
    """Returns the lines that say whether the fault may have reached the weights, and on which steps."""
    if all(attribution.proposed_action is Action.RESEND for attribution in incident.attributions):
        return ["untouched: only a check's own data was damaged"]
    if incident.action is Action.NONE:
        return [_HARMLESS[incident.verdict].weights]
    if incident.moment is Moment.LOAD:
        return ["MAY BE TOUCHED: they are used as they were loaded" if observe else "no step has used them"]

    step, start = incident.step, incident.suspect_from
    if incident.moment is Moment.SAVE:
        lines = ["MAY BE TOUCHED: they are saved as they are" if observe else "the damage was not saved"]
    elif observe:
        lines = [f"MAY BE TOUCHED: step {step} is applied as it was computed"]
    elif start is None and not incident.may_predate_launch:
        what = "step" if stops else "the bad result of step"
        lines = [f"untouched: {what} {step} was not applied"]
    else:
        lines = [f"step {step} was not applied" if stops else f"step {step} is sound"]

    if start is not None:
        # A save comes after its step's update.
        last_applied = step if incident.moment is Moment.SAVE else step - 1
        steps = f"step {start}" if start == last_applied else f"steps {start} to {last_applied}"
        lines.append(f"MAY BE TOUCHED by {steps}, since this work last passed a check")
    if incident.may_predate_launch:
        lines.append(
            "MAY BE TOUCHED by earlier launches on this device: this work has not passed in this one"
        )
    if any(attribution.intermittent for attribution in incident.attributions):
        lines.append("the fault comes and goes, so earlier passes prove little and it may be older still")
    return lines


def _action_taken(incident: Incident, observe: bool) -> str:
    if incident.action is Action.NONE:
        return _HARMLESS[incident.verdict].done
    # Damaged transfers are the checks' own, so they are sent again in observe mode too.
    if observe and incident.action is not Action.RESEND:
        return f"nothing (--sdc-mode observe); protect mode would {incident.action}"
    if incident.action is Action.STOP:
        before = _STOPPED_BEFORE[incident.moment]
        return f"stopped the job before {before}, with exit code {EXIT_STOPPED}; see verdict.json"
    return _DONE[incident.action]


def _shortened(items: Sequence[str]) -> list[str]:
    if len(items) <= _MAX_LISTED:
        return list(items)
    return [*items[:_MAX_LISTED], f"and {len(items) - _MAX_LISTED} more; see events.jsonl"]
