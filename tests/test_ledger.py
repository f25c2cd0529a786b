"""The ledger of strikes and quarantines: by itself, and across real jobs."""

import json
import multiprocessing
from dataclasses import replace

import pytest
from jobs import PLAIN, protect

from megatron_sdc import cli
from megatron_sdc.cluster.ledger import Entry, Ledger, add_entry
from megatron_sdc.verdict.strikes import Strike, Strikes

STRIKE = Entry(
    kind="strike", device="GPU-1", node="node1", training="/run", step=5, last_pass=4, reason="wrong once"
)
QUARANTINE = replace(STRIKE, kind="quarantine", reason="layer_audit: It was outvoted.")


def held(folder):
    return [(filed.entry.kind, filed.entry.device, filed.entry.node) for filed in Ledger(folder).filed]


def test_f2_strikes_add_up_across_restarts(train, tmp_path):
    flags = f"{PLAIN} {protect()} --save saved --load saved --save-interval 2 --sdc-dir sdc"
    for step in (10, 11, 13):
        job = train(flags, steps=step + step % 2, faults=[f"rank=1,step={step},pattern=nan"])
        assert job.first_strikes == [(1, step)]
    assert [outcome[:3] for outcome in job.outcomes] == [
        (10, "transient", [1]),
        (11, "transient", [1]),
        (13, "hardware", [1]),
    ]
    assert "has had 3 faults (2 in earlier jobs)" in job.log
    # The last pass before the first strike was at step 9, and the strikes are 1.5 steps apart.
    assert (job.verdict["suspect_from"], job.verdict["resume_from"]) == (5, 4)
    assert [row[0] for row in held(tmp_path / "sdc" / "ledger")] == ["strike"] * 3 + ["quarantine"]


def test_strikes_from_another_training_count_but_not_its_steps(train, tmp_path):
    for _ in range(2):
        add_entry(tmp_path / "shared", replace(STRIKE, device="GPU-2", step=3))
    flags = f"{PLAIN} {protect()} --sdc-ledger shared"
    job = train(flags, faults=["rank=2,step=5,pattern=nan"], quirks="gpus_have_uuids")
    assert job.outcomes == [(5, "hardware", [2], "stop")]
    assert "far more than the others" in job.log
    assert job.verdict["suspect_from"] == 4


@pytest.mark.parametrize("policy", ["warn", "stop"])
def test_f15_a_bad_gpu_under_a_new_host_name_is_flagged_at_start_up(train, tmp_path, policy, device):
    if device != "cpu":
        pytest.skip("its UUIDs are made up")
    ledger = tmp_path / "our ledger"
    add_entry(ledger, replace(QUARANTINE, node="old-name"))
    # A new GPU under an old name is not.
    add_entry(ledger, replace(QUARANTINE, device="GPU-99", node="node0"))
    flags = [*f"{PLAIN} {protect()} --sdc-on-quarantined {policy}".split(), "--sdc-ledger", str(ledger)]
    job = train(flags, ranks=2, steps=1, quirks="gpus_have_uuids")
    assert "Rank 1 on node1 uses GPU-1, which is in quarantine (its node was called old-name then)" in job.log
    assert f"megatron-sdc ledger clear '{ledger}' GPU-1" in job.log
    assert Ledger(ledger).quarantined_nodes() == ["node0", "node1"]
    if policy == "warn":
        job.assert_exit(0)
        assert (job.incidents, len(job.notices)) == ([], 1)
    else:
        job.assert_exit(86)
        assert job.outcomes == [(0, "hardware", [1], "stop")]
        assert (job.verdict["check"], job.verdict["nodes"]) == ("ledger", ["node1"])


def test_observe_mode_files_a_lasting_fault_once(train, tmp_path):
    fault = "rank=1,layer=all,phase=weight_grad,step=2,mode=permanent,pattern=scale:9"
    job = train(f"{PLAIN} {protect(layer=1)} --sdc-mode observe", steps=4, faults=[fault])
    assert len(job.incidents) == 3
    assert [row[0] for row in held(tmp_path / "sdc" / "ledger")] == ["strike", "quarantine"]


def test_a_ledger_that_cannot_be_used_is_refused_on_every_rank(train, tmp_path):
    (tmp_path / "file").touch()
    job = train("--sdc --sdc-ledger file", ranks=2)
    job.assert_exit(2)
    assert all("--sdc-ledger: cannot use" in log for log in job.logs)


def test_faults_that_wander_are_not_passed_on():
    strikes, passed_on = Strikes(4), []
    for rank in range(4):
        strikes.add(Strike(rank, 5, 4))
        passed_on += strikes.take_new()
    assert [strike.rank for strike in passed_on] == [0, 1, 2]


def file_strikes(folder, device):
    for step in range(25):
        add_entry(folder, replace(STRIKE, device=device, step=step))
        assert Ledger(folder).problems == []


def test_jobs_that_write_at_once_lose_nothing(tmp_path):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.starmap_async(file_strikes, [(tmp_path, f"GPU-{n}") for n in range(4)]).get(120)
    assert len({filed.entry for filed in Ledger(tmp_path).filed}) == 100


@pytest.fixture
def folder(tmp_path):
    for entry in (STRIKE, QUARANTINE, replace(STRIKE, device="GPU-2", node="node2", reason="\x1b[2J")):
        add_entry(tmp_path, entry)
    return tmp_path


def test_it_can_be_listed(folder, capsys):
    assert cli.main(["ledger", "list", str(folder)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:4] for row in rows] == [["GPU-1", "node1", "1", "YES"], ["GPU-2", "node2", "1", "no"]]
    assert rows[1][-1] == r"\x1b[2J"
    cli.main(["ledger", "list", str(folder), "--json"])
    listing = json.loads(capsys.readouterr().out)
    assert (listing["schema"], len(listing["entries"])) == (1, 3)


@pytest.mark.parametrize(("names", "left"), [(["GPU-1"], 1), (["node2"], 2), (["--all"], 0)])
def test_clearing_deletes_nothing(folder, names, left):
    assert cli.main(["ledger", "clear", str(folder), *names]) == 0
    assert (len(held(folder)), len(held(folder / "cleared"))) == (left, 3 - left)


@pytest.mark.parametrize(
    ("names", "cause"), [([], "or give --all"), (["GPU-1", "nod2"], "did you mean node2?")]
)
def test_a_mistaken_clear_changes_nothing(folder, capsys, names, cause):
    with pytest.raises(SystemExit):
        cli.main(["ledger", "clear", str(folder), *names])
    assert cause in capsys.readouterr().err
    assert len(held(folder)) == 3


def test_strikes_lapse_and_quarantines_do_not(folder):
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"time": "2020-01-01T00:00:00+00:00"}))
    assert held(folder) == [("quarantine", "GPU-1", "node1")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), None),
        (lambda data: data[:40], "is cut short"),
        (lambda data: data.replace(b'"schema": 1', b'"schema": 2'), "has schema 2"),
    ],
    ids=["windows", "cut-short", "newer"],
)
def test_one_bad_entry_does_not_hide_the_others(folder, change, cause):
    (path,) = folder.glob("*quarantine*")
    path.write_bytes(change(path.read_bytes()))
    ledger = Ledger(folder)
    assert len(ledger.filed) == 3 - bool(cause)
    assert [cause in problem and path.name in problem for problem in ledger.problems] == [True] * bool(cause)
