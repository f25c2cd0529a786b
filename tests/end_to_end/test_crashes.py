"""A rank that dies or fails ends the job without a hang, and loses no checkpoint."""

import shutil

import pytest

from helpers.checkpoints import saving
from helpers.jobs import EVERYTHING, PLAIN, SHARDED, launch, protect
from helpers.layouts import LAYOUTS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("step", "faults", "writes"),
    [
        (9, [], {"latest_train_state.pt", "latest_checkpointed_iteration.txt", ".sdc_record.json"}),
        (
            14,
            [f"rank=0,step=14,call={call},pattern=nan" for call in (1, 5)],
            {".sdc_ledger.json", "latest_train_state.pt", ".sdc_record.json"},
        ),
    ],
    ids=["save", "ledger-and-rescue"],
)
def test_a_kill_at_any_write_leaves_a_checkpoint_that_loads(tmp_path, clean, step, faults, writes):
    flags, killed_at = f"{PLAIN} {protect()} {saving(step - 1)}", []
    launch(tmp_path / "first", flags, ranks=1, steps=4).assert_exit(0)
    for number in range(1, 40):
        folder = tmp_path / str(number)
        shutil.copytree(tmp_path / "first" / "saved", folder / "saved")
        options = {"steps": step - (not faults), "faults": faults, "quirks": "killed_at_a_write"}
        variables = {"KILL_IN": "stop" if faults else "save", "KILL_AT": str(number)}
        job = launch(folder, flags, ranks=1, may_be_killed=True, variables=variables, **options)
        if job.exit_codes != [-9]:
            break
        killed_at.append(job.log.rpartition("killed at ")[2].split()[1])
        resumed = launch(folder, f"{PLAIN} {protect()} --load saved", ranks=1, steps=15)
        assert min(resumed.history) > 4
        resumed.assert_same_as(clean(PLAIN, ranks=1, steps=15), 15)
    job.assert_exit(86 if faults else 0)
    assert all(any(name.startswith(write) for name in killed_at) for write in writes), killed_at


def test_a_replay_that_fails_on_one_rank_of_a_team_ends_the_job_without_a_hang(train):
    flags = f"{SHARDED} {LAYOUTS['TP2 x DP2'].flags} {protect(layer=1)}"
    job = train(flags, ranks=4, quirks="no_memory_for_replay")
    job.assert_exit(1)
    assert "no memory left" in job.logs[1]
    assert "Timed out" not in job.log


def test_a_failed_microbatch_replay_leaves_no_rank_waiting_in_a_collective(train):
    job = train(
        f"{PLAIN} {protect(microbatch=1)}", quirks="no_memory_for_microbatch_replay collective_in_loss"
    )
    job.assert_exit(1)
    assert "no memory left" in job.logs[1]
    assert "Timed out" not in job.log


def test_a_crashed_rank_ends_the_job(train):
    job = train(f"{PLAIN} {EVERYTHING}", quirks="rank_dies")
    assert job.exit_codes == [1, 9, 1]
    assert job.incidents == []
