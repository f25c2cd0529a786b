"""The launcher of ranks, on processes that import nothing of Megatron."""

import os
import signal
import sys
import time

import pytest

from megatron_sdc.lab import launcher


def test_a_rank_has_its_environment_and_appends_to_its_log(tmp_path):
    log = tmp_path / "log.txt"
    log.write_text("earlier\n")
    with launcher.running(launcher.spawn) as job:
        environment = launcher.rank_environment(1, 3, job.port)
        job.start(environment, log, os.system, "echo $RANK of $WORLD_SIZE; echo $MASTER_PORT >&2")
        assert launcher.wait(job.processes) == [0]
    assert log.read_text() == f"earlier\n1 of 3\n{job.port}\n"


def test_waiting_ends_at_the_first_failure_and_tells_it_from_the_ranks_that_are_killed(tmp_path):
    with launcher.running(launcher.spawn) as job:
        job.start({}, tmp_path / "log.txt", time.sleep, 600)
        job.start({}, tmp_path / "log.txt", sys.exit, 3)
        assert launcher.wait(job.processes) == [None, 3]
    assert [process.exitcode for process in job.processes] == [-signal.SIGKILL, 3]


def test_no_rank_outlives_a_time_limit_or_an_interruption(tmp_path):
    with pytest.raises(KeyboardInterrupt), launcher.running(launcher.spawn) as job:
        job.start({}, tmp_path / "log.txt", time.sleep, 600)
        assert launcher.wait(job.processes, time_limit=0.05) == [None]
        raise KeyboardInterrupt
    assert job.processes[0].exitcode == -signal.SIGKILL
