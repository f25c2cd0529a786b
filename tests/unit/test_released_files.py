"""What a release has stored opens whole: every field is read, and commands say what that release said."""

import dataclasses
import json
import re
import shutil
from datetime import UTC, datetime

import pytest
import torch

from helpers.controller_servers import instance_id
from helpers.controller_site import HYPERPOD
from helpers.outside import require
from helpers.released import BUNDLES, RELEASED, copied, json_lines, like, unpacked
from helpers.report_cases import report, rows
from megatron_sdc import cli
from megatron_sdc.config import SDCConfig
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.core.startup_block import Plan
from megatron_sdc.formats.checkpoints.catalog import Catalog
from megatron_sdc.formats.device_ledger import DeviceLedger
from megatron_sdc.formats.events import (
    EventFiles,
    Header,
    IncidentFields,
    JobFields,
    StartFields,
    SummaryFields,
    latest_events,
)
from megatron_sdc.formats.identity import Identity
from megatron_sdc.formats.io import parse, to_json
from megatron_sdc.formats.status import as_prometheus_text, read_metrics
from megatron_sdc.formats.verdict_file import read_verdict_file
from megatron_sdc.lab.campaign.results import read_campaign
from megatron_sdc.lab.faults.injector import Injector
from megatron_sdc.lab.faults.spec import parse_fault
from megatron_sdc.lab.faults.strike_log import StrikeLog
from megatron_sdc.ops.controller.state import StateFolder
from megatron_sdc.ops.diagnosis import bundle
from megatron_sdc.ops.supervisor.restarts import Restarts
from megatron_sdc.verdict.types import Action, Attribution, Incident, Verdict

SOON_AFTER = datetime(2026, 12, 29, 7, tzinfo=UTC)


@pytest.fixture
def clock():
    """Strikes, verdicts and requests lapse, so the tests read them on the day when they were written."""
    require("time_machine")
    import time_machine

    with time_machine.travel(SOON_AFTER) as clock:
        yield clock


