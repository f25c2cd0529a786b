"""Marks, and what they do to Megatron's trackers and deletions, in folders made by hand."""

import errno
import json
import os
import shutil
from unittest import mock

import pytest

from helpers.checkpoints import listing, save
from megatron_sdc import SDCError, cli
from megatron_sdc.formats.checkpoints import marks
from megatron_sdc.formats.checkpoints.catalog import Catalog, mirror_of, path_of
from megatron_sdc.formats.checkpoints.choice import choose
from megatron_sdc.formats.checkpoints.marks import Mark
from megatron_sdc.formats.checkpoints.non_persistent import NonPersistent
from megatron_sdc.formats.checkpoints.retention import Retention
from megatron_sdc.ops.supervisor.restarts import saved_step

SUSPECT = Mark("suspect", "hardware at step 31")
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def folder(tmp_path):
    for step in (10, 20, 30):
        save(tmp_path / "saved", step)
    return tmp_path / "saved"


def status(folder, step):
    return Catalog(folder).checkpoint(step).status


def test_a_mark_goes_with_a_copy(folder, tmp_path):
    Catalog(folder).mark({30: SUSPECT})
    shutil.copytree(path_of(folder, 30), path_of(tmp_path / "copy", 30))
    assert Catalog(tmp_path / "copy").marks == {30: SUSPECT}


@pytest.mark.parametrize("text", ["", "{", '{"schema": 9}', '{"schema": 1, "status": "safe", "reason": ""}'])
def test_a_mark_that_cannot_be_read_still_counts(folder, text):
    (path_of(folder, 30) / "sdc_mark.json").write_text(text)
    assert status(folder, 30) == "suspect"


def test_a_mark_in_the_list_holds_although_its_other_fields_are_damaged(folder):
    mark = {"status": "damaged", "reason": None, "allows_fresh_start": "yes"}
    (folder / "sdc_ledger.json").write_text(json.dumps({"schema": 1, "marks": {"30": mark}}))
    assert Catalog(folder).marks == {30: Mark("damaged", "", allows_fresh_start=False)}


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ([], "no valid 'marks'"),
        ({"last": {"status": "suspect", "reason": ""}}, "no valid 'marks'"),
        ({"30": "suspect"}, "no valid 'marks'"),
        ({"30": {"status": "safe", "reason": ""}}, "neither 'suspect' nor 'damaged'"),
        ({"30": {"status": "suspect"}}, "neither 'suspect' nor 'damaged'"),
    ],
)
def test_a_list_of_another_shape_leaves_nothing_safe(folder, listed, cause):
    (folder / "sdc_ledger.json").write_text(json.dumps({"schema": 1, "marks": listed}))
    found = Catalog(folder).checkpoint(10)
    assert (found.status, cause in found.reason) == ("unverified", True)


def test_a_mark_that_is_only_in_the_list_is_put_into_its_checkpoint(folder):
    marks.change_marks(folder, add={30: SUSPECT})
    Catalog(folder).settle()
    (folder / "sdc_ledger.json").unlink()
    assert (status(folder, 30), (folder / TRACKER).read_text()) == ("suspect", "20")


