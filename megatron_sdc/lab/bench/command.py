"""`megatron-sdc bench`: its options, Megatron's flags for each trial, and the run through the trials."""

import argparse
import contextlib
import dataclasses
import importlib.util
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError, suggest
from megatron_sdc.formats.io import write_record
from megatron_sdc.lab import gpus
from megatron_sdc.lab.bench import text
from megatron_sdc.lab.bench.suites import SUITES, Effort, Record, Trial, TrialShape
from megatron_sdc.lab.launcher import log_folder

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
PRECISIONS = {"bf16": ("--bf16",), "fp16": ("--fp16", "--initial-loss-scale", "1024"), "fp32": ()}
_SHAPE_FLAGS = {
    "layers": "--num-layers",
    "hidden": "--hidden-size",
    "heads": "--num-attention-heads",
    "sequence": "--seq-length",
    "micro_batch": "--micro-batch-size",
    "vocabulary": "--vocab-size",
}
_REFUSED = {
    **{flag: f"use --{field.replace('_', '-')}" for field, flag in _SHAPE_FLAGS.items()},
    "--global-batch-size": "use --microbatches",
    **dict.fromkeys(("--bf16", "--fp16"), "use --precision"),
    **dict.fromkeys(("--sdc-dir", "--sdc-ledger"), "each arm has its own, under --dir"),
    "--sdc-inject": "it measures healthy steps",
    "--load": "it trains models of its own",
}
# The rate is low and steady, so that late steps do the same arithmetic as early ones. Every step is logged,
# since the arms' steps have different numbers.
_TRAINING = (
    "--sdc --use-distributed-optimizer --lr 1e-5 --lr-decay-style constant --train-iters 100 "
    "--mock-data --dataloader-type cyclic --tokenizer-type NullTokenizer --split 100,0,0 --num-workers 0 "
    "--eval-iters 0 --eval-interval 1000 --log-interval 1"
)
_SPLITS = ("--tensor-model-parallel-size", "--pipeline-model-parallel-size", "--context-parallel-size")


def _number(kind: type[int] | type[float], least: int) -> Callable[[str], float]:
    def parse(given: str) -> float:
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(value := kind(given)) and value >= least:
                return value
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{given!r} is not a {noun} from {least} up")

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
        add(f"--{name.replace('_', '-')}", **count, help=f"{meaning} (default: {getattr(TrialShape, name)})")
    add("--precision", choices=PRECISIONS, default="bf16", help="default: bf16")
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


def _shape(options: argparse.Namespace, **defaults: int) -> TrialShape:
    given = {name: size for name in _SHAPE_HELP if (size := getattr(options, name))}
    shape = TrialShape(**defaults | given)
    if shape.hidden % shape.heads:
        raise SDCError(f"--heads {shape.heads} does not divide --hidden {shape.hidden}")
    return shape


def _require_writable(path: Path | None) -> None:
    if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        raise SDCError(f"--json: cannot write {str(path)!r}")


def main(options: argparse.Namespace) -> int:
    if options.suite == _SIMULATION:
        from megatron_sdc.lab.bench import scale

        return scale.main()
    suites = _suites(options.suite)
    if options.rounds == 0 and ("growth" in suites or not options.breakdown_steps):
        raise SDCError(
            "--rounds 0 measures only the breakdown, so it goes with neither growth nor --breakdown-steps 0"
        )
    _check_extra(options.extra)
    mp_size = _ranks_in_a_replica(options.extra)
    _shape(options)
    _require_writable(options.json)
    with log_folder("sdc-bench-", options.dir) as folder:
        # An exception ends the ranks too, which the signal itself would not.
        usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        try:
            return _run(options, suites, mp_size, folder)
        finally:
            signal.signal(signal.SIGTERM, usual)


