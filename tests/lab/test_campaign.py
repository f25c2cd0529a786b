"""The short campaign, on real ranks."""

import math

import pytest

from helpers.campaign_fresh import run_fresh
from helpers.campaigns import COMMAND, SHORT, campaign, of, write
from helpers.outside import require
from helpers.processes import run_command

pytestmark = pytest.mark.thorough

require("tqdm")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("short")


@pytest.fixture(scope="module")
def short(folder):
    return campaign(SHORT, folder)


def test_the_tiny_gpt_learns_real_text(short):
    assert len(short.runs) == short.study.planned_runs == 12 + 15 + 45
    twins = [run for run in short.runs if run.role == "twin"]
    assert len({twin.perplexity for twin in twins}) == 12
    for twin in twins:
        assert twin.curves.loss[0] > 5 and twin.perplexity < 30
        assert all(0 < logit < 100 for logit in twin.curves.largest_logit)


def test_a_run_without_a_fault_is_its_twin(short):
    runs = {run.id: run for run in short.runs}
    clean = [run for run in short.runs if run.role == "clean"]
    assert len(clean) == 15
    for run in clean:
        assert run.curves == runs[run.twin].curves
        assert (run.corrupted_steps_kept, run.loss_gap) == (0, 0)
        assert (run.outcome, run.ranks_named) == ("unaffected", [])


def test_no_healthy_rank_is_blamed(short):
    assert [run.id for run in short.runs if run.healthy_ranks_blamed] == []


def test_a_one_off_fault_stays_unless_the_step_is_recomputed(short):
    precisions = ["bf16", "fp8"]
    for run in of(short, "scale:10000", "none", precisions) + of(short, "scale:10000", "aws", precisions):
        assert (run.detected, run.corrupted_steps_kept) == (False, 11)
        assert min(run.curves.weight_distance) > 0
    # In FP16 it overflows, and Megatron skips the step.
    for run in of(short, "scale:10000", "defaults", precisions):
        assert (run.steps_to_detection, run.corrupted_steps_kept, run.loss_gap) == (0, 0, 0)
        assert (run.ending, run.ranks_named) == ("finished", [1])


def test_a_fault_in_the_last_bit_takes_an_audit(short):
    for run in of(short, "flip:mantissa:0", "aws"):
        assert (run.ending, run.steps_to_detection, run.detected_by) == ("stopped", 5, "microbatch_audit")
        # Steps 15 to 19 were corrupted, but the verdict sends the restart to before them.
        assert (run.resumed_from, run.corrupted_steps_kept, run.loss_gap, run.ranks_named) == (9, 0, 0, [0])
    for protection in ("none", "megatron", "update_rule"):
        for run in of(short, "flip:mantissa:0", protection):
            assert (run.detected, run.corrupted_steps_kept, run.outcome) == (False, 12, "unaffected")


def test_a_fault_stays_live_in_the_recompute(short):
    def strikes_at_onset(run):
        # Later, the weights may be NaN. Whether a NaN over a NaN changes a bit depends on the CPU's kernels.
        [record] = (record for record in run.strike_log if record["step"] == run.fault.onset)
        return record["strikes"]

    for run in of(short, "nan", "none"):
        assert (run.outcome, run.ending, run.loss_gap, strikes_at_onset(run)) == ("crash", "crash", None, 2)
    for run in of(short, "nan", "update_rule"):
        assert (run.outcome, run.steps_to_detection, strikes_at_onset(run)) == ("crash", 0, 4)
    # FP16 skips each step, so its weights stay finite and all 12 steps are struck.
    for protection, strikes in (("none", 24), ("update_rule", 48)):
        assert [run.strikes for run in of(short, "nan", protection, ["fp16"])] == [strikes]
    for run in of(short, "nan", "defaults") + of(short, "nan", "megatron", ["bf16", "fp8"]):
        assert (run.outcome, run.ending, run.last_step, run.ranks_named) == ("unaffected", "stopped", 14, [2])


def test_each_run_has_its_own_ledger(short, folder):
    for run in of(short, "nan", "defaults"):
        events = (folder / "records" / run.id / "events.jsonl").read_text()
        assert '"hardware"' in events and '"transient"' not in events
        assert any((folder / "records" / run.id / "ledger").iterdir())
    assert not list((folder / "records").glob("clean-*/verdict.json"))


@pytest.mark.parametrize(
    ("precision", "protection"),
    [("fp8", "defaults"), ("fp8", "aws"), ("fp16", "update_rule"), ("bf16", "megatron")],
)
def test_reused_ranks_give_the_bits_of_fresh_ones(short, tmp_path, precision, protection):
    # This run is the last of its series: its ranks have been through a NaN, and a stop or a crash.
    [reused] = of(short, "scale:10000", protection, [precision])
    fresh = run_fresh(SHORT, reused.id, tmp_path)
    losses, norms, logits, *_ = zip(*fresh["steps"][reused.fault.onset - 1 :], strict=True)
    curves = reused.curves
    assert (list(losses), list(norms), list(logits)) == (
        curves.loss,
        curves.gradient_norm,
        curves.largest_logit,
    )
    assert math.exp(fresh["held_out_loss"]) == pytest.approx(reused.perplexity, rel=1e-14)
    assert [check for _, check, _ in fresh["alarms"]] == ([reused.detected_by] if reused.detected else [])


def test_a_finished_campaign_is_not_run_again_nor_mixed_with_another(short, folder, tmp_path):
    assert campaign(SHORT, folder).runs[0] == short.runs[0]
    changed = write(tmp_path, SHORT.read_text().replace("steps = 26", "steps = 27"))
    code, said = run_command([*COMMAND, changed, "--dir", folder])
    assert code == 2 and "holds a study that differs in steps" in said
