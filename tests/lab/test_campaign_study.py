"""Study files, outcomes and stored results. No rank is started."""

import math
import random
from collections import Counter, deque

import pytest
import torch

from helpers import ROOT
from helpers.outside import require
from megatron_sdc import SDCError, cli
from megatron_sdc.lab.campaign import results
from megatron_sdc.lab.campaign.scoring import Alarm, GroundTruth, Spread, classify, detection_fields
from megatron_sdc.lab.campaign.state_snapshot import StateSnapshot
from megatron_sdc.lab.campaign.study import read_study_file
from megatron_sdc.lab.campaign.workload import PRESETS
from megatron_sdc.lab.faults.spec import MODES
from megatron_sdc.verdict.update_rules import ScaleFreeRule

STUDIES = ROOT / "studies"
FAULT = "[[faults]]\npattern = 'nan'\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "study.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_study_file(tmp_path / "study.toml")

    return read_text


def test_the_shipped_study_is_large_and_wide():
    study = read_study_file(STUDIES / "protections.toml")
    faults = [case.fault for case in study.cases]
    assert len(faults) * len(study.protections) >= 500
    assert min(Counter(case.precision for case in study.cases).values()) >= 30
    assert {fault.mode for fault in faults} == set(MODES) - {"values"}
    assert len({fault.kernel for fault in faults}) == 10
    assert {fault.field for fault in faults} == {"sign", "exponent", "mantissa", "any", None}
    assert min(fault.onset for fault in faults) > 101
    assert len({task.id for tasks in study.series() for task in tasks}) + 12 == study.size


@pytest.mark.parametrize("path", sorted(STUDIES.glob("*.toml")), ids=lambda path: path.stem)
def test_a_byte_order_mark_and_windows_line_ends_change_nothing(read, path):
    saved = b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n")
    assert read(saved).record() == read_study_file(path).record()


def test_the_documented_study_is_valid(read):
    page = (STUDIES.parent / "docs" / "experiments.md").read_text().partition("### The study file")[2]
    assert len(read(page.partition("```toml")[2].partition("```")[0]).cases) == 40


def test_a_grid_has_each_fault_once(read):
    study = read(
        f"precisions = ['bf16', 'fp16']\nseeds = [1, 2, 3]\n{FAULT}kernel = ['mlp.linear_fc1', 'optimizer']\n"
        "layer = [0, 1]\nmode = ['once', 'intermittent']\nrate = [0.1, 0.2]\n"
    )
    # The optimizer has no layer, and a one-off fault no rate.
    assert len(study.cases) == 2 * 3 * (2 + 1) * (1 + 2)


