"""`megatron-sdc checkpoints`, and the files that it reads, in folders made by hand."""

import io
import json
import os

import pytest

from helpers.checkpoints import RECORD, save
from megatron_sdc import SDCError, cli
from megatron_sdc.formats.checkpoints.catalog import Catalog
from megatron_sdc.formats.checkpoints.choice import choose
from megatron_sdc.formats.checkpoints.marks import Mark


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my checkpoints"
    save(folder, 10)
    save(folder, 20, recorded=False)
    save(folder, 30)
    save(folder, 40, finished=False)
    Catalog(folder).mark({30: Mark("suspect", "hardware\x1b[2J")})
    return folder


def test_the_listing_names_the_newest_safe_checkpoint(folder, capsys):
    (folder / "iter_old").mkdir()
    assert cli.main(["checkpoints", str(folder)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "     step  status      note",
        "       10  safe        last passed: weights 9",
        "       20  unverified  it has no sdc_record.json",
        "       30  suspect     hardware\\x1b[2J",
        "       40  incomplete  its save did not finish",
        "",
        "newest safe checkpoint: step 10",
        "a restart resumes from: step 20 (unverified)",
    ]


def test_scripts_get_json_and_an_exit_code(folder, capsys):
    Catalog(folder).mark({10: Mark("damaged", ""), 20: Mark("suspect", "")})
    assert cli.main(["checkpoints", str(folder), "--json"]) == 1
    listing = json.loads(capsys.readouterr().out)
    assert (listing["schema"], listing["newest_safe"], listing["resume_from"]) == (1, None, None)
    assert [row["status"] for row in listing["checkpoints"]] == [
        "damaged",
        "suspect",
        "suspect",
        "incomplete",
    ]


@pytest.mark.parametrize(("name", "cause"), [("nowhere", "No such file"), ("iter_0000010", "holds no iter_")])
def test_another_folder_is_an_error(folder, capsys, name, cause):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["checkpoints", str(folder / name)])
    assert cause in capsys.readouterr().err


def test_a_record_that_is_cut_anywhere_leaves_the_checkpoint_unverified(folder):
    record = folder / "iter_0000010" / "sdc_record.json"
    for length in reversed(range(record.stat().st_size)):
        os.truncate(record, length)
        found = Catalog(folder).checkpoint(10)
        assert (found.status, found.reason) == ("unverified", "sdc_record.json is cut short or is not JSON")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"schema": 2}, "has schema 2"), ({"files": {"a": "4"}}, "no valid 'files'"), ({"key": None}, "'key'")],
)
def test_a_record_of_another_shape_does_too(folder, change, cause):
    (folder / "iter_0000010" / "sdc_record.json").write_text(json.dumps(RECORD | {"step": 10} | change))
    assert cause in Catalog(folder).checkpoint(10).reason


def test_an_unreadable_list_of_marks_leaves_nothing_safe_and_is_kept(folder):
    os.truncate(folder / "sdc_ledger.json", 20)
    found = Catalog(folder).checkpoint(10)
    assert (found.status, "sdc_ledger.json is cut short" in found.reason) == ("unverified", True)
    assert Catalog(folder).checkpoint(30).status == "suspect"
    Catalog(folder).mark({30: Mark("suspect", "")})
    assert (folder / "sdc_ledger.json.unreadable").stat().st_size == 20
    assert Catalog(folder).checkpoint(30).status == "suspect"


def test_a_latest_step_that_was_set_back_by_hand_is_respected(folder):
    (folder / "latest_checkpointed_iteration.txt").write_text("10\r\n")
    assert choose(folder, None, None, observe=False).step == 10


def test_observe_mode_loads_what_megatron_would(folder):
    assert (choose(folder, 30, None, observe=True).step, choose(folder, 30, None, observe=False).step) == (
        30,
        20,
    )


def test_a_release_or_an_empty_folder_is_left_to_megatron(folder, tmp_path):
    assert choose(folder, 0, None, observe=False).step is None
    assert choose(tmp_path / "new", None, None, observe=False).is_empty


def test_a_first_save_that_never_finished_is_no_reason_to_refuse(tmp_path):
    save(tmp_path, 10, finished=False)
    assert choose(tmp_path, None, None, observe=False).is_empty


def test_only_suspect_checkpoints_are_a_reason(folder):
    Catalog(folder).mark({10: Mark("suspect", ""), 20: Mark("suspect", "")})
    with pytest.raises(SDCError, match="is safe to resume from"):
        choose(folder, 30, None, observe=False)


def test_a_kill_while_saving_over_the_only_checkpoint_loses_nothing(tmp_path):
    save(tmp_path, 10)
    Catalog(tmp_path).make_room(10)
    save(tmp_path, 10, finished=False)
    choice = choose(tmp_path, 10, None, observe=False)
    assert (choice.step, choice.record["step"], choice.notices) == (10, 10, [])


def test_a_kill_while_saving_over_the_only_suspect_does_not_bring_it_back(tmp_path):
    save(tmp_path, 10)
    Catalog(tmp_path).mark({10: Mark("suspect", "", allows_fresh_start=True)})
    Catalog(tmp_path).make_room(10)
    save(tmp_path, 10, finished=False)
    assert choose(tmp_path, None, None, observe=False).is_empty
    assert len(list(tmp_path.glob("sdc_set_aside/iter_0000010-*/sdc_record.json"))) == 1


def test_a_note_is_shown_in_any_locale(folder, monkeypatch):
    Catalog(folder).mark({30: Mark("suspect", "nöde")})
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert cli.main(["checkpoints", str(folder)]) == 0
    assert rb"n\xf6de" in output.buffer.getvalue()
