"""Made-up training runs and campaigns, in the stored formats, for sizes and names that no quick job has."""

import csv
import json
import math
import random

from megatron_sdc import cli
from megatron_sdc.lab.campaign import results
from megatron_sdc.lab.campaign.results import Curves, FaultSite, Run, StudyRecord

# Markup, mathtext, a template, a formula, Markdown, and what matplotlib's legends leave out.
NAMES = ["<b id=x>\"'&amp;", r"$\nosuch{$", "{{ 7 * 7 }}", "=1+1", "a|b*", "_节点</svg>"]


def report(folder, *flags):
    assert cli.main(["report", str(folder), *map(str, flags)]) == 0
    return next(folder.rglob("report.html"), None)


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def event(kind, step, run="a", **fields):
    return {"schema": 1, "time": "2026-03-04T05:06:07+00:00", "kind": kind, "step": step, "run": run} | fields


def start(nodes, step=1, **fields):
    return event(
        "start", step, **{"job_nodes": nodes, "world_size": 8 * len(nodes), "mode": "protect"} | fields
    )


def incident(step, verdict, node, **fields):
    action = "stop" if verdict in ("hardware", "inconclusive") else "recompute"
    usual = {"verdict": verdict, "check": "layer_audit", "action": action, "protect_action": action}
    usual |= {"ranks": [3], "nodes": [node], "devices": [f"GPU-{node}"], "moment": "step"}
    usual |= {
        "evidence": [{"reason": "Rank 3 was outvoted."}],
        "tensor": "decoder.layers.0.mlp.linear_fc1.output",
    }
    return event("incident", step, **usual | fields)


def write_events(folder, events, state="running", strikes=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "events.jsonl").write_text("".join(json.dumps(item) + "\n" for item in events))
    status = {"schema": 1, "time": "2999-01-01T00:00:00+00:00", "state": state, "overhead": 0.0}
    status |= {"step": events[-1]["step"] if events else 0, "steps_since_clean_audit": 0, "recomputes": 0}
    status |= {"checks": {}, "incidents": {}, "strikes": strikes or {}}
    (folder / "status.json").write_text(json.dumps(status))
    return folder


def large_run(folder, launches=20, incidents=250):
    """16,384 ranks."""
    draw, nodes, events = random.Random(0), [f"node{n}" for n in range(2048)], []
    for launch in range(launches):
        first, run, few = 1 + launch * 9000, str(launch), nodes[::29]
        events.append(start(list(nodes), first, run=run))
        for step in sorted(draw.sample(range(first, first + 9000), incidents)):
            events.append(incident(step, draw.choice(["transient", "software"]), draw.choice(few), run=run))
        bad = nodes.pop(draw.randrange(len(nodes)))
        events.append(incident(first + 9999, "hardware", bad, run=run, suspect_from=first + 9000))
        nodes.append(f"spare{launch}")
    write_events(folder, events, "stopped")
    (folder / "verdict.json").write_text(json.dumps(events[-1] | {"kind": "verdict"}))
    return folder


def faulty(fault, protection, mode="once", site=None, **fields):
    place = {"kernel": "mlp.linear_fc1", "phase": "forward", "pattern": "flip:sign", "field": "sign"} | (
        site or {}
    )
    site = FaultSite(id=f"f{fault}", spec=f"rank=1,mode={mode}", mode=mode, rank=1, onset=3, **place)
    usual = {
        "role": "faulty",
        "precision": "bf16",
        "seed": 1,
        "twin": "twin",
        "strikes": 1,
        "first_strike": 3,
    }
    return Run(
        id=f"f{fault}-{protection.encode().hex()}", protection=protection, fault=site, **usual | fields
    )


def fault_free(run_id, role, protection, **fields):
    return Run(id=run_id, role=role, precision="bf16", seed=1, protection=protection, twin="twin", **fields)


def study(protections, planned, name="study"):
    return StudyRecord(
        **{
            "name": name,
            "digest": "0",
            "model": "tiny",
            "data": name,
            "device": "cpu",
            "ranks": 3,
            "steps": 8,
        },
        **{"precisions": ["bf16"], "seeds": [1], "planned_runs": planned},
        protections={protection: [protection] for protection in protections},
    )


def write_campaign(folder, record, runs):
    results.write_study(folder, record)
    for run in runs:
        results.write_run(folder, run)
    return folder


def random_runs(faults, protections, kernels, steps, outcomes=results.OUTCOMES):
    draw = random.Random(0)

    def curves(odd):
        values = [5 / (1 + step / 20) + draw.random() / 9 for step in range(steps)]
        spiked = [*values[:3], odd, *values[4:]] if odd != 0 else values
        return Curves(
            loss=spiked, gradient_norm=spiked, largest_logit=values, weight_distance=[0.0, *spiked[1:]]
        )

    yield fault_free("twin", "twin", "none", curves=curves(0))
    for fault in range(faults):
        site = {"kernel": kernels[fault % len(kernels)], "phase": draw.choice(["forward", "weight_grad"])}
        site |= {"field": draw.choice(["exponent", "mantissa"]), "bit": draw.randrange(7)}
        mode, precision = draw.choice(["once", "permanent"]), draw.choice(["bf16", "fp16", "fp8"])
        odd = [math.nan, math.inf, 1.7e308, None, -math.inf, 900.0][fault % 6]
        for strength, protection in enumerate(protections):
            found = draw.random() < strength / len(protections)
            fields = {"detected": found, "steps_to_detection": draw.randrange(9) if found else None}
            fields |= {"outcome": "unaffected" if found else outcomes[fault % len(outcomes)], "loss_gap": odd}
            yield faulty(fault, protection, mode, site, precision=precision, curves=curves(odd), **fields)