def test_a_sample_follows_its_seed_and_draws_bits_that_exist(read):
    text = "precisions = ['fp16', 'fp8']\n[[faults]]\ncount = 200\npattern = 'flip:mantissa:*'\n"
    cases = read(text).cases
    assert cases == read(text).cases != read(f"sample_seed = 1\n{text}").cases
    for precision, bits in (("fp16", 10), ("fp8", 7)):
        assert {case.fault.bit for case in cases if case.precision == precision} == set(range(bits))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"precision = 'bf16'\n{FAULT}", "unknown key 'precision'; did you mean precisions?"),
        (f"precisions = ['bf61']\n{FAULT}", "precisions: 'bf61' is unknown; did you mean bf16?"),
        (f"seeds = [1, 1]\n{FAULT}", "seeds: 1 is given twice"),
        (f"seeds = {{ from = 1, to = 1000000000 }}\n{FAULT}", "seeds: to: 1000000000 is not a whole number"),
        (f"tensor_parallel = 2\n{FAULT}", "tensor_parallel: it needs ranks to be a multiple of 2, not 3"),
        (f"optimizer = 'sharded'\n{FAULT}", "optimizer: 'sharded' is unknown"),
        (f"steps = true\n{FAULT}", "steps: True is not a whole number"),
        (f"steps = 10\n{FAULT}", "steps: 10 is not more than warm_up"),
        (f"model = 'gpt2'\n{FAULT}", "model: 'gpt2' is unknown"),
        (f"name = 2026-01-01\n{FAULT}", "name: it takes text in quotes"),
        (f"hang_seconds = nan\n{FAULT}", "hang_seconds: nan is not a number above 0"),
        (f"data = 'absent'\n{FAULT}", "data: .*absent' is neither a text file"),
        (f"data = 'study.toml'\n{FAULT}", "data: it is too short"),
        (f"protections = []\n{FAULT}", "protections: it takes 1 to"),
        (f"protections = ['default']\n{FAULT}", "did you mean defaults?"),
        (f"[training]\nheads = 5\n{FAULT}", r"\[training\]: heads: 5 does not divide"),
        (f"[flags]\nmine = '--sdc --sdc-budgt 1'\n{FAULT}", "mine: .*did you mean --sdc-budget?"),
        (f"[flags]\nmine = '--sdc --sdc-budget 0'\n{FAULT}", "mine: --sdc-budget must be"),
        (f"[flags]\nmine = '--sdc-budget 1'\n{FAULT}", "mine: --sdc-budget has no effect without --sdc"),
        (f"[flags]\n'../x' = '--sdc'\n{FAULT}", "'../x': a protection needs a new name"),
        ("steps = 100\n", r"faults: a study needs at least one \[\[faults\]\]"),
        ("[[faults]]\nmode = 'once'\n", "pattern: it is missing"),
        (f"{FAULT}steps = 5\n", r"\[\[faults\]\] 1: unknown key 'steps'"),
        (f"{FAULT}call = 3\n", "call: 3 is not a whole number from 1 to 2"),
        ("[[faults]]\npattern = 'bits:0xFFFFFFFF'\n", "pattern: in bf16, 0xffffffff does not fit"),
        (
            "precisions = ['fp16', 'bf16']\n[[faults]]\ncount = 1\npattern = 'flip:mantissa:9'\n",
            "pattern: in bf16",
        ),
        (f"{FAULT}rank = 3\n", "rank: 3 is not a whole number from 0 to 2"),
        (f"{FAULT}onset = 1\n", "onset: 1 is not a whole number from 2 to 140"),
        (f"{FAULT}rate = 0.5\n", "rate: it goes with the mode intermittent"),
        (f"{FAULT}count = 1\nmode = ['once', 'burst']\n", "length and mode=burst go together"),
        (f"{FAULT}count = 1\nshape = ['element', 'element', 'lane']\n", "1: shape: "),
        (f"{FAULT}shape = 'element,rank=0'\n", "shape: .* is not one value"),
        (f"{FAULT}phase = 'fp8_grad'\n", "phase: fp8_grad needs"),
        ("[[faults]]\npattern = 'flip:mantissa:9'\n", "pattern: in bf16, .* has bits 0 to 6"),
        (f"{FAULT}count = 1000000000\n", "count: 1000000000 is not a whole number from 1 to 20,000"),
        (
            f"{FAULT}onset = {{ from = 2, to = 140 }}\nindex = {{ from = 0, to = 9999 }}\n",
            "index: .*1,390,000",
        ),
        ("steps = \n", "line 1"),
        ("a = " + "[" * 5000, "nested too deeply"),
        (FAULT.encode("utf-16"), "save it as UTF-8"),
        ("#" * 2**20 + "\n", "at most 1 MiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_study_is_refused_with_its_key(read, text, message):
    with pytest.raises(SDCError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--part 0/2", "--part must be"),
        ("--part 1/99", "at most 15 parts"),
        ("--slurm-array 0", "at least 1"),
        ("--sbatch=--time=1", "goes with"),
    ],
)
def test_bad_options_leave_nothing_behind(tmp_path, capsys, words, message):
    require("tqdm")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["campaign", str(STUDIES / "short.toml"), "--dir", str(tmp_path / "out"), *words.split()])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "millions"),
    [("gpt2-small", 124), ("gpt2-medium", 355), ("llama-60m", 58), ("llama-350m", 368), ("llama-1.3b", 1341)],
)
def test_presets_have_the_size_of_their_names(name, millions):
    model = PRESETS[name]
    layer = model.hidden * (4 * model.hidden + (2 + model.is_llama) * model.feed_forward)
    embeddings = model.hidden * (model.vocabulary + (model.vocabulary if model.is_llama else model.sequence))
    assert (model.layers * layer + embeddings) / 1e6 == pytest.approx(millions, abs=1)


