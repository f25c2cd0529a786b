"""`megatron-sdc report`: its mistakes, sizes and tables, with no browser."""

import dataclasses
import math
import sys
from unittest import mock

import pytest

from helpers.outside import require
from helpers.processes import run_command
from helpers.report_cases import incident, random_runs, report, start, study, write_campaign, write_events
from megatron_sdc.formats.curve import Stretch, append_stretch
from megatron_sdc.lab.campaign.summary import share

require("matplotlib", "jinja2")

from megatron_sdc.lab.campaign.tables import share_cell
from megatron_sdc.ops.html.drawing import thinned
from megatron_sdc.ops.html.output import as_csv

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def test_more_runs_do_not_make_a_large_page(tmp_path):
    runs = list(random_runs(200, ["none", "ours"], ["a"], steps=8, outcomes=["crash"]))
    long = dataclasses.replace(runs[0].curves, loss=[math.sin(step) for step in range(20_000)])
    runs[0] = dataclasses.replace(runs[0], curves=long)
    page = report(write_campaign(tmp_path, study(["none", "ours"], len(runs)), runs))
    assert page.stat().st_size < 250_000
    assert "The first 50 of" in page.read_text()


def test_thinning_keeps_a_spike_a_dip_and_a_nan():
    odd = {777: 9.0, 778: -9.0, 779: math.nan}
    kept = dict(thinned([(step, odd.get(step, 0.0)) for step in range(10_000)]))
    assert len(kept) <= 300
    assert (kept[777], kept[778], math.isnan(kept[779])) == (9, -9, True)


def test_a_runs_page_has_its_curves_and_the_work_that_was_lost_and_saved(tmp_path):
    nodes = ["n1", "n2"]
    # Step 131 is repaired. The stop at step 290 leaves a rescue of step 280, and the next launch crashes.
    events = [
        start(nodes),
        incident(131, "transient", "n1", attempts=2),
        incident(290, "hardware", "n2", attempts=3),
    ]
    events += [start(nodes, 281, run="b"), start(nodes, 301, run="c")]
    write_events(tmp_path, events)
    for run, steps, saves in (("a", range(1, 290), [100, 200]), ("b", range(281, 308), [300])):
        values = {"losses": [1 / step for step in steps], "gradient_norms": [None] * len(steps)}
        append_stretch(tmp_path, Stretch(run=run, steps=[*steps], step_seconds=225, saves=saves, **values))
    with (tmp_path / "curve.jsonl").open("a") as file:
        file.write('{"schema": 1, "run": "a", "steps": [1], "losses": []}\n{"sche')
    page = report(tmp_path).read_text()
    # A step takes 16 GPUs a sixteenth of an hour.
    assert f"<dd>{1 + 2 + 10 + 7} steps, about 20.00 GPU-hours: computed again" in page
    assert f"<dd>{30 + 80} steps, about 110.00 GPU-hours: kept" in page
    assert (page.count("The loss by step"), page.count("The gradient norm by step")) == (2, 0)


def test_nearly_all_is_not_shown_as_all():
    figures = [share_cell(share(n < hits for n in range(5000)))[0] for hits in (0, 1, 4999, 5000)]
    assert figures == ["0%", "0.1%", "99.9%", "100%"]


def test_no_text_in_a_csv_is_a_formula():
    written = as_csv(["a"], [["=1", "+1", "-1", "@a", " =1", "\t=1", 'a";=1', ["=1", 2], -1.5, None]])
    assert (
        written.decode().splitlines()[1]
        == r""""'=1","'+1","'-1","'@a","' =1","\t=1","a"";=1","'=1 2",-1.5,"""
    )


def test_mistakes_are_named_and_leave_the_last_report(tmp_path, capsys):
    def error(*words):
        with pytest.raises(SystemExit, match="2"):
            report(*words)
        return capsys.readouterr().err

    assert "no events.jsonl" in error(tmp_path / "missing")
    run = write_events(tmp_path / "run", [])
    assert "give another --out" in error(run, "--out", run / "events.jsonl")
    assert "--checkpoints: cannot read" in error(run, "--checkpoints", tmp_path / "missing")
    with mock.patch.dict(sys.modules, jinja2=None):
        assert 'needs jinja2: in the project, pip install ".[report]"' in error(run)
    campaign = write_campaign(tmp_path / "campaign", study(["none"], 1), [])
    assert "is for a training run" in error(campaign, "--checkpoints", run)
    page = report(campaign)
    before = page.read_bytes()
    (campaign / "runs" / "torn.json").write_text('{"schema": 1, "id"')
    assert "torn.json is cut short" in error(campaign)
    assert page.read_bytes() == before


def test_it_needs_no_torch(tmp_path):
    write_events(tmp_path / "run", [start(["a"]), incident(2, "hardware", "a")])
    script = "import sys; sys.modules['torch'] = None; from megatron_sdc import cli; cli.main(sys.argv[1:])"
    code, output = run_command([sys.executable, "-c", script, "report", tmp_path / "run", "--out", tmp_path])
    assert code == 0, output
    assert "take a out of service" in (tmp_path / "report.html").read_text()
