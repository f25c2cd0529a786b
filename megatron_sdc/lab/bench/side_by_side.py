"""Measures the whole cost on a noisy CPU: `python -m megatron_sdc.lab.bench.side_by_side [-- FLAGS]`.

A protected job and a plain one step at the same time, and share each core, so whatever slows the machine
slows both alike. The figure is the ratio of their processor times for Megatron's whole loop, in all threads.
Time in which a rank only waits for another is left out.
"""

import argparse
import dataclasses
import json
import os
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.lab import launcher
from megatron_sdc.lab.bench import suites
from megatron_sdc.lab.bench.command import megatron_flags
from megatron_sdc.lab.bench.sampling import Sample, estimate
from megatron_sdc.lab.cpu import engine, mode

_RANKS = 2
_SECONDS_FOR_THE_JOBS = 7200
_TIMES = ("all", "other threads", "system")


def _run_rank(spec: suites.ArmSpec, flags: Sequence[str], rounds: int, folder: Path) -> None:
    rank, cores = int(os.environ["RANK"]), sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    sys.argv = ["side_by_side", *flags]
    mode.enable()
    from megatron_sdc.lab.bench import arms, trainer

    arm = arms.make(spec, trainer.set_up(1)[0], folder)
    arm.attach()
    steps = []
    with arm.turn():
        # Every check runs on the first step, and compiles its kernels.
        arm.step(arm.steps.following())
        for round_ in range(rounds):
            number = arm.steps.sample(round_)
            _meet(folder, f"{round_}-", f"{spec.name}-{rank}")
            start = _clocks()
            arm.step(number)
            steps.append([number, *(_clocks() - start).tolist()])
    if problems := arm.finish()[1]:
        exit_with(f"these were not healthy steps: {'; '.join(problems)}")
    if not arm.steps.is_sampled():
        exit_with("these are too few --rounds to time each check three times")
    plan = arm.plan and [arm.plan.estimated_cost, {check.name: check.interval for check in arm.plan.checks}]
    (folder / f"{spec.name}-{rank}.json").write_text(json.dumps({"steps": steps, "plan": plan}))


def _clocks() -> NDArray[np.float64]:
    """Returns the seconds so far for each of `_TIMES`."""
    whole, main = time.process_time(), time.thread_time()
    return np.array([whole, whole - main, resource.getrusage(resource.RUSAGE_THREAD).ru_stime])


def _meet(folder: Path, round_: str, name: str) -> None:
    """Returns when all ranks of both jobs have come to this round."""
    (folder / f"{round_}{name}").touch()
    while len([*folder.glob(f"{round_}*")]) < 2 * _RANKS:
        time.sleep(0.005)


def _measure(trial: suites.Trial, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Returns the records of the plain job's ranks, and then those of the protected one's."""
    flags = megatron_flags(trial.shape, "bf16", _RANKS, options.flags)
    os.environ["OMP_NUM_THREADS"] = "1"
    preload = "preload_engine" if engine.is_asked_for(flags) else "preload"
    starter = launcher.starter_for(on_gpu=False, preload=[f"megatron_sdc.lab.cpu.{preload}"])
    specs = suites.BASELINES[0], suites.BASELINES[1] if options.control else trial.arms[0]
    with (
        launcher.log_folder("side-by-side-", None) as folder,
        launcher.running(starter) as plain,
        launcher.running(starter) as protected,
    ):
        log = folder / "log.txt"
        for spec, job in zip(specs, (plain, protected), strict=True):
            for rank in range(_RANKS):
                variables = launcher.rank_environment(rank, _RANKS, job.port)
                job.start(variables, log, _run_rank, spec, flags, options.rounds, folder)
        if any(launcher.wait([*plain.processes, *protected.processes], time_limit=_SECONDS_FOR_THE_JOBS)):
            raise SDCError(f"a rank failed. The log ends with:\n{log.read_text()[-3000:]}")
        paths = (folder / f"{spec.name}-{rank}.json" for spec in specs for rank in range(_RANKS))
        return [json.loads(path.read_text()) for path in paths]


def _report(records: Sequence[dict[str, Any]]) -> list[str]:
    plain, protected = np.array([record["steps"] for record in records]).reshape(2, _RANKS, -1, 4).mean(1)
    estimated, intervals = records[-1]["plan"] or (0, {})
    kinds = sorted({1, *filter(None, intervals.values())})
    rounds = [*enumerate(zip(plain, protected, strict=True))]
    found = [
        estimate(
            [Sample(n, int(ours[0]), ours[i] - theirs[i], theirs[1]) for n, (theirs, ours) in rounds], kinds
        )
        for i in range(1, len(_TIMES) + 1)
    ]
    lines = [
        f"A plain step takes {plain[:, 1].mean():.2f} s of processor time.",
        f"Overhead: {found[0].share:.2%} +- {found[0].margin:.2%}. The plan's estimate is {estimated:.2%}.",
        "".join(f"{name:>15}" for name in _TIMES) + "  interval",
    ]
    for kind in kinds:
        names = ", ".join(name for name, interval in intervals.items() if interval == kind)
        lines.append("".join(f"{one.by_interval[kind]:15.2%}" for one in found) + f"  {kind}: {names}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suite", choices=("defaults", "aws"), default="defaults")
    parser.add_argument("--rounds", type=int, default=16, help="timed steps of each job")
    parser.add_argument("--micro-batch", type=int, default=suites.TrialShape.micro_batch)
    parser.add_argument("--layers", type=int, default=suites.TrialShape.layers)
    parser.add_argument("--control", action="store_true", help="compare two plain jobs")
    parser.add_argument("flags", nargs="*", metavar="-- FLAGS", help="for Megatron, or --sdc flags")
    options = parser.parse_args()
    shape = dataclasses.replace(suites.TrialShape(), micro_batch=options.micro_batch, layers=options.layers)
    try:
        print(*_report(_measure(suites.SUITES[options.suite](shape)[0], options)), sep="\n")
    except SDCError as error:
        exit_with(error)


if __name__ == "__main__":
    main()
