"""A campaign's workers: the ranks that make its runs, and the process that listens to them.

The ranks live for all the runs of a precision. The campaign's own process stores what they report, and starts
new ones after a crash or a hang.
"""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from megatron_sdc.errors import EXIT_BAD_SETUP, SDCError
from megatron_sdc.lab import launcher
from megatron_sdc.lab.campaign.results import Curves, Run, run_path, write_run
from megatron_sdc.lab.campaign.study import Study, Task
from megatron_sdc.lab.campaign.workload import Text
from megatron_sdc.lab.cpu import engine

LOGS_FOLDER = "logs"
_SECONDS_TO_START = 600
# After one rank has failed, the others get this long to write to their logs.
_SECONDS_FOR_LOGS = 1
_STRIKE = re.compile(r"STRUCK rank \d+ at step (\d+)")
_REFUSAL = re.compile(r"megatron_sdc: error: (.*)")

type Message = int | Task | Run | SDCError
"""A rank reports the step that it begins, the faulty run that it begins, a finished run, or a bad set-up."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """The work of one set of ranks. All of its series have the same precision."""

    study: Study
    series: Sequence[Sequence[Task]]
    folder: Path
    scratch: Path


class _Failure(NamedTuple):
    ending: str
    cause: str


def run_series(
    study: Study, series: Sequence[Sequence[Task]], folder: Path, part: int, on_run: Callable[[Run], None]
) -> None:
    """Makes those of these runs that the folder lacks, and calls `on_run` after each has been stored."""
    if (
        study.device == "cpu"
        and ("fp8" in study.precisions or study.setup.engine)
        and not engine.is_present()
    ):
        raise engine.missing()
    for precision in study.precisions:
        own = [tasks for tasks in series if tasks[0].precision == precision]
        while waiting := list(filter(None, (missing(tasks, folder) for tasks in own))):
            with tempfile.TemporaryDirectory(prefix="megatron-sdc-", ignore_cleanup_errors=True) as scratch:
                assignment = Assignment(study=study, series=waiting, folder=folder, scratch=Path(scratch))
                _Workers(assignment, part, on_run).run()


def missing(tasks: Sequence[Task], folder: Path) -> list[Task]:
    return [task for task in tasks if not run_path(folder, task.id).exists()]


class _Workers:
    """One set of ranks, as the campaign's own process sees it."""

    def __init__(self, assignment: Assignment, part: int, on_run: Callable[[Run], None]) -> None:
        self._assignment = assignment
        self._on_run = on_run
        self._logs = [
            assignment.folder / LOGS_FOLDER / f"part{part}-rank{rank}.txt"
            for rank in range(assignment.study.ranks)
        ]
        self._log_starts = [log.stat().st_size if log.exists() else 0 for log in self._logs]
        self._task: Task | None = None
        """The faulty run under way, to which a crash or a hang is charged."""
        self._began = 0.0
        self._step = 0
        self._timeout: float = _SECONDS_TO_START

    def run(self) -> None:
        """Returns when the ranks have done their assignment, or when one run has crashed or hung them."""
        on_gpu = self._assignment.study.device == "cuda"
        if not on_gpu:
            os.environ["OMP_NUM_THREADS"] = "1"
        uses_engine = self._assignment.study.setup.engine or self._assignment.series[0][0].precision == "fp8"
        preload = "preload_engine" if uses_engine else "preload"
        starter = launcher.starter_for(on_gpu=on_gpu, preload=[f"megatron_sdc.lab.cpu.{preload}"])
        pipes: list[Connection] = []
        with launcher.running(starter) as job:
            try:
                for rank, log in enumerate(self._logs):
                    environment = launcher.rank_environment(rank, len(self._logs), job.port)
                    pipe, sender = multiprocessing.Pipe(duplex=False)
                    with sender:
                        job.start(environment, log, serve, self._assignment, rank, sender)
                    pipes.append(pipe)
                failure = self._listen(pipes, job.processes)
            except KeyboardInterrupt:
                # The ranks do not wait for this process, so they may have reported runs that are not stored.
                for process in job.processes:
                    process.kill()
                for pipe in pipes:
                    with contextlib.suppress(EOFError, OSError):
                        while pipe.poll():
                            self._handle(pipe.recv())
                raise
        if failure:
            self._store_failure(failure)

    def _listen(self, pipes: list[Connection], processes: Sequence[BaseProcess]) -> _Failure | None:
        """Handles the ranks' messages until the first crash or hang. Returns None if all ranks end well."""
        alive = {process.sentinel: rank for rank, process in enumerate(processes)}
        while alive or pipes:
            ready = multiprocessing.connection.wait([*pipes, *alive], self._timeout)
            if not ready:
                return _Failure("hang", f"no step ended for {self._timeout:g} seconds")
            # Messages come before any rank's end, so that a crash is charged to the right run.
            if readable := [pipe for pipe in pipes if pipe in ready]:
                for pipe in readable:
                    if not self._receive(pipe):
                        pipes.remove(pipe)
                continue
            for sentinel in [sentinel for sentinel in alive if sentinel in ready]:
                rank = alive.pop(sentinel)
                processes[rank].join()
                if code := processes[rank].exitcode:
                    return self._crash_of(rank, code)
        return None

    def _receive(self, pipe: Connection) -> bool:
        """Handles one message. Returns False if the rank has closed the pipe."""
        # Otherwise Ctrl-C would lose a run that has been received and is not stored yet.
        with _deferred_interrupt():
            try:
                message = pipe.recv()
            except (EOFError, OSError):
                return False
            self._handle(message)
        return True

    def _handle(self, message: Message) -> None:
        self._timeout = self._assignment.study.hang_seconds
        if isinstance(message, SDCError):
            raise message
        if isinstance(message, Run):
            self._task = None
            self._store(message)
        elif isinstance(message, Task):
            self._task = message
            self._began = time.monotonic()
        else:
            self._step = message

    def _store(self, run: Run) -> None:
        if not run_path(self._assignment.folder, run.id).exists():
            write_run(self._assignment.folder, run)
            self._on_run(run)

    def _crash_of(self, rank: int, exit_code: int) -> _Failure:
        """Describes a rank's end. Raises `SDCError` if the rank has refused the set-up."""
        time.sleep(_SECONDS_FOR_LOGS)
        if exit_code == EXIT_BAD_SETUP and (refusal := _REFUSAL.search(self._all_output())):
            raise SDCError(refusal[1])
        if exit_code < 0:
            return _Failure("crash", f"rank {rank} got signal {-exit_code}")
        last_line = self._output(rank).strip().rpartition("\n")[2][:300]
        return _Failure("crash", f"rank {rank} failed: {last_line}")

    def _store_failure(self, failure: _Failure) -> None:
        """Stores the crash or hang as the outcome of the faulty run under way. Without one, it raises."""
        if not self._task or not self._task.fault:
            raise SDCError(
                f"training without a fault did not work: {failure.cause}; see {str(self._logs[0].parent)!r}"
            )
        onset = self._task.fault.onset
        # The ranks took their measurements with them. The injector's log still tells whether it struck.
        strikes = [step for step in map(int, _STRIKE.findall(self._all_output())) if step >= onset]
        run = Run(
            **self._task.labels,
            strikes=1 if strikes else 0,
            first_strike=min(strikes, default=None),
            curves=Curves(first_step=onset),
            outcome="crash",
            ending=failure.ending,
            last_step=self._step,
            note=failure.cause,
            seconds=time.monotonic() - self._began,
        )
        self._store(run)

    def _output(self, rank: int) -> str:
        """Returns what the rank has logged in the faulty run under way, or else since it started."""
        try:
            with self._logs[rank].open("rb") as file:
                file.seek(self._log_starts[rank])
                text = file.read().decode(errors="replace")
        except OSError:
            return ""
        # The ranks do not wait for this process, so only they can tell where a run begins.
        return text.partition(_heading_of(self._task))[2] if self._task else text

    def _all_output(self) -> str:
        return "".join(map(self._output, range(len(self._logs))))


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[None]:
    """Holds back Ctrl-C until the block has ended."""
    caught: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if caught:
            signal.raise_signal(signal.SIGINT)


