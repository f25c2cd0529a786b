"""An incident in words, for someone who has just been woken up."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.verdict.types import Action, Incident, Moment, Verdict

if TYPE_CHECKING:
    # The HTML page uses these words too, and needs no torch.
    from megatron_sdc.formats.identity import Identity

_MOST_LISTED = 8

_HEADLINES = {
    Verdict.TRANSIENT: "a one-off fault",
    Verdict.HARDWARE: "a device computes wrong results",
    Verdict.REPRODUCIBLE: "a NaN, Inf or spike that follows the data, not a device",
    Verdict.CHECKPOINT: "what was loaded is not what was saved",
    Verdict.SOFTWARE: "wrong results that no single device explains",
    Verdict.TRANSPORT: "data was damaged between devices",
    Verdict.INCONCLUSIVE: "something is wrong, but it is not clear which device",
}
# For incidents after which nothing is done: the headline, the weights, what was done, and what is next.
_HARMLESS = {
    Verdict.INCONCLUSIVE: (
        "devices that round differently; no sign of a fault",
        "sound: the difference is no larger than rounding",
        "nothing; from now on audits compare these ranks with a tolerance, and miss smaller faults",
        "drain nothing; in the daytime, compare these devices' drivers and libraries with the others'",
    ),
    Verdict.REPRODUCIBLE: (
        "a real spike; no sign of a fault",
        "as they would be without the plugin",
        "applied the step; the rest of this spike is not reported",
        "nothing; if spikes recur, look at the data and the learning rate, or at --sdc-on-reproducible skip",
    ),
    Verdict.SOFTWARE: (
        "copies of a weight have drifted apart",
        "as they would be without the plugin; a checkpoint holds only the first copy",
        "nothing; copies inside a replica are no longer compared",
        "drain nothing; in the daytime, look for code or kernels that update the copies differently",
    ),
}
_DONE = {
    Action.SKIP: "skipped the step; the rest of this spike, if it is finite, is skipped without a report",
    Action.RESEND: "sent the data again",
    Action.RECOMPUTE: "threw the result away and recomputed the step from the same batches and RNG",
    Action.REPAIR: "restored a good copy, and recomputed any step that had used the bad one",
    Action.STOP: f"stopped the job before the update, with exit code {EXIT_STOPPED}; see verdict.json",
}


def _listed(items: Sequence[str]) -> list[str]:
    more = len(items) - _MOST_LISTED
    return [*items[:_MOST_LISTED], f"and {more} more; see events.jsonl"] if more > 0 else list(items)


def _who(incident: Incident, devices: Sequence[Identity]) -> dict[str, list[str]]:
    def place(rank: int) -> str:
        return f"rank {rank}, node {devices[rank].node}, device {devices[rank].device}"

    label = "candidates" if incident.verdict is Verdict.INCONCLUSIVE else "at fault"
    return {
        label: _listed([place(rank) for rank in incident.ranks]) or ["no device is blamed"],
        "shared by": _listed([place(rank) for rank in incident.candidates]),
        "samples": [", ".join(_listed(list(map(str, incident.samples))))] * bool(incident.samples),
        "link": _listed(
            [f"from {place(sender)} to {place(receiver)}" for sender, receiver in incident.links]
        ),
    }


def _weights(incident: Incident, observe: bool, stops: bool) -> list[str]:
    step, start = incident.step, incident.suspect_from
    if all(attribution.proposed_action is Action.RESEND for attribution in incident.attributions):
        return ["untouched: only a check's own data was damaged"]
    if incident.action is Action.NONE:
        return [_HARMLESS[incident.verdict][1]]
    if incident.moment is Moment.LOAD:
        return ["MAY BE TOUCHED: they are used as they were loaded" if observe else "no step has used them"]
    if incident.moment is Moment.SAVE:
        step += 1
        lines = ["MAY BE TOUCHED: they are saved as they are" if observe else "the damage was not saved"]
    elif observe:
        lines = [f"MAY BE TOUCHED: step {step} is applied as it was computed"]
    elif start is None and not incident.may_predate_launch:
        lines = [f"untouched: {'step' if stops else 'the bad result of step'} {step} was not applied"]
    else:
        lines = [f"step {step} was not applied" if stops else f"step {step} is sound"]
    if start is not None:
        steps = f"step {start}" if start == step - 1 else f"steps {start} to {step - 1}"
        lines.append(f"MAY BE TOUCHED by {steps}, since this work last passed a check")
    if incident.may_predate_launch:
        lines.append(
            "MAY BE TOUCHED by earlier launches on this device: this work has not passed in this one"
        )
    if any(attribution.intermittent for attribution in incident.attributions):
        lines.append("the fault comes and goes, so earlier passes prove little and it may be older still")
    return lines


def headline(incident: Incident) -> str:
    return _HARMLESS[incident.verdict][0] if incident.action is Action.NONE else _HEADLINES[incident.verdict]


def advice(incident: Incident, named_nodes: Iterable[str]) -> str:
    start = incident.suspect_from
    resume = "resume from the latest checkpoint"
    if start is not None:
        resume = f"resume from a checkpoint of step {start - 1} or earlier" if start > 1 else "start afresh"
    if incident.may_predate_launch:
        resume += " (or, if earlier launches used this device, from before their last audit of this work)"
    nodes = ", ".join(_listed(sorted(set(named_nodes))))
    gives_up = any(attribution.proposed_action is Action.STOP for attribution in incident.attributions)
    match incident.verdict:
        case Verdict.HARDWARE:
            return f"take {nodes} out of service, then {resume}"
        case _ if incident.action is Action.NONE:
            return _HARMLESS[incident.verdict][3]
        case Verdict.CHECKPOINT:
            return "drain nothing; have the storage checked, and resume from an older checkpoint"
        case Verdict.REPRODUCIBLE if incident.action is Action.SKIP:
            return "nothing; if it recurs, look at these steps' data and the learning rate"
        case Verdict.SOFTWARE if not gives_up:
            return "drain nothing; if it goes on, look at recent changes to code, libraries and drivers"
        case Verdict.TRANSIENT if gives_up:
            return f"drain nothing; {resume}"
        case Verdict.INCONCLUSIVE:
            return f"drain nothing yet; diagnose the candidates, or {resume} with 3 or more replicas"
        case Verdict.REPRODUCIBLE:
            return "look at this step's data and the learning rate; a restart alone will fail the same way"
        case Verdict.SOFTWARE if gives_up:
            return f"drain nothing; look at recent changes to code, libraries and drivers, then {resume}"
        case Verdict.TRANSPORT if gives_up:
            return f"have the network between the nodes checked, then {resume}"
        case Verdict.TRANSIENT if start is not None:
            return f"training can go on; to rule out any effect, {resume}"
        case Verdict.TRANSIENT if any(
            attribution.ranks and attribution.is_strike for attribution in incident.attributions
        ):
            return "nothing; the device has a strike, and is named as faulty if strikes add up"
    return "nothing, unless it happens again"


def incident_message(
    incident: Incident, devices: Sequence[Identity], *, observe: bool, stops: bool
) -> list[str]:
    is_harmless = incident.action is Action.NONE
    done = _HARMLESS[incident.verdict][2] if is_harmless else _DONE[incident.action]
    if incident.moment is not Moment.STEP:
        done = done.replace("the update", "the save" if incident.moment is Moment.SAVE else "training")
    if observe and incident.action not in (Action.NONE, Action.RESEND):
        done = f"nothing (--sdc-mode observe); protect mode would {incident.action}"
    rows = {
        **_who(incident, devices),
        "evidence": _listed(
            [f"{attribution.check}: {attribution.reason}" for attribution in incident.attributions]
        ),
        "first differs": [incident.tensor or "no single tensor"],
        "weights": _weights(incident, observe, stops),
        "done": [done],
        "next": [advice(incident, (devices[rank].node for rank in incident.ranks))],
    }
    lines = [f"INCIDENT at step {incident.step}: {incident.verdict} ({headline(incident)})"]
    for label, texts in rows.items():
        lines += [f"  {f'{label}:' if index == 0 else '':<15}{text}" for index, text in enumerate(texts)]
    return lines
