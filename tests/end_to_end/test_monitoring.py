"""The figures that a run publishes, `megatron-sdc status`, and the pause switch."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import ROOT
from helpers.jobs import EVERYTHING, PLAIN, SHARDED, launch, protect
from helpers.outside import require
from helpers.slurm_jobs import write_program
from megatron_sdc import cli
from megatron_sdc.formats.checkpoints.catalog import Catalog
from megatron_sdc.formats.curve import read_stretches
from megatron_sdc.formats.status import as_prometheus_text, read_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    flags = f"{PLAIN} {protect(layer=4)} --tensorboard-dir board"
    folder = tmp_path_factory.mktemp("monitored")
    job = launch(folder, flags, faults=["rank=1,step=3,pattern=nan"], quirks="wandb_prints")
    assert job.outcomes == [(3, "transient", [1], "recompute")]
    return job


@pytest.fixture
def folder(job, tmp_path):
    return shutil.copytree(job.folder / "sdc", tmp_path / "my run" / "sdc")


def status(folder, capsys, code=0):
    assert cli.main(["status", str(folder), "--json"]) == code
    return json.loads(capsys.readouterr().out)


def samples(text):
    require("prometheus_client")
    from prometheus_client.parser import text_string_to_metric_families

    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_megatrons_log_line_has_the_counters(job):
    lines = [line for line in job.logs[-1].splitlines() if " iteration " in line and "lm loss" in line]
    assert "sdc incidents: 0 |" in lines[1]
    counters = "sdc steps since clean audit: 2 | sdc incidents: 1 | sdc strikes: 1 | sdc recomputes: 1 |"
    assert f"sdc checks: {sum(job.checks.values())} | {counters} sdc overhead: " in lines[5]


def test_tensorboard_and_wandb_have_them(job):
    board = EventAccumulator(str(job.folder / "board")).Reload()
    assert [point.value for point in board.Scalars("sdc/recomputes")] == [0, 0, 1, 1, 1, 1]
    assert [point.value for point in board.Scalars("sdc/steps-since-clean-audit")] == [0, 1, 2, 0, 1, 2]
    assert board.Scalars("sdc/overhead")[-1].value > 0
    logged = [json.loads(line[6:]) for line in job.logs[-1].splitlines() if line.startswith("wandb ")]
    assert [(step, row["sdc/strikes"]) for step, row in logged if "sdc/strikes" in row][1:3] == [
        (2, 0),
        (3, 1),
    ]


def test_prometheus_reads_the_text_file(job):
    found = {
        (
            sample.name.removeprefix("megatron_sdc_"),
            *(v for k, v in sample.labels.items() if k != "dir"),
        ): sample.value
        for sample in samples((job.folder / "sdc" / "metrics.prom").read_text())
    }
    assert found["checks_total", "layer_audit"] == 2
    assert (found["incidents_total", "transient"], found["incidents_total", "hardware"]) == (1, 0)
    assert found["strikes",] == found["device_strikes", "node1/cpu:1"] == found["recomputes_total",] == 1
    assert (found["steps_since_clean_audit",], found["state", "finished"]) == (2, 1)
    assert found["overhead_ratio",] > 0


def test_a_folders_name_stays_text_in_the_metrics(folder):
    name = '/a "b" \\ c\n}'
    text = as_prometheus_text(read_metrics(folder)[0], Path(name), 0)
    assert {sample.labels["dir"] for sample in samples(text)} == {name}


def test_status_for_people_and_for_scripts(folder, capsys):
    assert cli.main(["status", str(folder.parent)]) == 0
    said = capsys.readouterr().out
    for line in (
        "state:        finished",
        "strikes:      node1/cpu:1 1",
        "step 3: transient, ranks [1], recompute",
    ):
        assert line in said
    found = status(folder, capsys)
    assert (found["schema"], found["verdict"], found["problems"]) == (1, None, [])
    assert (found["figures"]["step"], found["figures"]["recomputes"]) == (6, 1)


def test_status_of_a_stopped_job(train, tmp_path, capsys):
    train(f"{PLAIN} {protect(layer=1)}", faults=["rank=2,layer=all,step=2,mode=permanent,pattern=scale:9"])
    found = status(tmp_path, capsys, code=1)
    assert (found["state"], found["verdict"]["nodes"]) == ("stopped", ["node2"])
    assert found["figures"]["incidents"]["hardware"] == 1
    (tmp_path / "sdc" / "verdict.json").rename(tmp_path / "sdc" / "verdict.previous.json")
    assert status(tmp_path, capsys)["state"] == "restarting"


def test_a_stop_reaches_tensorboard_and_the_hook_and_the_counters_go_on(train, tmp_path, capsys):
    flags = f"{PLAIN} {protect(layer=1)} --tensorboard-dir board --save saved --load saved --save-interval 2"
    flags += " --sdc-dir sdc --sdc-on-quarantined warn --sdc-hook=./hook"
    write_program(tmp_path / "hook", "cat >>hooked.jsonl", "exit 3")
    faults = ["rank=1,step=2,pattern=nan", "rank=2,step=4,mode=permanent,pattern=nan"]
    first = train(flags, faults=faults)
    first.assert_exit(86)
    hooked = map(json.loads, (tmp_path / "hooked.jsonl").read_text().splitlines())
    assert [(event["step"], event["action"]) for event in hooked] == [(2, "recompute"), (4, "stop")]
    assert first.log.count("the hook failed with exit code 3") == 2
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [(point.step, point.value) for point in board.Scalars("sdc/stopped")][-2:] == [(3, 0), (4, 1)]
    (text,) = board.Tensors("sdc/verdict/text_summary")
    assert text.tensor_proto.string_val == [b"hardware verdict at step 4, on node2"]
    before = status(tmp_path, capsys, code=1)["figures"]

    second = train(flags)
    after = status(tmp_path, capsys)["figures"]
    assert (after["incidents"], after["recomputes"]) == (before["incidents"], before["recomputes"])
    assert (after["incidents"]["hardware"], after["incidents"]["transient"]) == (1, 1)
    assert after["checks"]["layer_audit"] == before["checks"]["layer_audit"] + second.checks["layer_audit"]
    points = [
        pair for one in read_stretches(tmp_path / "sdc") for pair in zip(one.steps, one.losses, strict=True)
    ]
    logged = re.search(r"iteration +5/.*lm loss: (\S+)", second.log)[1]
    assert points[-1] == (5, pytest.approx(float(logged)))


def test_a_request_saves_and_exits_with_no_signal(train, clean, tmp_path, capsys):
    flags = f"{SHARDED} {protect()} --save saved --load saved --save-interval 100 --sdc-dir sdc"
    (tmp_path / "sdc").mkdir()
    (tmp_path / "sdc" / "save_and_exit").touch()
    train(flags).assert_exit(0)
    assert (status(tmp_path, capsys)["state"], Catalog(tmp_path / "saved").steps) == ("interrupted", [1])
    assert not (tmp_path / "sdc" / "save_and_exit").exists()
    train(f"{flags} --exit-duration-in-mins -1").assert_exit(0)
    assert (status(tmp_path, capsys)["state"], Catalog(tmp_path / "saved").steps) == ("interrupted", [1, 2])
    job = train(flags)
    job.assert_same_as(clean(SHARDED), 6)
    assert status(tmp_path, capsys)["state"] == "finished"
    assert job.events("start")[-1]["saves_on_request"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending", ["--train-iters 1 --exit-duration-in-mins -1", "--train-iters 3 --iterations-to-skip 3"]
)
def test_a_run_with_no_step_left_has_finished(train, tmp_path, capsys, ending):
    flags = f"{PLAIN} {protect()} --save saved --save-interval 100 --sdc-dir sdc --lr-warmup-iters 0"
    train(f"{flags} {ending}", ranks=1).assert_exit(0)
    assert status(tmp_path, capsys)["state"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("skips", [[], ["--iterations-to-skip", "1", "2"]], ids=["trained", "skipped"])
@pytest.mark.thorough("skipped")
def test_megatrons_exit_at_a_new_batch_size_is_not_the_end_of_training(train, tmp_path, capsys, skips):
    flags = (
        f"{SHARDED} {protect()} --save saved --load saved --save-interval 100 --sdc-dir sdc --train-iters 4"
    )
    for state, step in (("interrupted", 2), ("finished", 4)):
        job = train([*flags.split(), *skips, "--step-batch-size-schedule", "0:4 256:8"], ranks=2)
        job.assert_exit(0)
        assert (status(tmp_path, capsys)["state"], Catalog(tmp_path / "saved").steps[-1]) == (state, step)
        assert job.events("summary")[-1]["interrupted"] == (state == "interrupted")


def test_the_alerts_use_only_metrics_that_a_job_writes(job):
    written = {sample.name for sample in samples((job.folder / "sdc" / "metrics.prom").read_text())}
    (group,) = yaml.safe_load((ROOT / "deploy" / "alerts.yaml").read_text())["groups"]
    used = {name for rule in group["rules"] for name in re.findall(r"megatron_sdc_\w+", rule["expr"])}
    assert len(used) == 5 and used < written


def test_a_job_that_has_crashed_does_not_look_as_if_it_ran(folder, capsys):
    path = folder / "status.json"
    old = {"state": "running", "time": "2020-01-01T00:00:00+00:00"}
    path.write_text(json.dumps(json.loads(path.read_text()) | old))
    assert status(folder, capsys)["state"] == "silent"


@pytest.mark.parametrize(("content", "cause"), [(None, "it has no status.json"), ('{"sch', "is cut short")])
def test_status_without_figures_still_shows_the_events(folder, capsys, content, cause):
    (folder / "status.json").write_text(content) if content else (folder / "status.json").unlink()
    with (folder / "events.jsonl").open("a") as file:
        file.write('{"schema": 1, "kind": "inci')
    found = status(folder, capsys)
    assert (found["state"], len(found["latest_events"])) == ("unknown", 1)
    assert cause in found["problems"][0]


@pytest.mark.parametrize("command", ["status", "pause"])
def test_a_wrong_folder_is_an_error(tmp_path, capsys, command):
    with pytest.raises(SystemExit):
        cli.main([command, str(tmp_path)])
    assert "give the job's --sdc-dir" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_pause_changes_nothing_and_the_checks_come_back(train, clean, tmp_path):
    flags = f"{SHARDED} {EVERYTHING} --save saved --save-interval 2 --sdc-dir sdc"
    job = train(
        flags, quirks="paused_for_steps_3_and_4", faults=["rank=1,phase=optimizer,step=5,pattern=scale:2"]
    )
    assert [(notice["step"], notice["check"]) for notice in job.events("notice")] == [
        (3, "pause"),
        (5, "pause"),
    ]
    assert job.log.count("sdc PAUSED |") == 2
    assert job.outcomes == [(5, "transient", [1], "recompute")]
    assert job.checks["layer_audit"] == 4 + 1
    job.assert_same_as(clean(SHARDED), 6)
    catalog = Catalog(tmp_path / "saved")
    assert [catalog.checkpoint(step).reason for step in (2, 4, 6)] == ["", "the checks were paused", ""]
    train(f"{flags} --load saved --ckpt-step 4").assert_same_as(clean(SHARDED), 6)
    assert Catalog(tmp_path / "saved").checkpoint(6).status == "safe"


def test_a_fault_that_began_in_a_pause_puts_the_pause_in_doubt(train):
    fault = "rank=1,layer=all,phase=weight_grad,step=3,mode=permanent,pattern=scale:9"
    job = train(f"{PLAIN} {protect(microbatch=2)}", quirks="paused_for_steps_3_and_4", faults=[fault])
    assert job.outcomes == [(5, "hardware", [1], "stop")]
    assert job.verdict["suspect_from"] == 2
