"""`megatron-sdc bench`: its options, and the run through its trials."""

import argparse
import contextlib
import dataclasses
import importlib.util
import math
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError, suggest
from megatron_sdc.formats.io import write_record
from megatron_sdc.lab.bench import flags, text
from megatron_sdc.lab.bench.suites import SUITES, Effort, Shape, Trial

SCHEMA = 1
_SIMULATION = "scale"
_RANKS = 2
_BLOCK_ON_GPUS = 6
# Smaller weights would fit in a GPU's cache, and time the launch.
_HIDDEN_FOR_BANDWIDTH = 2048
_SHAPE_HELP = {
    "layers": "transformer layers",
    "hidden": "hidden size",
    "heads": "attention heads",
    "sequence": "sequence length",
    "micro_batch": "samples in a microbatch",
    "microbatches": "microbatches a step, on each replica",
    "vocabulary": "vocabulary size",
}


def _number(kind: type[int] | type[float], least: int) -> Callable[[str], float]:
    def parse(given: str) -> float:
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(value := kind(given)) and value >= least:
                return value
        raise argparse.ArgumentTypeError(
            f"{given!r} is not a {'whole ' * (kind is int)}number from {least} up"
        )

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    count: dict[str, Any] = {"type": _number(int, 1), "metavar": "N"}
    amount = _number(float, 0)
    suites = f"all, or any of {', '.join(SUITES)}; or {_SIMULATION} alone"
    add("--suite", default="defaults", metavar="NAME,...", help=suites)
    add("--cpu", action="store_true", help="run on CPU even if there is a GPU")
    add("--ranks", **count, help=f"processes to start (default: {_RANKS}); not under torchrun or srun")
    for name, meaning in _SHAPE_HELP.items():
        add(f"--{name.replace('_', '-')}", **count, help=f"{meaning} (default: {getattr(Shape, name)})")
    add("--precision", choices=flags.PRECISIONS, default="bf16", help="default: bf16")
    add("--seconds", type=amount, default=120, help="for each trial's timed rounds (default: 120)")
    add(
        "--within",
        type=amount,
        default=0.2,
        metavar="PERCENT",
        help="end early at this margin (default: 0.2)",
    )
    add("--rounds", type=_number(int, 0), metavar="N", help="instead of those two; 0 leaves the breakdown")
    add("--block", **count, help=f"timed steps in a turn (default: 1 on CPU, {_BLOCK_ON_GPUS} on GPUs)")
    add("--breakdown-steps", type=_number(int, 0), default=12, metavar="N", help="0 is off (default: 12)")
    add("--no-memory", action="store_true", help="do not measure memory")
    add("--json", type=Path, metavar="FILE", help="write all figures, the hardware and the versions here")
    add("--dir", type=Path, help="keep the logs and records here")
    add("extra", nargs="*", metavar="-- FLAGS", help="for Megatron, or --sdc flags for every protected arm")


def _suites(given: str) -> list[str]:
    has_scout = importlib.util.find_spec("lm_resiliency") is not None
    if given == "all":
        if not has_scout:
            print("The scout suite is left out: lm-resiliency is not installed.", file=sys.stderr)
        return [name for name in SUITES if name != "scout" or has_scout]
    names = list(dict.fromkeys(name.strip() for name in given.split(",")))
    for name in names:
        if name not in SUITES:
            raise SDCError(f"--suite: no suite is called {name!r}; {suggest(name, SUITES)}")
    if "scout" in names and not has_scout:
        raise SDCError("--suite scout needs SCOUT: pip install --no-deps lm-resiliency==0.2.0")
    return names


def _shape(options: argparse.Namespace, **defaults: int) -> Shape:
    shape = Shape(**defaults | {name: size for name in _SHAPE_HELP if (size := getattr(options, name))})
    if shape.hidden % shape.heads:
        raise SDCError(f"--heads {shape.heads} does not divide --hidden {shape.hidden}")
    return shape


def _require_writable(path: Path | None) -> None:
    if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        raise SDCError(f"--json: cannot write {str(path)!r}")


def _folder(stack: contextlib.ExitStack, keep_in: Path | None) -> Path:
    if keep_in is None:
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sdc-bench-")))
    try:
        keep_in.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="sdc-bench-", dir=keep_in)).absolute()
    except OSError as error:
        raise SDCError(f"--dir: cannot write to {str(keep_in)!r}: {error.strerror}") from error


def main(options: argparse.Namespace) -> int:
    if options.suite == _SIMULATION:
        from megatron_sdc.lab.bench import scale

        return scale.main()
    suites = _suites(options.suite)
    if options.rounds == 0 and ("growth" in suites or not options.breakdown_steps):
        raise SDCError(
            "--rounds 0 measures only the breakdown, so it goes with neither growth nor --breakdown-steps 0"
        )
    flags.check_extra(options.extra)
    mp_group = flags.ranks_in_a_replica(options.extra)
    _shape(options)
    _require_writable(options.json)
    with contextlib.ExitStack() as stack:
        folder = _folder(stack, options.dir)
        # So that the ranks end with this process.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)))
        return _run(options, suites, mp_group, folder)


def _run(options: argparse.Namespace, suites: list[str], mp_group: int, folder: Path) -> int:
    from megatron_sdc.lab.bench.launcher import Launcher

    launcher = Launcher(on_cpu=options.cpu)
    if launcher.given_ranks and options.ranks not in (None, launcher.given_ranks):
        raise SDCError(f"--ranks is {options.ranks}, but the launcher has started {launcher.given_ranks}")
    effort = Effort(
        seconds=options.seconds,
        within=options.within / 100,
        rounds=options.rounds,
        block=options.block or (_BLOCK_ON_GPUS if launcher.gpus else 1),
        breakdown_steps=options.breakdown_steps,
        measures_memory=not options.no_memory,
    )
    runs: list[tuple[Trial, int, list[str]]] = []
    for suite in suites:
        is_hashing = suite == "fingerprint"
        ranks = launcher.given_ranks or options.ranks or mp_group * (1 if is_hashing else _RANKS)
        shape = _shape(options, **{"hidden": _HIDDEN_FOR_BANDWIDTH} if is_hashing and launcher.gpus else {})
        own = flags.gpu_flags(options.extra, are_shared=launcher.shares_gpus(ranks)) if launcher.gpus else []
        for trial in SUITES[suite](shape):
            words = flags.megatron_flags(
                trial.shape, options.precision, ranks, [*own, *trial.flags, *options.extra]
            )
            runs.append((trial, ranks, words))

    records: list[dict[str, Any]] = []
    for number, (trial, ranks, words) in enumerate(runs, 1):
        record = {"suite": trial.suite, "shape": dataclasses.asdict(trial.shape), "ranks": ranks}
        record |= {"precision": options.precision, "flags": words}
        if launcher.rank == 0:
            print(text.heading(record), flush=True)
        records.append(record | launcher.run(trial, effort, words, ranks, folder / f"{number}-{trial.suite}"))
        if launcher.rank == 0:
            print(*text.report(records[-1]), "", sep="\n", flush=True)
            _save(options.json, {"effort": dataclasses.asdict(effort), "trials": records})
    if options.dir and launcher.rank == 0:
        print(f"Logs and records are in {folder}")
    return int(any(arm["problems"] for record in records for arm in record.get("arms", ())))


def _save(path: Path | None, fields: dict[str, Any]) -> None:
    """After every trial, so that a later failure loses nothing."""
    try:
        if path:
            write_record(path, SCHEMA, fields)
    except OSError as error:
        raise SDCError(f"--json: cannot write {str(path)!r}: {error.strerror}") from error