def _heading_of(task: Task) -> str:
    """Returns the line in each rank's log with which a run begins."""
    return f"run {task.id} begins"


def serve(assignment: Assignment, rank: int, messages: Connection) -> None:
    """Runs one rank, and then ends its process. Rank 0 reports the progress, and any rank a bad set-up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_campaign, daemon=True).start()
    print(f"rank {rank} is process {os.getpid()}", flush=True)
    os.chdir(assignment.scratch)
    code = 1
    try:
        _train(assignment, rank, messages)
        code = 0
    except SDCError as error:
        messages.send(SDCError(str(error)))
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else 1
    except BaseException:
        traceback.print_exc()
    # An orderly end would wait for ranks that may be stuck in a collective.
    print(end="", flush=True)
    os._exit(code)


def _end_with_the_campaign() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _train(assignment: Assignment, rank: int, messages: Connection) -> None:
    study = assignment.study
    precision = assignment.series[0][0].precision
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    import torch

    from megatron_sdc.lab import gpus
    from megatron_sdc.lab.cpu import mode as cpu_mode
    from megatron_sdc.mcore import compat

    if study.device == "cpu":
        cpu_mode.enable()
    else:
        os.environ.update(gpus.placement(rank, study.ranks, max(torch.cuda.device_count(), 1)))
    compat.require_run_config("campaign")
    from megatron_sdc.lab.campaign import megatron_setup
    from megatron_sdc.lab.campaign.runs import SeriesRunner
    from megatron_sdc.lab.campaign.trainer import CampaignTrainer

    def report(message: Message) -> None:
        if isinstance(message, Task):
            print(_heading_of(message), flush=True)
        if rank == 0:
            messages.send(message)

    def work(context: Any) -> None:
        trainer = CampaignTrainer(context, study.model, text)
        gc.freeze()
        SeriesRunner(study, trainer, assignment.folder, assignment.scratch, report).run(assignment.series)
        # No rank may close its links while another still needs them.
        trainer.world.gather(None)

    text = Text(study.data, study.model.sequence, study.model.vocabulary)
    flags = megatron_setup.megatron_flags(
        study.model, study.setup, precision, study.ranks, study.steps + study.follow
    )
    if study.device == "cuda":
        flags += megatron_setup.gpu_flags(precision, study.setup)
    megatron_setup.with_megatron(flags, work)