def _run(options: argparse.Namespace, suites: list[str], mp_size: int, folder: Path) -> int:
    """Runs the suites' trials. Returns 1 if any arm's metrics do not count, or else 0."""
    from megatron_sdc.lab.bench.runner import TrialRunner

    runner = TrialRunner(on_cpu=options.cpu)
    if runner.given_ranks and options.ranks not in (None, runner.given_ranks):
        raise SDCError(f"--ranks is {options.ranks}, but the launcher has started {runner.given_ranks}")
    effort = Effort(
        seconds=options.seconds,
        within=options.within / 100,
        rounds=options.rounds,
        block=options.block or (_BLOCK_ON_GPUS if runner.gpus else 1),
        breakdown_steps=options.breakdown_steps,
        measures_memory=not options.no_memory,
    )
    runs: list[tuple[Trial, int, list[str]]] = []
    for suite in suites:
        is_hashing = suite == "fingerprint"
        replicas = 1 if is_hashing else _RANKS
        ranks = runner.given_ranks or options.ranks or mp_size * replicas
        if is_hashing and runner.gpus:
            shape = _shape(options, hidden=_HIDDEN_FOR_BANDWIDTH)
        else:
            shape = _shape(options)
        for_device = _gpu_flags(options.extra) if runner.gpus else []
        for trial in SUITES[suite](shape):
            extra = [*for_device, *trial.flags, *options.extra]
            runs.append((trial, ranks, megatron_flags(trial.shape, options.precision, ranks, extra)))

    records: list[Record] = []
    for number, (trial, ranks, words) in enumerate(runs, 1):
        record = {"suite": trial.suite, "shape": dataclasses.asdict(trial.shape), "ranks": ranks}
        record |= {"precision": options.precision, "flags": words}
        if runner.rank == 0:
            print(text.heading(record), flush=True)
        records.append(record | runner.run(trial, effort, words, ranks, folder / f"{number}-{trial.suite}"))
        if runner.rank == 0:
            print(*text.report(records[-1]), "", sep="\n", flush=True)
            _save(options.json, {"effort": dataclasses.asdict(effort), "trials": records})
    if options.dir and runner.rank == 0:
        print(f"Logs and records are in {folder}")
    return int(any(arm["problems"] for record in records for arm in record.get("arms", ())))


def _save(path: Path | None, fields: Record) -> None:
    """Writes the `--json` file. It is called after every trial, so that a later failure loses nothing."""
    try:
        if path:
            write_record(path, SCHEMA, fields)
    except OSError as error:
        raise SDCError(f"--json: cannot write {str(path)!r}: {error.strerror}") from error


def _ranks_in_a_replica(extra: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in _SPLITS:
        parser.add_argument(flag, type=int, default=1)
    try:
        sizes = vars(parser.parse_known_args(extra)[0]).values()
    except argparse.ArgumentError as error:
        raise SDCError(str(error)) from None
    if min(sizes) < 1:
        raise SDCError(f"{', '.join(_SPLITS)} must be at least 1")
    return int(math.prod(sizes))


def _check_extra(extra: Sequence[str]) -> None:
    if extra and not extra[0].startswith("--"):
        raise SDCError(f"{extra[0]!r} is not a flag; suites are chosen with --suite")
    for flag in (word.partition("=")[0] for word in extra):
        if flag in _REFUSED:
            raise SDCError(f"bench does not take {flag}: {_REFUSED[flag]}")


def _gpu_flags(extra: Sequence[str]) -> list[str]:
    is_local = "local" in (word.rpartition("=")[2] for word in extra)
    return gpus.library_flags(with_engine=gpus.has_engine() and not is_local)


def megatron_flags(shape: TrialShape, precision: str, ranks: int, extra: Sequence[str]) -> list[str]:
    """Returns Megatron's whole command line for a trial."""
    mp_size = _ranks_in_a_replica(extra)
    replicas, left_over = divmod(ranks, mp_size)
    if left_over:
        raise SDCError(f"a replica takes {mp_size} ranks, which does not divide --ranks {ranks}")
    sizes = {flag: getattr(shape, field) for field, flag in _SHAPE_FLAGS.items()}
    sizes["--max-position-embeddings"] = shape.sequence
    sizes["--global-batch-size"] = shape.micro_batch * shape.microbatches * replicas
    words = [word for flag, size in sizes.items() for word in (flag, str(size))]
    return [*words, *_TRAINING.split(), *PRECISIONS[precision], *extra]
