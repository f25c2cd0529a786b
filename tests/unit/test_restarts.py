"""The supervisor's decisions and its state file, with no cluster."""

import subprocess
import sys

import pytest

from helpers.checkpoints import save
from helpers.scripts import stand_in
from megatron_sdc import SDCError, cli
from megatron_sdc.formats.checkpoints.catalog import Catalog
from megatron_sdc.formats.checkpoints.marks import DAMAGED, SUSPECT, Mark
from megatron_sdc.formats.verdict_file import read_verdict_file
from megatron_sdc.ops.supervisor.restarts import (
    STATE_FILE,
    Restarts,
    distrust_checkpoints,
    saved_step,
    why_incurable,
)
from megatron_sdc.verdict.types import Verdict


@pytest.fixture
def stop(tmp_path):
    def stop(verdict, *nodes, **fields):
        stand_in.write_verdict(tmp_path, verdict=verdict, nodes=nodes, **fields)
        return read_verdict_file(tmp_path)

    return stop


def test_each_verdict_is_restarted_or_has_a_reason(stop, tmp_path):
    reasons = {verdict.value: why_incurable(stop(verdict, "n1"), tmp_path) for verdict in Verdict}
    assert {verdict for verdict, why in reasons.items() if not why} == {"hardware", "transient", "transport"}
    unknown = why_incurable(stop("of a later release"), tmp_path)
    assert unknown and unknown not in reasons.values()
    assert why_incurable(stop("hardware"), tmp_path) == "it names no node"


def test_a_checkpoint_verdict_needs_a_mark_and_an_older_checkpoint(stop, tmp_path):
    assert "the same checkpoint" in why_incurable(stop("checkpoint", resume_from=3), tmp_path)
    Catalog(tmp_path).mark({5: Mark(DAMAGED, "a file is missing")})
    assert not why_incurable(stop("checkpoint", resume_from=3), tmp_path)
    assert why_incurable(stop("checkpoint", resume_from=None), tmp_path) == "there is no older checkpoint"


def test_damage_to_a_field_that_is_only_shown_keeps_no_bad_node_in_service(stop):
    assert stop("hardware", "n1", samples=None, evidence=7).bad_nodes == ["n1"]


def test_a_suspect_checkpoint_is_no_progress(tmp_path):
    assert saved_step(tmp_path / "none yet") == 0
    stand_in.save(tmp_path, 3)
    stand_in.save(tmp_path, 6)
    Catalog(tmp_path).mark({6: Mark(SUSPECT, "in doubt")})
    assert saved_step(tmp_path) == 3


@pytest.mark.parametrize(
    ("steps", "device", "resumed"), [((2, 10), "GPU-1", 2), ((2, 10), "GPU-2", 10), ((10,), "GPU-1", 10)]
)
def test_a_device_that_fails_the_preflight_puts_its_last_steps_in_doubt(
    stop, tmp_path, steps, device, resumed
):
    for step in steps:
        save(tmp_path, step)
    said = distrust_checkpoints(stop("hardware", "n1", devices=[device]), tmp_path)
    assert ("steps from 3 on" in said, saved_step(tmp_path)) == (device == "GPU-1", resumed)
    assert (Catalog(tmp_path).checkpoint(10).status == "safe") == (device != "GPU-1")


def test_falling_back_and_catching_up_is_no_progress(stop):
    restarts = Restarts()
    for step in (10, 5, 10):
        restarts.begin("7", 3, step)
        restarts.count(stop("transport"), step)
    assert restarts.stops == 3
    restarts.count(stop("transport"), 11)
    assert restarts.stops == 1


def test_a_job_that_is_catching_up_may_meet_any_number_of_time_limits(stop):
    restarts = Restarts(best_step=100)
    restarts.count(stop("transport"), 10)
    for step in range(10, 60, 10):
        restarts.count_interruption(step, step + 10)
    assert restarts.stops == 1
    restarts.count_interruption(60, 60)
    assert restarts.stops == 2


def test_a_device_from_the_ledger_costs_a_retry_only_when_it_is_met_again(stop):
    restarts = Restarts()
    for node, stops in (("n1", 0), ("n2", 0), ("n2", 1)):
        restarts.count(stop("hardware", node, check="ledger"), 0)
        assert restarts.stops == stops


def test_a_new_job_keeps_the_count_and_forgets_the_rest():
    restarts = Restarts(job="7", node_count=3, bad_nodes=["n1"], best_step=900, stops=2)
    restarts.begin("7", 4, 0)
    assert (restarts.node_count, restarts.bad_nodes, restarts.best_step) == (3, ["n1"], 900)
    restarts.begin("8", 4, 0)
    assert restarts == Restarts(job="8", node_count=4, bad_nodes=[], best_step=0, stops=2)


def test_state_saved_on_windows_is_read(tmp_path):
    restarts, path = Restarts(job="7", node_count=3, bad_nodes=["n1"], stops=2), tmp_path / STATE_FILE
    restarts.write(tmp_path)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Restarts.read(tmp_path) == restarts


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"schema": 1, "jo', "is cut short"), ('{"schema": 2}', "has schema 2"), ('{"schema": 1}', "no valid")],
)
def test_damaged_state_names_the_cause_and_the_way_on(tmp_path, text, cause):
    (tmp_path / STATE_FILE).write_text(text)
    with pytest.raises(SDCError, match=f"{cause}.*To go on, remove"):
        Restarts.read(tmp_path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- torchrun", "SLURM_JOB_ID is not set"),
        ("--", "supervise needs a command"),
        ("--retries -1 -- torchrun", "'-1' is not a whole number"),
    ],
)
def test_a_mistake_is_one_line(monkeypatch, capsys, words, message):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.delenv("SLURM_ARRAY_JOB_ID", raising=False)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["supervise", "--dir=sdc", "--checkpoints=saved", *words.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_supervisor_imports_no_torch():
    code = "import sys, megatron_sdc.cli, megatron_sdc.ops.supervisor.command; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