@pytest.fixture
def sdc(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copied("sdc", tmp_path)


def stored(path):
    """The fields of a JSON file, besides those that every format has."""
    return {
        key: value for key, value in json.loads(path.read_text()).items() if key not in ("schema", "time")
    }


def assert_holds(found, expected):
    found = dataclasses.asdict(found) if dataclasses.is_dataclass(found) else found
    assert like(found, expected) == expected


def printed(name):
    return stored(RELEASED / "printed" / f"{name}.json")


def says(command, capsys, code=0):
    assert cli.main([*command.split(), "--json"]) == code
    return json.loads(capsys.readouterr().out)


def test_status_reads_the_figures_the_verdict_and_the_incidents(sdc, capsys):
    expected = printed("status")
    del expected["seconds_since_update"]
    found = says("status sdc", capsys, code=1)
    assert_holds(found, expected)
    assert_holds(found["figures"], stored(sdc / "status.json"))
    assert found["verdict"] == expected["verdict"]


def test_the_metrics_keep_their_names_labels_and_values(sdc):
    def lines(text):
        return set(re.sub(r'dir="[^"]*"', "", text).splitlines())

    before = (sdc / "metrics.prom").read_text()
    seconds = int(before.split()[-1])
    assert lines(before) <= lines(as_prometheus_text(read_metrics(sdc)[0], sdc, seconds))


def test_every_event_is_read_and_a_new_launch_keeps_them_and_the_verdict(sdc):
    events, verdict = json_lines(sdc / "events.jsonl"), (sdc / "verdict.json").read_bytes()
    assert [event["kind"] for event in events] == ["start", "incident", "incident", "summary"]
    files = EventFiles(sdc)
    files.open()
    files.append(notice := files.record("notice", 23, {"check": "pause", "text": "later"}))
    assert_holds(latest_events(sdc, ("start", "incident", "summary", "notice"), 99), [*events, notice])
    assert (sdc / "verdict.previous.json").read_bytes() == verdict


def test_the_schemas_of_events_and_the_verdict_have_every_stored_field(sdc):
    schemas = {"start": StartFields, "incident": IncidentFields, "summary": SummaryFields}
    for event in json_lines(sdc / "events.jsonl"):
        found = {"schema": 1}
        for schema in (Header, JobFields, schemas[event["kind"]]):
            found |= to_json(parse(schema, event, "events.jsonl"))
        assert_holds(found, event)
    assert_holds(to_json(read_verdict_file(sdc)), stored(sdc / "verdict.json"))


def test_events_and_the_verdict_are_written_with_the_same_keys_and_types(sdc, tmp_path, monkeypatch):
    def types(record):
        return {key: type(value) for key, value in record.items()}

    monkeypatch.setenv("MEGATRON_SDC_LAUNCH", "a launch")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    reporter = Reporter(SDCConfig(), [Identity("n1", "cpu:0", "cpu")], EventFiles(tmp_path), speaks=True)
    plan = Plan(planning=None, audited_share=0, checks=(), estimated_cost=0.0, blind_spots=())
    reporter.start(1, plan, "one rank", saves_on_request=True)
    found = Attribution(
        verdict=Verdict.HARDWARE, check="weights", reason="Why.", ranks=(0,), tensor="a", suspect_from=2
    )
    reporter.incidents(
        [Incident(step=5, verdict=found.verdict, action=Action.STOP, attempts=1, attributions=(found,))]
    )
    reporter.resume_point(1, "a restart resumes from step 1")
    reporter.summary(5, {})
    start, _, stop, summary = json_lines(sdc / "events.jsonl")
    written = json_lines(tmp_path / "events.jsonl")
    assert (written[0].pop("saves_on_request"), written[2].pop("interrupted")) == (True, False)
    assert list(map(types, written)) == list(map(types, [start, stop, summary]))
    assert types(written[1]["evidence"][0]) == types(stop["evidence"][0])
    assert types(stored(tmp_path / "verdict.json")) == types(stored(sdc / "verdict.json"))


def test_the_report_of_a_run_has_its_incidents(sdc):
    require("matplotlib", "jinja2")
    page = report(sdc).read_text()
    assert "take n1 out of service, then resume from a checkpoint of step 17 or earlier" in page
    assert_holds(rows(sdc / "report" / "incidents.csv"), rows(RELEASED / "printed" / "incidents.csv"))


def test_the_device_ledger_is_listed_whole_and_its_quarantine_lasts(sdc, clock, capsys):
    assert_holds(says("ledger list sdc/ledger", capsys), printed("ledger"))
    clock.move_to(SOON_AFTER.replace(year=2036))
    ledger = DeviceLedger(sdc / "ledger")
    assert (ledger.quarantined_nodes(), ledger.problems) == (["n1"], [])


def test_the_supervisors_state_is_read(sdc):
    assert_holds(Restarts.read(sdc), stored(sdc / "supervisor.json"))


def test_a_strike_log_is_continued_with_lines_of_the_same_fields(sdc):
    (before,) = json_lines(path := sdc / "injected-1.jsonl")
    injector = Injector(log=StrikeLog(path))
    site = injector.add(parse_fault("rank=1,step=3,pattern=nan,index=482"), before["place"])
    injector.begin_step(3)
    site.visit(torch.full((1024,), 0x3D17, dtype=torch.int16).view(torch.bfloat16))
    kept, added = json_lines(path)
    assert kept == before
    assert_holds(added, before)
    assert all(line.keys() <= added.keys() for line in json_lines(sdc / "injected-2.jsonl"))


def test_checkpoints_keep_their_status(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved = unpacked("checkpoints/stopped", tmp_path)
    assert_holds(says("checkpoints saved", capsys), printed("checkpoints"))
    assert_holds(Catalog(saved).marks[20], stored(saved / "sdc_ledger.json")["marks"]["20"])


@pytest.mark.parametrize(
    ("name", "step", "status", "reason"),
    [
        ("stopped", 1, "safe", ""),
        ("model_parallel", 2, "safe", ""),
        ("paused", 3, "unverified", "the checks were paused"),
    ],
)
def test_a_checkpoints_record_is_read(tmp_path, name, step, status, reason):
    checkpoint = Catalog(unpacked(f"checkpoints/{name}", tmp_path)).checkpoint(step)
    assert (checkpoint.status, checkpoint.reason) == (status, reason)
    assert_holds(checkpoint.record, stored(checkpoint.path / "sdc_record.json"))


def test_the_controllers_request_and_approval_are_read(tmp_path, capsys):
    state = copied("controller", tmp_path)
    (request,), (path,) = StateFolder(state).requests().values(), (state / "requests").iterdir()
    assert_holds(
        json.loads(json.dumps(dataclasses.asdict(request), default=datetime.isoformat)), stored(path)
    )
    assert cli.main(["approve", "--state", str(state)]) == 0
    assert capsys.readouterr().out == (RELEASED / "printed" / "approve.txt").read_text()


def test_the_controller_acts_once_on_a_stored_verdict(clock, site):
    shutil.copytree(RELEASED / "sdc", site.job)
    site.control("--apply")
    assert site.updates() == [("n1", "DRAIN")]
    assert site.control("--apply") == "Nothing to do.\n"


def test_the_controller_carries_out_a_stored_approval_and_repeats_nothing(clock, site):
    require("boto3")
    shutil.copytree(RELEASED / "sdc", site.job)
    shutil.copytree(RELEASED / "controller", site.state)
    site.state.chmod(0o700)
    site.set_node("n1", state="IDLE+DRAIN", reason="drained earlier")
    before = site.log()
    assert "as approved by ada" in site.control(*HYPERPOD, "--apply")
    assert (site.updates(), site.aws.replaced) == ([], [instance_id(1)])
    assert site.log()[: len(before)] == before


@pytest.mark.parametrize("name", BUNDLES)
def test_evidence_is_read_with_all_its_tensors(tmp_path, name):
    require("safetensors")
    from safetensors import safe_open

    paths = bundle.find(unpacked(f"evidence/{name}", tmp_path), None)
    assert len(paths) == 2
    for evidence in map(bundle.read, paths):
        assert (evidence.about.form, evidence.about.part) == BUNDLES[name]
        with safe_open(evidence.path, framework="pt") as file:
            assert_holds(evidence.about, json.loads(file.metadata()["about"]))
            names = set(file.keys()) - {"outline"}
            sizes = {file.get_tensor(name).numel() for name in names}
        contents = [evidence.contents(top, torch.device("cpu")) for top in {n.split("/")[0] for n in names}]
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(contents) if torch.is_tensor(leaf)]
        assert (len(tensors), {tensor.numel() for tensor in tensors}) == (len(names), sizes)


def test_a_campaigns_study_and_runs_are_read():
    folder = RELEASED / "campaign" / "results"
    campaign, paths = read_campaign(folder), sorted((folder / "runs").iterdir())
    assert_holds(campaign.study, stored(folder / "study.json"))
    assert len(paths) == campaign.study.planned_runs == 10
    for run, path in zip(campaign.runs, paths, strict=True):
        # The files hold NaN and Inf as text.
        found = json.loads(json.dumps(dataclasses.asdict(run)), parse_constant=lambda word: str(float(word)))
        assert_holds(found, stored(path))


def test_a_campaign_is_still_that_of_its_study_file_and_gives_the_same_tables(tmp_path, monkeypatch, capsys):
    require("tqdm", "matplotlib", "jinja2")
    monkeypatch.chdir(folder := copied("campaign", tmp_path))
    assert cli.main(["campaign", "study.toml", "--dir", "results"]) == 0
    assert "10 runs are done" in capsys.readouterr().out
    report(folder / "results")
    for name in ("runs.csv", "curves.csv"):
        assert_holds(rows(folder / "results" / "report" / name), rows(RELEASED / "printed" / name))
