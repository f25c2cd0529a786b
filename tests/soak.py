"""Audits every step of many healthy jobs on CPU, and counts the false alarms. `scripts/soak` runs it."""

import argparse
import functools
import math
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jobs
from matrix import CPU_KERNELS, cells, support_table

SHARES = {"repeating": 2 / 3, "jittering": 1 / 3}
MICROBATCH_AUDIT_INTERVAL = 8


def soak(cell, steps, folder, totals):
    time_limit = jobs.TIME_LIMIT + 5 * steps
    train = functools.partial(jobs.launch, folder, time_limit=time_limit)
    job = cell.run(train, steps, MICROBATCH_AUDIT_INTERVAL)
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
    root, began = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
    weight, marks, totals = sum(SHARES[cell.kernels] for cell in chosen), {}, Counter()
    for number, cell in enumerate(chosen, 1):
        steps, folder = math.ceil(options.steps * SHARES[cell.kernels] / weight), root / str(number)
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
