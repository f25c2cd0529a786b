"""Simulates a rare fault in an 8B model on 64 GPUs: `python -m megatron_sdc.lab.bench.rare_faults`.

One device gets a linear wrong at some rate. The plan, the follow-up's test and bound, and the strikes are the
code that a job runs. The arithmetic is simulated, and the trial is left out, which could only name it sooner.
"""

import argparse
import math
import statistics
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_sdc.checks.follow_up import time_of_linear
from megatron_sdc.checks.replay.attribution import REPEATS
from megatron_sdc.core.plan import make_plan
from megatron_sdc.core.startup_block import Plan
from megatron_sdc.formats.io import write_atomically
from megatron_sdc.verdict.follow_up import redo_in_bursts
from megatron_sdc.verdict.strikes import Strike, Strikes
from megatron_sdc.verdict.watch import WATCH_SHARE, WATCH_STEPS, Watch

RATES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
_RANKS = 64
_MOST_STEPS = 1_000_000
_PEERS = (1, 2, 3)
_LLAMA_8B = (
    "--seq-length 8192 --vocab-size 128256 --group-query-attention --num-query-groups 8 --swiglu "
    "--disable-bias-linear --normalization RMSNorm --position-embedding-type rope --bf16 --sequence-parallel "
    "--untie-embeddings-and-output-weights --use-distributed-optimizer --micro-batch-size 1 --num-layers 32 "
    "--hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --tensor-model-parallel-size 2 "
    "--global-batch-size 512"
)


class Fault(NamedTuple):
    rate: float
    repeats: bool
    """Whether the same operands always give the same wrong result."""
    layers: int = 1
    """The number of layers in which the linear is wrong."""


class Job:
    """Without `follows_up`, a device is named as in 0.1.0: if it is outvoted twice, or on its strikes."""

    def __init__(self, plan: Plan, chance: np.random.Generator, *, follows_up: bool) -> None:
        planning = plan.planning
        self._plan, self._chance, self._follows_up = plan, chance, follows_up
        self._workload = planning.workload
        more = replace(planning.config, budget=planning.config.budget + 100 * WATCH_SHARE)
        self._on_watch = make_plan(more, planning.workload, planning.replicas, planning.device_kinds)
        self._time_of_run = time_of_linear("layers.", planning.workload)

    def corrupted_steps(self, fault: Fault) -> float:
        """Returns the steps from the first wrong result in training to the verdict."""
        first = self._steps_until(fault, self._workload.microbatches * fault.layers)
        return max(self._named_at(fault) - first, 0)

    def _named_at(self, fault: Fault) -> float:
        strikes, watch, step = Strikes(_RANKS), Watch(self._plan.planning.config.follow_up, 0), 0
        while step < _MOST_STEPS:
            wait, is_on_scratch = self._next_sign(fault, watch)
            step += wait
            watch.begin_step(step)
            if fault.repeats or self._is_named_by_replays(fault, watch, is_on_scratch=is_on_scratch):
                return step
            if not is_on_scratch:
                strikes.forget_old(step)
                strikes.add(Strike(0, step, step))
                if strikes.stands_out(0):
                    return step
            if self._follows_up:
                watch.add(Strike(0, step, step))
        return math.inf

    def _next_sign(self, fault: Fault, watch: Watch) -> tuple[int, bool]:
        """Returns the steps until the device is next seen wrong, and whether the watch's runs show it."""
        watched = 0
        if watch.ranks:
            cost = WATCH_SHARE + self._on_watch.estimated_cost - self._plan.estimated_cost
            watched = min(WATCH_STEPS, int(watch.time_left / cost))
            audited = self._steps_until(fault, self._audited_calls(self._on_watch, fault))
            on_scratch = self._steps_until(fault, WATCH_SHARE / self._time_of_run)
            watch.spend(cost * min(audited, on_scratch, watched))
            if min(audited, on_scratch) <= watched:
                return min(audited, on_scratch), on_scratch < audited
            watch.ranks.clear()
        return watched + self._steps_until(fault, self._audited_calls(self._plan, fault)), False

    def _is_named_by_replays(self, fault: Fault, watch: Watch, *, is_on_scratch: bool) -> bool:
        if not self._follows_up:
            # The vote has the device run its own work and its peers'. That may be a whole microbatch.
            intervals = {check.name: check.interval for check in self._plan.checks}
            whole = 1 / (self._workload.microbatches * intervals["microbatch_audit"])
            calls = fault.layers if self._chance.random() < whole / self._plan.audited_share else 1
            return bool(self._chance.binomial(REPEATS * (1 + len(_PEERS)) * calls, fault.rate))

        def burst(runs: int) -> dict[int, int | None]:
            is_wrong = self._chance.random(runs) < fault.rate
            changes = np.count_nonzero(is_wrong[1:] | is_wrong[:-1])
            return {0: (int(changes) + 1) // 2, **dict.fromkeys(_PEERS, 0)}

        return redo_in_bursts(
            0, _PEERS, burst, watch, self._time_of_run, is_second_sign=is_on_scratch
        ).convicts

    def _audited_calls(self, plan: Plan, fault: Fault) -> float:
        # A device is seen in its own work and in its replays.
        return 2 * plan.audited_share * self._workload.microbatches * fault.layers

    def _steps_until(self, fault: Fault, calls_in_step: float) -> int:
        return int(self._chance.geometric(1 - (1 - fault.rate) ** calls_in_step))


def medians(plan: Plan, layers: int, jobs: int) -> dict[str, dict[float, float]]:
    """Returns the median corrupted steps by rate, for each kind of fault and each way of naming it."""
    lines = {
        "does not repeat, as in 0.1.0": (False, False),
        "does not repeat, followed up": (False, True),
        "repeats, as in 0.1.0": (True, False),
        "repeats, followed up": (True, True),
    }
    found: dict[str, dict[float, float]] = {}
    for name, (repeats, follows_up) in lines.items():
        job = Job(plan, np.random.default_rng(0), follows_up=follows_up)
        faults = (Fault(rate, repeats, layers) for rate in RATES)
        found[name] = {f.rate: statistics.median(job.corrupted_steps(f) for _ in range(jobs)) for f in faults}
    return found


def main() -> None:
    from megatron_sdc.ops.estimate import plan_for

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=401, help="for each kind and rate (default: 401)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the first table, as SVG")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be above 0")
    plan = plan_for(_LLAMA_8B.split(), _RANKS)
    print(f"Simulated. Audits see {plan.audited_share:.2%} of the work, at {plan.estimated_cost:.1%} in all.")
    tables = {layers: medians(plan, layers, options.jobs) for layers in (1, plan.planning.workload.layers)}
    for layers, table in tables.items():
        print(f"\nMedian corrupted steps, for a linear that is wrong in {layers} layer(s)")
        print(f"{'rate':30}" + "".join(f"{rate:>10g}" for rate in RATES))
        for name, row in table.items():
            print(f"{name:30}" + "".join(f"{steps:>10,.0f}" for steps in row.values()))
    if options.plot:
        from megatron_sdc.lab.campaign.plots import naming_curves

        svg = str(naming_curves(tables[1], "simulated steps"))
        opening = '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
        write_atomically(options.plot, svg.replace("<svg", f'{opening} width="420"', 1).encode())


if __name__ == "__main__":
    main()
