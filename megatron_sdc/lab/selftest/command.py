"""`megatron-sdc selftest`: its options, the run through the parts, the table and the report."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import re
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from megatron_sdc import __version__
from megatron_sdc.errors import SDCError, suggest
from megatron_sdc.formats.io import JsonObject, write_record
from megatron_sdc.lab import gpus, launcher
from megatron_sdc.lab.selftest.jobs import FailedError, Runner, SkippedError
from megatron_sdc.lab.selftest.parts import PARTS, Finding, Site, start_together

SCHEMA = 1
SECONDS = 480
PASSED, GOAL_MISSED, FAILED, SKIPPED = "passed", "goal missed", "FAILED", "skipped"
# Of the time, this much is kept for ending the last job and writing the report.
_SECONDS_TO_END = 15
_EXIT_INTERRUPTED = 130
_PACKAGES = ("megatron-core", "torch", "triton", "transformer-engine", "apex", "numpy", "numba")
_RELEVANT = re.compile(r"(NCCL|NVTE|CUDA|CUBLAS|CUDNN|GLOO|TRITON|PYTORCH|TORCH\w*|OMP|FI)_")
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|CRED|AUTH|://", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--parts", default=",".join(PARTS), metavar="NAME,...", help=f"default: all of {', '.join(PARTS)}")
    add("--report", type=Path, default="sdc-selftest.json", metavar="FILE", help="default: %(default)s")
    add("--cpu", action="store_true", help="run on CPU, over gloo")
    add("--dir", type=Path, help="keep the logs and records here")


def main(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + SECONDS - _SECONDS_TO_END
    given = [name.strip() for name in options.parts.split(",")]
    for name in given:
        if name not in PARTS:
            raise SDCError(f"--parts: no part is called {name!r}; {suggest(name, PARTS)}")
    if "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        raise SDCError("selftest starts its own ranks; run it once, and not under torchrun")
    names = [name for name in PARTS if name in given]
    has_engine = _has_engine(is_on_cpu=options.cpu)
    preload = "megatron_sdc.lab.cpu.preload_engine" if has_engine else "megatron_sdc.lab.cpu.preload"
    with launcher.log_folder("sdc-selftest-", options.dir) as folder, _signals_handled_by(_interrupt):
        report = Report(options.report, names, is_on_cpu=options.cpu, has_engine=has_engine)
        starter = launcher.starter_for(on_gpu=not options.cpu, preload=[preload])
        site = Site(Runner(starter, folder.resolve(), deadline), options.cpu, has_engine)
        exit_code = 0
        try:
            _run_parts(site, names, report)
        except KeyboardInterrupt:
            exit_code = _EXIT_INTERRUPTED
        finally:
            with _signals_handled_by(signal.SIG_IGN):
                site.runner.end_all()
                report.save()
    results = Counter(part["result"] for part in report.parts.values())
    print(f"\n{', '.join(f'{number} {result}' for result, number in results.items())}.")
    print(f"The report is {options.report}." + f" Logs and records are in {folder}" * bool(options.dir))
    exit_code = exit_code or int(FAILED in results)
    if site.runner.has_stuck_processes:
        # Python would wait at its exit for a process that is stuck in the driver.
        sys.stdout.flush()
        os._exit(exit_code)
    return exit_code


def _has_engine(*, is_on_cpu: bool) -> bool:
    if not is_on_cpu:
        return gpus.has_engine()
    # This imports torch, which on a machine with GPUs is left to processes that may hang.
    from megatron_sdc.lab.cpu import engine

    return engine.is_present()


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def _signals_handled_by(handler: Callable[..., None] | signal.Handlers) -> Iterator[None]:
    usual = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, own in usual.items():
            signal.signal(number, own)


class Report:
    """The report file. It is complete at all times: a part counts as skipped until it has a result."""

    def __init__(self, path: Path, names: Sequence[str], *, is_on_cpu: bool, has_engine: bool) -> None:
        self._path = path
        self.parts: dict[str, JsonObject] = {
            name: {"result": SKIPPED, "summary": "the self-test ended before it"}
            for name in ("machine", *names)
        }
        versions = {"megatron-sdc": __version__, "python": platform.python_version()}
        for package in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        relevant = sorted(item for item in os.environ.items() if _RELEVANT.match(item[0]))
        self._heading = {
            "is_on_cpu": is_on_cpu,
            "has_engine": has_engine,
            "platform": platform.platform(),
            "cores": len(os.sched_getaffinity(0)),
            "versions": versions,
            "variables": {name: "hidden" if _SECRET.search(name + text) else text for name, text in relevant},
        }
        self.save()

    def save(self) -> None:
        try:
            write_record(self._path, SCHEMA, self._heading | {"parts": self.parts})
        except OSError as error:
            raise SDCError(f"--report: cannot write {str(self._path)!r}: {error.strerror}") from error


def _machine(site: Site, figures: JsonObject) -> Finding:
    figures |= site.probe("machine")[0]
    site.machine, site.runner.gpus = figures, len(figures["gpus"])
    if not (site.is_on_cpu or site.runner.gpus):
        raise FailedError(f"torch {figures['torch']} finds no GPU; --cpu runs the self-test without one")
    kinds = Counter(gpu["name"] for gpu in figures["gpus"])
    devices = ", ".join(f"{number} x {name}" for name, number in kinds.items()) or "CPU"
    layers = (
        "Transformer Engine" if site.has_engine else "Megatron's own layers, for lack of Transformer Engine"
    )
    return Finding(f"{devices}; torch {figures['torch']}; {layers}")


def _run_parts(site: Site, names: Sequence[str], report: Report) -> None:
    print(f"The self-test ends within {SECONDS // 60} minutes.\n", flush=True)
    if _run_part(site, "machine", _machine, report) != PASSED:
        return

    def run(site: Site, figures: JsonObject) -> Finding:
        part, left = PARTS[name], site.runner.deadline - time.monotonic()
        if left < part.least_seconds:
            raise SkippedError(f"it needs {part.least_seconds} s or more, and {max(left, 0):.0f} s are left")
        if part.early_jobs:
            makers = filter(None, (PARTS[other].early_jobs for other in names))
            start_together(site, [job for make in makers for job in make(site)])
        else:
            site.runner.end_all()
        return part.run(site, figures)

    for name in names:
        _run_part(site, name, run, report)


def _run_part(site: Site, name: str, run: Callable[[Site, JsonObject], Finding], report: Report) -> str:
    """Runs a part, prints its row and saves the report, however the part ends. Returns its result."""
    start, earlier = time.monotonic(), len(site.runner.awaited)
    figures: JsonObject = {}
    result, summary = SKIPPED, "the self-test was interrupted"
    try:
        summary, is_goal_missed = run(site, figures)
        result = GOAL_MISSED if is_goal_missed else PASSED
    except SkippedError as error:
        summary = str(error)
    except FailedError as error:
        result, summary = FAILED, str(error)
    except Exception as error:
        # A job may end well and still leave no result, or a broken one.
        result, summary = FAILED, f"its result cannot be read: {error!r}"
        figures["traceback"] = traceback.format_exc().splitlines()
    finally:
        seconds, with_logs = time.monotonic() - start, result in (FAILED, SKIPPED)
        jobs = [site.runner.describe(job, with_logs=with_logs) for job in site.runner.awaited[earlier:]]
        outcome = {"result": result, "summary": summary, "seconds": round(seconds, 1)}
        report.parts[name] = outcome | {"figures": figures, "jobs": jobs}
        report.save()
        print(f"{name:<10} {result:<11} {seconds:4.0f} s  {summary}", flush=True)
    return result
