"""Measures the host's time in the plugin: `python -m megatron_sdc.lab.bench.host_time [-- FLAGS]`.

A faster device does not shorten this time. Two replicas train models so narrow that arithmetic hardly counts,
in CPU mode. Replayed work, the kernels and gloo's threads are left out, and so is what a launch takes on a
GPU beyond the same call on a CPU. The sampled checks run on different steps, so a fit tells them apart.
"""

import argparse
import contextlib
import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_sdc.checks import optimizer
from megatron_sdc.checks.optimizer import STEPS_BETWEEN_SLICES
from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.lab import launcher
from megatron_sdc.lab.bench.command import megatron_flags
from megatron_sdc.lab.bench.suites import TrialShape
from megatron_sdc.lab.cpu import engine, mode

_RANKS = 2
_SECONDS_FOR_A_TRIAL = 1800
# By then each transfer has found its size, and has stopped waiting.
_WARM_UP = 21
_SHALLOW, _DEEP = 2, 32
_FEW, _MANY = 1, 8
_FILES_SHOWN = 12


class _Part(NamedTuple):
    title: str
    interval: int
    """The steps from one run to the next in this benchmark."""
    usual_interval: int
    """The same in a job whose steps are long enough for the budget to allow a layer audit on each."""
    flag: str = ""


_PARTS = (
    _Part("every step", 1, 1),
    _Part("layer_audit", 2, 1, "--sdc-layer-audit-interval"),
    _Part("weights", 3, 1, "--sdc-weight-check-interval"),
    _Part("optimizer's slice", STEPS_BETWEEN_SLICES, STEPS_BETWEEN_SLICES),
    _Part("microbatch_audit", 7, 50, "--sdc-microbatch-audit-interval"),
)


class _Fit(NamedTuple):
    """What each of `_PARTS` takes on a step that has it, on the mean of the ranks."""

    milliseconds: NDArray[np.float64]
    launches: NDArray[np.float64]
    by_file: dict[str, NDArray[np.float64]]


def _run_rank(flags: Sequence[str], result: Path) -> None:
    sys.argv = ["host_time", *flags]
    mode.enable()
    from megatron_sdc.lab.bench.host_sampler import HostSampler
    from megatron_sdc.lab.demo import train_gpt
    from megatron_sdc.mcore.hooks import TrainerHooks
    from megatron_sdc.mcore.install import install
    from megatron_sdc.mcore.patch import patched

    sampler, steps, train_step = HostSampler(), [], TrainerHooks.train_step

    def sampled(hooks: TrainerHooks, *args: Any) -> Any:
        with sampler.sampling():
            outcome = train_step(hooks, *args)
        if hooks.manager.recomputes:
            exit_with("a step was recomputed, so this is not the time of healthy steps")
        steps.append([sampler.launches, sampler.seconds])
        return outcome

    install()
    with (
        sampler.as_on_a_gpu(),
        patched(TrainerHooks, train_step=sampled),
        # A slice is as long for any model, and its arithmetic would count.
        patched(optimizer, SLICE=64),
        contextlib.chdir(result.parent),
    ):
        train_gpt.main()
    result.write_text(json.dumps(steps))


def _measure(layers: int, microbatches: int, options: argparse.Namespace) -> _Fit:
    shape = TrialShape(
        layers=layers, hidden=8, heads=1, sequence=8, micro_batch=1, microbatches=microbatches, vocabulary=128
    )
    extra = [f"{part.flag}={part.interval}" for part in _PARTS if part.flag]
    extra += [f"--train-iters={_WARM_UP + options.steps}", *options.flags]
    flags = megatron_flags(shape, "bf16", _RANKS, extra)
    if options.plain_optimizer:
        flags.remove("--use-distributed-optimizer")
    os.environ["OMP_NUM_THREADS"] = "1"
    preload = "preload_engine" if engine.is_asked_for(flags) else "preload"
    starter = launcher.starter_for(on_gpu=False, preload=[f"megatron_sdc.lab.cpu.{preload}"])
    with launcher.log_folder("host-time-", None) as folder, launcher.running(starter) as job:
        results, log = [folder / f"{rank}.json" for rank in range(_RANKS)], folder / "log.txt"
        for rank, result in enumerate(results):
            job.start(launcher.rank_environment(rank, _RANKS, job.port), log, _run_rank, flags, result)
        if launcher.wait(job.processes, time_limit=_SECONDS_FOR_A_TRIAL) != [0] * _RANKS:
            raise SDCError(f"a rank failed. The log ends with:\n{log.read_text()[-3000:]}")
        return _fit(
            [row for r in results for row in list(enumerate(json.loads(r.read_text()), 1))[_WARM_UP:]]
        )


def _fit(steps: Sequence[tuple[int, tuple[int, dict[str, float]]]]) -> _Fit:
    solve = np.linalg.pinv(np.array([[step % p.interval == 0 for p in _PARTS] for step, _ in steps], float))
    files = {file for _, (_, seconds) in steps for file in seconds}
    by_file = {file: solve @ [1000 * seconds.get(file, 0) for _, (_, seconds) in steps] for file in files}
    return _Fit(np.sum([*by_file.values()], 0), solve @ [launches for _, (launches, _) in steps], by_file)


def _report(shallow: _Fit, deep: _Fit, long: _Fit) -> list[str]:
    per_layer = (deep.milliseconds - shallow.milliseconds) / (_DEEP - _SHALLOW)
    per_microbatch = (long.milliseconds - shallow.milliseconds) / (_MANY - _FEW)
    fixed = shallow.milliseconds - _SHALLOW * per_layer - _FEW * per_microbatch
    table = np.stack([fixed, per_layer, per_microbatch, deep.milliseconds, deep.launches], 1)
    shares = np.array([1 / part.usual_interval for part in _PARTS])
    rows = {part.title: row for part, row in zip(_PARTS, table, strict=True)} | {"mean": shares @ table}
    headings = ("fixed", "a layer", "a microbatch", f"{_DEEP} layers", "Triton calls")
    by_file = Counter({file: shares @ milliseconds for file, milliseconds in deep.by_file.items()})
    return [
        f"{'milliseconds':20}" + "".join(f"{heading:>14}" for heading in headings),
        *(f"{title:20}" + "{:14.2f}{:14.3f}{:14.3f}{:14.2f}{:14.0f}".format(*r) for title, r in rows.items()),
        "",
        "The mean has " + ", ".join(f"{p.title} on 1 step in {p.usual_interval}" for p in _PARTS[1:]) + ".",
        f"The last two columns are for {_FEW} microbatch. There the mean is mostly in:",
        *(f"{milliseconds:6.2f}  {file}" for file, milliseconds in by_file.most_common(_FILES_SHOWN)),
        f"The load was {os.getloadavg()[1]:.1f}, on {os.cpu_count()} cores. Other work raises these times.",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=210, help="measured steps for each of three models")
    parser.add_argument("--plain-optimizer", action="store_true", help="do not shard the optimizer")
    parser.add_argument("flags", nargs="*", metavar="-- FLAGS", help="for Megatron, or --sdc flags")
    options = parser.parse_args()
    if options.steps < 2 * STEPS_BETWEEN_SLICES:
        parser.error(f"--steps must be at least {2 * STEPS_BETWEEN_SLICES}, to tell the checks apart")
    try:
        fits = [_measure(*sizes, options) for sizes in ((_SHALLOW, _FEW), (_DEEP, _FEW), (_SHALLOW, _MANY))]
    except SDCError as error:
        exit_with(error)
    print(*_report(*fits), sep="\n")


if __name__ == "__main__":
    main()
