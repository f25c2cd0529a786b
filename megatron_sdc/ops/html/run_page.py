"""The report of a training run."""

from collections import Counter
from pathlib import Path

from megatron_sdc.core.startup_block import count
from megatron_sdc.formats.checkpoints.catalog import Status
from megatron_sdc.ops.html import drawing, run_plots
from megatron_sdc.ops.html.output import PAGE_FILE, Report, as_csv, as_html, listed
from megatron_sdc.ops.html.run_costs import lost, saved
from megatron_sdc.ops.html.run_history import History, LoggedIncident, read_history
from megatron_sdc.ops.html.run_plots import STANDINGS, map_nodes
from megatron_sdc.verdict import messages
from megatron_sdc.verdict.types import Action, Attribution, Incident, Moment, Verdict

_MOST_ROWS = 200
_MOST_CELLS = 16_384
_CSV_COLUMNS = (
    "launch",
    "time",
    "step",
    "verdict",
    "check",
    "action",
    "protect_action",
    "moment",
    "ranks",
    "candidates",
    "nodes",
    "devices",
    "link_nodes",
    "tensor",
    "suspect_from",
    "may_predate_launch",
    "evidence",
)
_STATES = {
    "running": "Running",
    "paused": "Running, with the checks paused",
    "finished": "Finished",
    "interrupted": "Saved and ended, to go on in another launch",
    "stopped": "Stopped by a verdict",
    "restarting": "Restarting after a stop",
    "silent": "Silent: the job may have crashed or hung",
    "unknown": "State unknown",
}


def _leading_incident(history: History) -> LoggedIncident | None:
    """Returns the latest incident, or a graver one of its launch that `observe` mode did not stop for."""
    if not history.incidents:
        return None
    own = [incident for incident in history.incidents if incident.launch == history.incidents[-1].launch]
    return next((incident for incident in reversed(own) if incident.protect_action == "stop"), own[-1])


def _in_words(logged: LoggedIncident) -> tuple[str, str]:
    """Returns the incident's meaning and the advice, as the job's log gave them."""
    try:
        verdict = Verdict(logged.verdict)
        action = Action(logged.protect_action)
        attribution = Attribution(
            verdict=verdict,
            check=logged.check,
            reason=logged.reasons,
            proposed_action=action,
            suspect_from=logged.suspect_from,
            predates_launch=logged.may_predate_launch,
        )
        incident = Incident(
            step=logged.step,
            verdict=verdict,
            action=action,
            attempts=1,
            attributions=(attribution,),
            moment=Moment(logged.moment),
        )
        return messages.headline(incident), messages.advice(incident, logged.nodes)
    except (KeyError, ValueError):
        return "not known to this release", "read the incident in the job's log"


def _what_to_do(history: History, incident: LoggedIncident | None) -> tuple[str, bool]:
    """Returns the advice at the top of the page, and whether a person must act."""
    state = history.status.state
    if incident and incident.launch == history.launches[-1].number and incident.protect_action == "stop":
        return _in_words(incident)[1], True
    if state in ("silent", "stopped", "unknown"):
        return "look at the job's log, and ask the scheduler whether the job still runs", True
    latest = history.launches[-1].nodes if history.launches else []
    faulty = {node for i in history.incidents if i.verdict == "hardware" for node in i.nodes}
    if back := sorted(faulty.intersection(latest)):
        return f"take {listed(back)} out of service, unless repaired: named as faulty, and used again", True
    if not incident:
        return "nothing", False
    if incident.launch == history.launches[-1].number:
        return _in_words(incident)[1], False
    keep_out = f"; keep {listed(sorted(faulty))} out of service" if faulty else ""
    return f"nothing now: the job has been launched again, and has had no incident since{keep_out}", False


def _csv_row(incident: LoggedIncident) -> list[object]:
    cells = {name: getattr(incident, name) for name in _CSV_COLUMNS}
    cells |= {"tensor": incident.tensor or "", "evidence": incident.reasons}
    return list(cells.values())


def report(folder: Path, checkpoints: Path | None) -> Report:
    history = read_history(folder, checkpoints)
    incident = _leading_incident(history)
    advice, needs_someone = _what_to_do(history, incident)
    nodes, unplaced_strikes = map_nodes(history)
    order = list(STANDINGS)
    named = sorted(
        (node for node in nodes if node.verdicts or node.strikes),
        key=lambda node: (order.index(node.standing), node.has_left, -node.verdicts.total()),
    )
    state = _STATES[history.status.state]
    widths = {"wide": drawing.WIDE, "narrow": drawing.NARROW} if history.launches else {}
    page = as_html(
        "run.html",
        folder=str(folder.absolute()),
        history=history,
        state=state,
        incident=incident,
        meaning=incident and _in_words(incident)[0],
        advice=advice,
        needs_someone=needs_someone,
        newest_safe=next((c for c in reversed(history.checkpoints) if c.status is Status.SAFE), None),
        verdicts=Counter(incident.verdict for incident in history.incidents),
        timelines={name: run_plots.timeline(history, width) for name, width in widths.items()},
        curves={name: run_plots.curves(history, width) for name, width in widths.items()},
        lost=lost(history),
        saved=saved(history),
        nodes=nodes,
        named=named,
        standings=STANDINGS,
        unplaced_strikes=unplaced_strikes,
        most_rows=_MOST_ROWS,
        most_cells=_MOST_CELLS,
        most_launches=run_plots.MOST_LAUNCHES,
    )
    table = as_csv(_CSV_COLUMNS, map(_csv_row, history.incidents))
    lines = [f"{state}; {count(len(history.incidents), 'incident')}. To do: {advice}."]
    return Report(folder, {PAGE_FILE: page, "incidents.csv": table}, lines)
