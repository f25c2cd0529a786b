"""Audits every step of many healthy jobs on CPU, and counts the false alarms. `scripts/soak` runs it."""

import argparse
import functools
import math
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from helpers import jobs, processes
from helpers.layouts import LAYOUTS
from helpers.matrix import CPU_KERNELS, cells, support_table


def share(cell):
    """A third of the steps jitter. Many ranks on few cores are slow, and so is FP8."""
    kernels = {"repeating": 2, "jittering": 1}[cell.kernels]
    return kernels / LAYOUTS[cell.layout].ranks ** 2 / (2 if "FP8" in cell.precision else 1)


def smallest_job(layout, precision):
    """One layer for each model chunk, and two microbatches."""
    chunks = 4 if "virtual" in layout.options else 2 if "pipeline" in layout.options else 1
    # FP8 needs each shard's sizes to be multiples of 32.
    hidden = 128 if "FP8" in precision and "tensor" in layout.options else 32
    return (
        f"--num-layers {chunks} --global-batch-size {layout.replicas * 4} "
        f"--hidden-size {hidden} --ddp-bucket-size 1000000 --log-interval 100 "
        "--sdc-microbatch-audit-interval 10 --sdc-weight-check-interval 10"
    )


def soak(cell, steps, folder, totals):
    train = functools.partial(jobs.launch, folder, time_limit=processes.TIME_LIMIT + 5 * steps)
    job = cell.run(train, steps, smallest_job(LAYOUTS[cell.layout], cell.precision))
    job.assert_exit(86)
    totals[f"healthy steps with {cell.kernels} kernels"] += min(steps, job.verdict["step"] - 1)
    totals["incidents in them"] += sum(incident["step"] <= steps for incident in job.incidents)
    totals.update({f"runs of {check}": runs for check, runs in job.checks.items()})
    cell.assert_passed(job, steps)


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="healthy steps in all (default: 20000)")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cells with this in their name")
    options = parser.parse_args()
    chosen = [cell for cell in cells(CPU_KERNELS) if options.only in str(cell)]
    if options.steps < 1 or not chosen:
        parser.error(f"no cell has {options.only!r} in its name" if not chosen else "--steps must be above 0")
    os.environ["NO_HISTORY"] = "1"
    root, began = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
    weight, marks, totals = sum(map(share, chosen)), {}, Counter()
    for number, cell in enumerate(chosen, 1):
        steps, folder = math.ceil(options.steps * share(cell) / weight), root / str(number)
        try:
            soak(cell, steps, folder, totals)
            marks[cell] = "CPU"
        except AssertionError:
            marks[cell] = "FAILED"
        progress = f"{number}/{len(chosen)} after {time.monotonic() - began:.0f} s"
        print(f"{progress}: {cell}, {steps} steps: {marks[cell]} ({folder})", flush=True)
    print(f"\n{support_table(marks)}\n", *(f"{name}: {total}" for name, total in totals.items()), sep="\n")
    return int("FAILED" in marks.values())


if __name__ == "__main__":
    sys.exit(main())