def test_a_full_disk_takes_a_mark_and_loses_no_record(folder, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    record = Catalog(folder).checkpoint(30).record
    with monkeypatch.context() as patch:
        patch.setattr("megatron_sdc.formats.io.write_atomically", fail)
        Catalog(folder, folder / "sdc").mark({30: SUSPECT})
    assert choose(folder, 30, None, observe=False).step == 20
    Catalog(folder).lift(30)
    assert Catalog(folder).checkpoint(30).record.fingerprints == record.fingerprints


def test_lifting_needs_a_mark(folder, capsys):
    Catalog(folder).mark({30: SUSPECT})
    with pytest.raises(SystemExit, match="2"):
        cli.main(["checkpoints", str(folder), "--lift", "20"])
    assert "those that have one: 30" in capsys.readouterr().err


def all_marked(folder, **fields):
    (catalog := Catalog(folder)).mark(dict.fromkeys(catalog.steps, Mark("suspect", "", **fields)))
    catalog.settle()


def all_marked_then_one_lifted(folder):
    all_marked(folder)
    Catalog(folder).lift(20)


def without_trackers(folder):
    for name in (TRACKER, "latest_train_state.pt"):
        (folder / name).unlink()


@pytest.mark.parametrize(
    ("change", "step"),
    [
        (lambda folder: None, 30),
        (lambda folder: shutil.rmtree(path_of(folder, 30)), 20),
        (lambda folder: (folder / TRACKER).write_text("10\r\n", encoding="utf-8-sig"), 10),
        (lambda folder: (folder / TRACKER).write_text(""), 30),
        (lambda folder: (folder / TRACKER).write_text("release"), None),
        (
            lambda folder: shutil.copy(
                path_of(folder, 10) / "train_state.pt", folder / "latest_train_state.pt"
            ),
            10,
        ),
        (without_trackers, None),
        (lambda folder: all_marked(folder, allows_fresh_start=True), None),
        (all_marked_then_one_lifted, 20),
    ],
    ids=["as-saved", "deleted", "text", "empty", "release", "state", "no-tracker", "afresh", "lifted"],
)
def test_the_listing_the_supervisor_and_the_launch_agree(folder, capsys, change, step):
    change(folder)
    assert listing(folder, capsys)["resume_from"] == (saved_step(folder) or None) == step
    assert choose(folder, None, None, observe=False).step == step


def test_a_tracker_that_cannot_be_read_is_named(folder):
    (folder / TRACKER).write_text("10", encoding="utf-16")
    choice = choose(folder, None, None, observe=False)
    assert (choice.step, choice.notices) == (30, [f"{TRACKER} holds no step in UTF-8, so it is left out."])


def test_with_no_good_checkpoint_megatron_is_pointed_at_none_and_the_launch_is_refused(folder, capsys):
    all_marked(folder)
    assert (folder / TRACKER).read_text() == "-1"
    assert cli.main(["checkpoints", str(folder)]) == 1
    assert capsys.readouterr().out.endswith("none of them; it is refused\n")
    with pytest.raises(SDCError, match="is safe to resume from"):
        choose(folder, None, None, observe=False)


def test_a_newer_non_persistent_checkpoint_counts_unless_it_is_marked(folder, capsys):
    save(folder / "non_persistent", 33, recorded=False)
    assert listing(folder, capsys)["resume_from"] == saved_step(folder) == 33
    Catalog(folder).mark({33: SUSPECT})
    assert listing(folder, capsys)["resume_from"] == saved_step(folder) == 30


def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(folder, monkeypatch):
    assert choose(folder / "none yet", None, None, observe=False).is_empty
    monkeypatch.setattr(type(folder), "iterdir", mock.Mock(side_effect=OSError(errno.ESTALE, "Stale handle")))
    with pytest.raises(SDCError, match="Stale handle"):
        choose(folder, None, None, observe=False)
    assert "Stale handle" in choose(folder, None, None, observe=True).doubt


def test_a_mark_that_the_storage_does_not_answer_for_leaves_a_caveat(folder, monkeypatch):
    stat = os.stat

    def failing(path, **options):
        if str(path).endswith("30/sdc_mark.json"):
            raise OSError(errno.EIO, "Input/output error")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", failing)
    assert (status(folder, 20), status(folder, 30)) == ("safe", "unverified")
    assert "Input/output error" in choose(folder, None, None, observe=False).inherited_caveat


def test_a_mark_without_a_reason_is_a_doubt(folder):
    (path_of(folder, 30) / "sdc_mark.json").write_text('{"schema": 1, "status": "suspect", "reason": null}')
    assert choose(folder, None, 30, observe=False).doubt.startswith("suspect")


def test_what_is_loaded_beside_a_damaged_list_of_marks_passes_the_doubt_on(folder):
    (folder / "sdc_ledger.json").write_text('{"schema": 1, "mar')
    assert "not known which" in choose(folder, None, None, observe=False).inherited_caveat


def test_a_lifted_mark_leaves_a_caveat_on_a_checkpoint_without_a_record(folder):
    save(folder, 40, recorded=False)
    Catalog(folder).mark({40: SUSPECT})
    Catalog(folder).lift(40)
    choice = choose(folder, None, None, observe=False)
    assert (choice.step, "was lifted" in choice.inherited_caveat) == (40, True)


def test_the_listing_says_that_it_leaves_out_an_empty_tracker(folder, capsys):
    (folder / TRACKER).write_text("")
    assert cli.main(["checkpoints", str(folder)]) == 0
    assert f"{TRACKER} holds no step" in capsys.readouterr().out


def test_a_note_says_where_else_the_non_persistent_checkpoints_are(folder, tmp_path_factory, capsys):
    save(folder / "non_persistent", 31, recorded=False)
    save(elsewhere := tmp_path_factory.mktemp("fast disk"), 33, recorded=False)
    for note, step in ((NonPersistent(str(elsewhere)), 33), (NonPersistent(""), 30)):
        note.write(folder)
        assert listing(folder, capsys)["resume_from"] == saved_step(folder) == step


def test_the_listing_says_that_it_cannot_tell_where_the_non_persistent_checkpoints_are(folder, capsys):
    (folder / "sdc_non_persistent.json").write_text('{"schema": 1, "fol')
    assert "is cut short" in listing(folder, capsys)["non_persistent_problem"]
    cli.main(["checkpoints", str(folder)])
    assert "a restart may find a newer non-persistent checkpoint" in capsys.readouterr().out


@pytest.mark.parametrize("round_of_audits", [1, 15, 45, 500])
def test_retention_always_leaves_a_checkpoint_beyond_doubt_and_at_most_two_more(tmp_path, round_of_audits):
    retention = Retention(tmp_path, tmp_path / "sdc", print)
    save(tmp_path, 10)
    for step in range(20, 200, 10):
        save(tmp_path, step)
        retention.window_starts = {start := max(1, step - round_of_audits)}
        before = Catalog(tmp_path).newest_usable(before=start)
        retention.wrap_delete(shutil.rmtree)(path_of(tmp_path, step - 10))
        catalog = Catalog(tmp_path)
        assert catalog.newest_usable(before=start) == before
        assert len(catalog.steps) <= 3
    assert catalog.steps[0] >= start - round_of_audits - 10


def test_retention_holds_back_a_deletion_in_object_storage_too(tmp_path):
    mirror, deleted = mirror_of("msc://bucket/run", tmp_path), []
    retention = Retention(mirror, tmp_path, print)
    delete = retention.wrap_delete(lambda url, recursive: deleted.append(url))
    for step in (10, 20, 30):
        save(mirror, step)
        retention.window_starts = {step - 5}
        if step > 10:
            delete(f"msc://bucket/run/iter_{step - 10:07d}", recursive=True)
    assert (deleted, Catalog(mirror).steps) == (["msc://bucket/run/iter_0000010"], [20, 30])


def test_retention_leaves_other_folders_to_the_trainer(folder):
    other = save(folder / "non_persistent", 10)
    Retention(folder, folder / "sdc", print).wrap_delete(shutil.rmtree)(str(other))
    assert (other.exists(), Catalog(folder).steps) == (False, [10, 20, 30])
