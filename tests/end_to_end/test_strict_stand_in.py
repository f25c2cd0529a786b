"""The strict stand-in for CUDA reports each kind of mistake, and passes the same code without it."""

import functools
import os
import re

import pytest
import torch.distributed as dist

from helpers import processes, strict
from helpers.jobs import PLAIN, protect

pytestmark = pytest.mark.slow

# For each function in strict_programs.py, the start of the violation that its mistake gives.
PROGRAMS = {
    "host_operand": "mixed: add",
    "device_index": "mixed: index",
    "generator": "mixed: a generator",
    "host_address": "address: a kernel on the device reads host memory",
    "strided_collective": "nccl: a strided tensor",
    "dtype_in_a_collective": "nccl: torch.int16",
    "asynchronous_collective": "race: a read on the default stream beside a write on the stream of group",
    "gather_beside_a_read": "race: a write on the stream of group",
    "side_stream_starts_early": "race: a read on a side stream beside a write on the default stream",
    "streams_share_bytes": "race: a write on the default stream beside a write on a side stream",
    "event_is_recorded_early": "race: a read on the default stream beside a write on a side stream",
    "host_hashes_an_unfinished_copy": "race: a read on the main thread beside a write on the default stream",
    "unfinished_event_is_timed": "event:",
    "freed_under_a_side_stream": "reuse:",
    "mapped_memory_is_not_registered": "pageable:",
    "joined_thread_has_not_waited": "race: a write on the default stream beside a read on a side stream",
    "future_has_not_waited": "race: a write on the default stream beside a read on a side stream",
    "signalling_thread_has_not_waited": "race: a write on the default stream beside a read on a side stream",
    "device_wait_misses_a_late_thread": "race: a write on the default stream beside a read on a side stream",
    "thread_has_its_own_stream": "race: a read on a side stream beside a write on the default stream",
    "hook_shares_memory": "race: a write on the default stream beside a write on the stream of the param",
}
# For each function in planted_bugs.py: its job, since some replace the same code, and its violation.
BUGS = {
    "host_tensor_in_a_collective": (0, r"nccl: a host tensor in allreduce, at .* reduce_in_place"),
    "numpy_of_device_data": (0, r"numpy: .* through_numpy"),
    "forgotten_upload": (0, r"mixed: cat of host and device tensors, at comm/ring.py"),
    "nothing_is_pinned": (0, r"pageable: .* at kernels/transfers.py"),
    "no_wait_for_the_snapshot": (0, r"race: a write on the default stream beside a read on a side .*/optim/"),
    "early_read_of_a_copy": (1, r"race: a read on the main thread beside a write on the default .*bugs.py"),
    "reused_staging_buffer": (1, r"race: a write on the main thread beside a read on the default .*halves"),
    "no_wait_for_a_transfer": (1, r"race: .* beside a write on the stream of group .* at comm/ring.py"),
}


def _run_programs(folder, calls):
    from megatron_sdc.lab.cpu import mode as cpu_mode

    cpu_mode.enable()
    strict.install(folder, hook_stream=True)
    import strict_programs

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for name, *arguments in calls:
        getattr(strict_programs, name)(*arguments)


def report_of(folder, *calls):
    assert processes.wait([processes.fork(_run_programs, os.fspath(folder), calls)], 60) == [0]
    (report,) = strict.reports(folder)
    return report


@pytest.mark.quick
def test_right_programs_pass(tmp_path):
    report = report_of(tmp_path, *((name, False) for name in PROGRAMS))
    assert report.violations == []
    assert report.counts["launches of hash_one"] == 2


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_programs_mistake_is_reported(tmp_path, name):
    (violation,) = report_of(tmp_path, (name, True)).violations
    assert violation.startswith(PROGRAMS[name])


def test_a_read_queues_behind_the_unfinished_copies_of_another_stream(tmp_path):
    report = report_of(tmp_path, ("read_behind_two_copies",))
    assert (report.violations, report.bytes_ahead_of_a_read) == ([], 2 * 4096)


@pytest.fixture(scope="module")
def job_with_bugs(tmp_path_factory):
    @functools.cache
    def launch(number):
        bugs = " ".join(name for name, (job, _) in BUGS.items() if job == number)
        folder = tmp_path_factory.mktemp("bugs")
        return strict.launch(folder, f"{PLAIN} {protect(layer=1)}", ranks=2, steps=2, bugs=bugs)

    return launch


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_the_plugin_is_reported_although_the_job_passes(job_with_bugs, bug):
    number, expected = BUGS[bug]
    job = job_with_bugs(number)
    job.assert_exit(0)
    assert job.incidents == []
    assert any(re.match(expected, violation) for violation in job.violations), "\n".join(job.violations)
