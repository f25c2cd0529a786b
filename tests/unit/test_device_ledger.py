"""The ledger of strikes and quarantines, and its commands."""

import json
import multiprocessing
from dataclasses import replace

import pytest

from megatron_sdc import cli
from megatron_sdc.formats.device_ledger import DeviceLedger, Entry, add_entry
from megatron_sdc.verdict.strikes import Strike, Strikes

STRIKE = Entry(
    kind="strike", device="GPU-1", node="node1", training="/run", step=5, last_pass=4, reason="wrong once"
)
QUARANTINE = replace(STRIKE, kind="quarantine", reason="layer_audit: It was outvoted.")


def held(folder):
    return [(filed.entry.kind, filed.entry.device, filed.entry.node) for filed in DeviceLedger(folder).filed]


def test_faults_that_wander_are_not_passed_on():
    strikes, passed_on = Strikes(4), []
    for rank in range(4):
        strikes.add(Strike(rank, 5, 4))
        passed_on += strikes.take_new()
    assert [strike.rank for strike in passed_on] == [0, 1, 2]


def file_strikes(folder, device):
    for step in range(25):
        add_entry(folder, replace(STRIKE, device=device, step=step))
        assert DeviceLedger(folder).problems == []


def test_jobs_that_write_at_once_lose_nothing(tmp_path):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.starmap_async(file_strikes, [(tmp_path, f"GPU-{n}") for n in range(4)]).get(120)
    assert len({filed.entry for filed in DeviceLedger(tmp_path).filed}) == 100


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


def test_a_save_folder_without_records_is_not_listed_as_an_empty_ledger(tmp_path, capsys):
    (tmp_path / "iter_0000010").mkdir()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["ledger", "list", str(tmp_path)])
    assert "give the job's --sdc-ledger or --sdc-dir" in capsys.readouterr().err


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
    ledger = DeviceLedger(folder)
    assert len(ledger.filed) == 3 - bool(cause)
    assert [cause in problem and path.name in problem for problem in ledger.problems] == [True] * bool(cause)
