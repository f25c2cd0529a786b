"""A strict stand-in for CUDA and NCCL, on top of CPU mode.

All data stays in CPU tensors, and all work is done when its call returns. But the plugin, and only the
plugin, is told that its device is a GPU and its backend NCCL, so it takes the branches that it takes there.
The stand-in tracks where each tensor would be and in what order the work could run, and records what would
fail, or might give a wrong result. It raises nothing, because a check that fails is only switched off.

| Module      | What it models                                                                  |
|-------------|---------------------------------------------------------------------------------|
| frames      | Who is calling: the plugin, or other code                                       |
| report      | A process's violations and statistics, and their file                           |
| streams     | Streams, events and the host's threads, each with a vector clock                |
| threads     | The order that `threading` gives to the host's threads                          |
| memory      | Whether a storage is on the device, on the host or pinned, and who has used it  |
| copies      | Copies between host and device, and the queue of the engine that makes them     |
| operators   | Each of torch's operators, as work on a stream                                  |
| tensors     | What Python code asks of a tensor: `device`, `to`, `numpy` and the factories    |
| runtime     | The rest of `torch.cuda`                                                        |
| kernels     | Triton's launches                                                               |
| collectives | NCCL                                                                            |
| hook_stream | The side stream on which core 0.19 runs the hooks of parameters                 |

It does not see what is done through a NumPy array or an address after that was taken from a tensor, except
in the kernels. It takes a strided tensor to cover all bytes from its first to its last.
"""

import functools
from dataclasses import dataclass
from pathlib import Path

from helpers import SCRIPTS, jobs
from helpers.strict import report
from helpers.strict.report import read as reports

__all__ = ["Job", "install", "launch", "reports"]


@functools.cache
def install(folder=".", *, hook_stream=False):
    """Turns the stand-in on for the rest of the process, which must be in CPU mode.

    The process writes its report into `folder` as it ends, and `reports` reads them. `hook_stream` runs the
    hooks of parameters on a side stream, as core 0.19 does.
    """
    from helpers.strict import collectives, kernels, operators, runtime, tensors, threads
    from helpers.strict import hook_stream as hooks
    from helpers.strict.streams import thread
    from megatron_sdc.checks.replay import operators as replay_operators

    report.install(Path(folder).resolve())
    for part in (threads, tensors, runtime, kernels, collectives, *[hooks] * hook_stream):
        part.install()
    operators.Operators().__enter__()
    # The stand-in is the device, so nothing goes beneath it.
    replay_operators.beneath_other_modes = lambda mode: mode
    # Nor does anything see the operators with which it does a copy's or a kernel's work.
    is_idle = replay_operators.does_no_arithmetic
    replay_operators.does_no_arithmetic = lambda operator: thread.is_unchecked or is_idle(operator)


@dataclass
class Job(jobs.Job):
    reports: list
    """Each rank's `Report`, by rank."""

    @property
    def violations(self):
        return sorted({violation for report in self.reports for violation in report.violations})


def launch(folder, flags, *, hook_stream=False, bugs="", variables=None, **options):
    """Runs a job as `jobs.launch` does, under the stand-in. `bugs` names functions in planted_bugs.py."""
    report.remove(folder)
    own = {"STRICT_HOOK_STREAM": "1" * hook_stream, "STRICT_BUGS": bugs}
    script = SCRIPTS / "strict_train.py"
    job = jobs.launch(folder, flags, script=script, variables=own | (variables or {}), **options)
    found = reports(folder)
    assert [one.rank for one in found] == list(range(len(job.logs))), job.tail()
    return Job(job.folder, job.exit_codes, job.logs, found)
