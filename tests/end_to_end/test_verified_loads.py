"""Every way of loading a checkpoint verifies it, and so does `checkpoints --verify` without a job."""

import json
import shutil

import pytest

from helpers.checkpoints import listing, saving, statuses
from helpers.jobs import PLAIN, UNSEALED, launch, protect
from helpers.layouts import TP2
from helpers.outside import require
from helpers.released import unpacked
from megatron_sdc import cli
from megatron_sdc.formats.checkpoints import marks
from megatron_sdc.formats.checkpoints.catalog import Catalog

pytestmark = pytest.mark.slow

BATCH = f"{PLAIN} --global-batch-size 8"
NON_PERSISTENT = "--non-persistent-ckpt-type global --non-persistent-save-interval 3"


@pytest.fixture(scope="module")
def whole_and_damaged(tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("written"), f"{BATCH} {protect()} {saving(2)}"
    launch(folder, flags, ranks=2, steps=2).assert_exit(0)
    job = launch(folder, flags, ranks=2, steps=4, quirks="writer_damages_the_embedding")
    assert "the fault struck" in job.log
    return folder / "saved"


@pytest.fixture
def saved(whole_and_damaged, tmp_path):
    """One bit is wrong in the checkpoint of step 4, and none in that of step 2."""
    return shutil.copytree(whole_and_damaged, tmp_path / "saved")


def verified(path, capsys):
    require("tqdm")
    code = cli.main(["checkpoints", str(path), "--verify", "--json"])
    return code, [row["result"] for row in json.loads(capsys.readouterr().out)["checkpoints"]]


@pytest.mark.parametrize(
    "flags",
    ["--pretrained-checkpoint saved", f"--load saved {TP2}", f"--pretrained-checkpoint saved {TP2}"],
    ids=["pretrained", "another-layout", "both"],
)
def test_no_launch_trains_on_a_damaged_checkpoint(train, saved, flags):
    job = train(f"{BATCH} {protect()} {flags}", ranks=2)
    job.assert_exit(86)
    assert job.outcomes == [(4, "checkpoint", [], "stop")]
    assert "lm loss" not in job.log


def test_nor_on_one_with_a_damaged_rng(train):
    flags = f"{PLAIN} {protect()} {saving(2)}"
    assert "the fault struck" in train(flags, ranks=1, steps=2, quirks="writer_damages_the_rng").log
    assert train(flags, ranks=1).outcomes == [(2, "checkpoint", [], "stop")]


def test_nor_on_a_non_persistent_one_which_is_then_passed_over(train):
    flags = f"{PLAIN} {protect()} {saving(2)} {NON_PERSISTENT}"
    train(flags, ranks=1, steps=2).assert_exit(0)
    job = train(f"{flags} --save-interval 100", ranks=1, quirks="writer_damages_the_embedding dies_in_step_4")
    assert "the fault struck" in job.log
    job = train(flags, ranks=1)
    assert (job.outcomes, job.verdict["resume_from"]) == ([(3, "checkpoint", [], "stop")], 2)
    assert "The non-persistent checkpoint of step 3 cannot be trained on" in job.log
    assert list(train(flags, ranks=1, steps=3).history) == [3]


def test_a_non_persistent_one_that_cannot_be_read_is_not_blamed_on_the_regular_one(train, tmp_path):
    flags = f"{PLAIN} {protect()} {saving(2)} {NON_PERSISTENT}"
    train(flags, ranks=1, quirks="dies_in_step_4").assert_exit(9)
    (file := tmp_path / "saved/non_persistent/iter_0000003/__0_0.distcp").write_bytes(
        bytes(file.stat().st_size)
    )
    job = train(flags, ranks=1)
    assert (job.outcomes, statuses(tmp_path)) == ([(3, "checkpoint", [], "stop")], {2: "safe"})
    assert "to resume from step 2, move the non-persistent checkpoints away" in job.log


def test_a_non_persistent_one_that_a_plain_job_has_saved_again_is_not_held_to_the_old_record(train):
    megatron = f"{PLAIN} --save saved --save-interval 100 {NON_PERSISTENT}"
    for flags in (f"{protect()} --sdc-dir sdc", "--seed 5"):
        train(f"{megatron} {flags}", ranks=1, quirks="dies_in_step_4").assert_exit(9)
    job = train(f"{megatron} {protect()} --sdc-dir sdc --load saved", ranks=1, steps=4)
    assert (list(job.history), job.incidents) == ([4], [])


def test_a_caveat_outlasts_a_restart_from_a_non_persistent_checkpoint(train, tmp_path):
    flags = f"{PLAIN} {protect(microbatch=1)} {saving(4)} {NON_PERSISTENT}"
    fault = "rank=0,layer=all,step=2,call=2,pattern=scale:2"
    job = train(f"{flags} --sdc-mode observe", ranks=1, faults=[fault], quirks="dies_in_step_4")
    assert (job.exit_codes, job.outcomes) == ([9], [(2, "transient", [0], "none")])
    assert "the checkpoint of step 3 matches its record\n" in train(flags, ranks=1, steps=4).log
    assert statuses(tmp_path) == {4: "unverified"}


@pytest.mark.parametrize(
    "record",
    [
        "sdc_non_persistent_record.json",
        "non_persistent/iter_0000003/sdc_record.json",
        "iter_0000002/sdc_record.json",
    ],
)
def test_a_record_that_is_cut_short_may_have_held_a_caveat(train, tmp_path, capsys, record):
    flags = f"{PLAIN} {protect()} {saving(2)} {NON_PERSISTENT if 'non_persistent' in record else ''}"
    train(flags, ranks=1, quirks="dies_in_step_4").assert_exit(9)
    (tmp_path / "saved" / record).write_text('{"schema": 1, "ste')
    train(flags, ranks=1, steps=4).assert_exit(0)
    newest = listing(tmp_path / "saved", capsys)["checkpoints"][-1]
    assert (newest["step"], newest["status"], "is cut short" in newest["note"]) == (4, "unverified", True)


def test_a_load_whose_rng_cannot_be_read_back_is_unverified(train, tmp_path, capsys):
    flags = f"{PLAIN} {protect()} {saving(2)}"
    train(flags, ranks=1, steps=2).assert_exit(0)
    record = json.loads((path := tmp_path / "saved/iter_0000002/sdc_record.json").read_text())
    # The files then give fewer items than were saved, as when they cannot be read.
    record["objects"][0] += 1
    path.write_text(json.dumps(record))
    job = train(flags, ranks=1, steps=4)
    assert "but for its RNG and counters, which could not be read back" in job.log
    assert "an unverified load of step 2" in listing(tmp_path / "saved", capsys)["checkpoints"][-1]["note"]


def test_what_descends_from_an_unverified_load_says_so(train, saved, tmp_path, capsys):
    (saved / "iter_0000004" / "sdc_record.json").unlink()
    for steps in (5, 6):
        train(f"{BATCH} {protect()} {saving(2)}", ranks=2, steps=steps).assert_exit(0)
    notes = {row["step"]: row["note"] for row in listing(saved, capsys)["checkpoints"]}
    assert [step for step, note in notes.items() if "an unverified load of step 4" in note] == [5, 6]


def test_a_checkpoint_that_holds_nan_is_not_resumed_from(train, tmp_path):
    flags = f"{PLAIN} --save saved --load saved --save-interval 2"
    train(flags, ranks=1, steps=4, with_plugin=False, quirks="cast_gives_nan_on_all_ranks_once").assert_exit(
        0
    )
    job = train(f"{flags} {protect()} --sdc-dir sdc", ranks=1)
    assert job.outcomes == [(4, "checkpoint", [], "stop")]
    assert "linear_fc1.weight holds NaN or Inf" in job.log
    assert (statuses(tmp_path)[4], job.verdict["resume_from"]) == ("damaged", 2)


def test_a_nan_in_all_replicas_weights_is_repaired_before_a_save(train, clean):
    flags = f"{PLAIN} --save saved --load saved --save-interval 4"
    job = train(f"{flags} {protect()} --sdc-dir sdc", steps=4, quirks="cast_gives_nan_on_all_ranks_once")
    assert (job.outcomes, job.incidents[0]["moment"]) == ([(4, "transient", [], "repair")], "save")
    train(flags, with_plugin=False).assert_same_as(clean(PLAIN), 6)


def test_an_optimizer_without_seals_is_read_back_after_a_load_and_read_before_a_save(train, tmp_path):
    flags = f"{PLAIN} {protect()} {saving(2)} {UNSEALED}"
    train(flags, ranks=1, steps=2).assert_exit(0)
    job = train(flags, ranks=1, quirks="moment_overflows_before_the_save_of_step_4")
    assert "step 2 matches its record, as its files were read back" in job.log
    assert (job.outcomes, statuses(tmp_path)) == ([(4, "software", [], "stop")], {2: "safe"})


@pytest.mark.quick
def test_verify_finds_one_wrong_bit_and_marks_that_checkpoint(saved, tmp_path, capsys):
    assert verified(saved, capsys) == (1, ["whole", "damaged"])
    assert statuses(tmp_path) == {2: "safe", 4: "damaged"}
    assert (saved / "latest_checkpointed_iteration.txt").read_text() == "2"


def test_verify_of_one_checkpoint_takes_the_tracker_off_it(saved, capsys):
    assert verified(saved / "iter_0000004", capsys) == (1, ["damaged"])
    assert (saved / "latest_checkpointed_iteration.txt").read_text() == "2"


def test_verify_of_one_checkpoint_heeds_the_marks_that_only_the_runs_records_hold(saved, capsys):
    # The last of a catalog's lists takes the marks that the save folder could not.
    marks.change_marks(
        Catalog(saved, saved / "sdc")._list_folders[-1], add={2: marks.Mark("suspect", "in doubt")}
    )
    assert verified(saved / "iter_0000004", capsys) == (1, ["damaged"])
    assert (saved / "latest_checkpointed_iteration.txt").read_text() == "-1"


def test_verify_takes_one_checkpoint_under_any_name(saved, tmp_path, capsys):
    # As `cp -r` leaves it: with new times, in any order.
    best = shutil.copytree(saved / "iter_0000002", tmp_path / "our best", copy_function=shutil.copy)
    assert verified(best, capsys) == (0, ["whole"])


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata"])
def test_verify_names_a_file_that_is_broken(saved, capsys, name):
    require("tqdm")
    path = saved / "iter_0000002" / name
    path.write_bytes(bytes(path.stat().st_size))
    assert cli.main(["checkpoints", str(path.parent), "--verify"]) == 1
    assert f"{name} is broken" in capsys.readouterr().out


def test_verify_does_not_vouch_for_a_checkpoint_without_a_fingerprint_of_its_files(tmp_path, capsys):
    assert verified(unpacked("checkpoints/paused", tmp_path), capsys) == (1, ["unknown"])
    assert statuses(tmp_path) == {3: "unverified"}