@pytest.mark.parametrize(
    ("excess", "gap", "outcome"),
    [
        ([0.0] * 9, 0.0, "unaffected"),
        ([0.29] * 9, 0.039, "unaffected"),
        ([0.31, 0, 0], 0.039, "spike-and-recover"),
        ([math.nan, 0, 0], -0.1, "spike-and-recover"),
        ([0.31, 0.1, 0.1], 0.041, "spike-and-degrade"),
        ([0.1] * 9, 0.1, "silent degradation"),
        ([0.02 * step for step in range(9)], 0.2, "gradual drift"),
        ([0.0], None, "crash"),
        ([0.0], math.inf, "crash"),
    ],
)
def test_an_outcome_is_classified_against_the_spread(excess, gap, outcome):
    assert classify(excess, gap, Spread(held_out_loss=0.02, training_loss=0.1)) == outcome


def test_the_spread_is_between_seeds_and_late_in_training():
    spread = Spread.of([2.0, 2.1, 2.2], [[9, 3.0], [5, 3.2], [1, 3.4]])
    assert (spread.held_out_loss, spread.training_loss) == pytest.approx((0.1, 0.2))


def test_only_an_alarm_that_the_fault_caused_is_a_detection():
    usual, early, real = Alarm(12, "rule"), Alarm(3, "audit", (1,)), Alarm(15, "audit", (2,))
    assert not detection_fields([early, usual], 10, 1, [usual])["detected"]
    assert not detection_fields([early, usual], 10, 1, [usual])["right_rank_named"]
    found = detection_fields([early, usual, real], 10, 2, [usual])
    assert (found["steps_to_detection"], found["false_alarms"]) == (5, 1)
    assert (found["right_rank_named"], found["healthy_ranks_blamed"]) == (True, 1)


def test_the_ground_truth_sees_any_one_bit():
    draws = random.Random(0)
    state = [torch.randn(7, 9).bfloat16(), torch.randn(100), torch.randn(1)]
    ground_truth = GroundTruth(state[:1])
    clean = ground_truth.read(state)
    for _ in range(200):
        octets = draws.choice(state).view(-1).view(torch.uint8)
        place = draws.randrange(len(octets))
        bit = 1 << draws.randrange(8)
        octets[place] ^= bit
        assert ground_truth.read(state).digest != clean.digest
        octets[place] ^= bit
    state[0] *= 2
    assert ground_truth.read(state).distance_from(clean) == 1


def test_a_state_snapshot_restores_in_place_and_more_than_once():
    rule = ScaleFreeRule()
    tensor = torch.zeros(4)
    recent = deque([1], maxlen=2)
    holder = {"bound": rule.learn, "view": tensor[:2], "recent": recent}
    state_snapshot = StateSnapshot(holder)
    for _ in range(2):
        rule.learn({"loss": 2.0})
        tensor += 1
        recent.extend([2, 3])
        holder["new"] = holder.pop("view")
        state_snapshot.restore()
        assert (rule.state(), tensor.tolist(), list(recent)) == ({"recent": {}}, [0] * 4, [1])
        assert list(holder) == ["bound", "view", "recent"]


def test_results_keep_nan_and_name_a_damaged_file(read, tmp_path):
    study = read(FAULT)
    run = results.Run(**study.series()[0][1].labels, curves=results.Curves(loss=[math.inf, None, 1.5]))
    results.write_study(tmp_path, study.record())
    results.write_run(tmp_path, run)
    assert results.read_campaign(tmp_path) == results.Campaign(study.record(), [run])
    path = results.run_path(tmp_path, run.id)
    path.write_text(path.read_text().replace('"strikes": 0', '"strikes": "many"'))
    with pytest.raises(SDCError, match=f"{path.name}: strikes cannot be"):
        results.read_campaign(tmp_path)


def test_the_harmful_faults_run_on_the_engine():
    assert read_study_file(STUDIES / "harmful.toml").setup.engine


def test_the_rare_faults_meet_the_same_audits_under_the_old_rules_and_the_new():
    old, new = read_study_file(STUDIES / "rare.toml").protections
    assert (old.third_strike_convicts, old.sdc.follow_up, new.third_strike_convicts) == (True, 0, False)
    assert old.sdc.layer_audit_interval == new.sdc.layer_audit_interval == 1
