"""Starts the ranks, stores what they report, and starts them again after a crash or a hang."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_sdc.errors import EXIT_BAD_SETUP, SDCError
from megatron_sdc.lab.campaign.rank import Orders, heading_of, serve
from megatron_sdc.lab.campaign.results import Curves, Run, run_path, write_run
from megatron_sdc.lab.campaign.study import Study, Task
from megatron_sdc.lab.ports import held_port

LOGS_FOLDER = "logs"
_SECONDS_TO_START = 600
_SECONDS_FOR_LAST_WORDS = 1
_CPU_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
_STRIKE = re.compile(r"STRUCK rank \d+ at step (\d+)")
_REFUSAL = re.compile(r"megatron_sdc: error: (.*)")


def run_series(
    study: Study, series: Sequence[Sequence[Task]], folder: Path, part: int, on_run: Callable[[Run], None]
) -> None:
    """Make those of these runs that the folder lacks."""
    for precision in study.precisions:
        own = [tasks for tasks in series if tasks[0].precision == precision]
        while waiting := list(filter(None, (missing(tasks, folder) for tasks in own))):
            with (
                tempfile.TemporaryDirectory(prefix="megatron-sdc-", ignore_cleanup_errors=True) as scratch,
                held_port() as port,
            ):
                orders = Orders(study=study, series=waiting, folder=folder, scratch=Path(scratch), port=port)
                _Crew(orders, part, on_run).work()


def missing(tasks: Sequence[Task], folder: Path) -> list[Task]:
    return [task for task in tasks if not run_path(folder, task.id).exists()]


def _starter(device: str) -> Any:
    if device == "cuda":
        # CUDA does not survive a fork.
        return multiprocessing.get_context("spawn")
    # Importing Megatron is most of a start, so one process does it for all.
    os.environ.update(_CPU_ENVIRONMENT)
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["megatron_sdc.lab.cpu.preload"])
    return forks


@contextlib.contextmanager
def _interrupted_only_afterwards() -> Iterator[None]:
    """Or Ctrl-C would lose a run that has been received and is not stored yet."""
    caught: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if caught:
            signal.raise_signal(signal.SIGINT)


class _Crew:
    def __init__(self, orders: Orders, part: int, on_run: Callable[[Run], None]) -> None:
        self._orders, self._on_run = orders, on_run
        self._tasks = {task.id: task for tasks in orders.series for task in tasks}
        self._logs = [
            orders.folder / LOGS_FOLDER / f"part{part}-rank{r}.txt" for r in range(orders.study.ranks)
        ]
        self._task: Task | None = None
        """The faulty run under way."""
        self._step = 0
        self._seconds_of_patience: float = _SECONDS_TO_START
        self._starts = [log.stat().st_size if log.exists() else 0 for log in self._logs]

    def work(self) -> None:
        starter, processes, pipes = _starter(self._orders.study.device), [], []
        try:
            for rank, log in enumerate(self._logs):
                pipe, sender = starter.Pipe(duplex=False)
                process = starter.Process(target=serve, args=(self._orders, rank, log, sender))
                with sender:
                    process.start()
                processes.append(process)
                pipes.append(pipe)
            failure = self._listen(pipes, processes)
        except KeyboardInterrupt:
            # The ranks do not wait for this process, so they may have reported runs that are not stored yet.
            for process in processes:
                process.kill()
            for pipe in pipes:
                with contextlib.suppress(EOFError, OSError):
                    while pipe.poll():
                        self._hear(*pipe.recv())
            raise
        finally:
            for process in processes:
                process.kill()
                process.join()
        if failure:
            self._account_for(*failure)

    def _listen(self, pipes: list[Any], processes: list[Any]) -> tuple[str, str] | None:
        """Until all have ended well, or else the ending and its cause."""
        alive = {process.sentinel: rank for rank, process in enumerate(processes)}
        while alive or pipes:
            ready = multiprocessing.connection.wait([*pipes, *alive], self._seconds_of_patience)
            if not ready:
                return "hang", f"no step ended for {self._seconds_of_patience:g} seconds"
            # What a rank said comes before its end.
            for pipe in (speaking := [pipe for pipe in pipes if pipe in ready]):
                with _interrupted_only_afterwards():
                    try:
                        message = pipe.recv()
                    except (EOFError, OSError):
                        pipes.remove(pipe)
                    else:
                        self._hear(*message)
            for rank in [] if speaking else [alive.pop(sentinel) for sentinel in ready]:
                processes[rank].join()
                if code := processes[rank].exitcode:
                    time.sleep(_SECONDS_FOR_LAST_WORDS)
                    if code == EXIT_BAD_SETUP and (refusal := _REFUSAL.search(self._said())):
                        raise SDCError(refusal[1])
                    last_words = self._said(rank).strip().rpartition("\n")[2][:300]
                    return "crash", f"rank {rank} " + (
                        f"got signal {-code}" if code < 0 else f"failed: {last_words}"
                    )
        return None

    def _hear(self, kind: str, value: Any) -> None:
        self._seconds_of_patience = self._orders.study.hang_seconds
        if kind == "error":
            raise SDCError(value)
        if kind == "step":
            self._step = value
        elif kind == "begin":
            self._task, self._began = self._tasks[value], time.monotonic()
        else:
            self._task = None
            self._store(value)

    def _store(self, run: Run) -> None:
        if not run_path(self._orders.folder, run.id).exists():
            write_run(self._orders.folder, run)
            self._on_run(run)

    def _account_for(self, ending: str, cause: str) -> None:
        if not self._task or not self._task.fault:
            raise SDCError(
                f"training without a fault did not work: {cause}; see {str(self._logs[0].parent)!r}"
            )
        onset = self._task.fault.onset
        # The ranks took their measurements with them. The injector's log still tells whether it struck.
        strikes = [step for step in map(int, _STRIKE.findall(self._said())) if step >= onset]
        run = Run(
            **self._task.labels,
            strikes=int(bool(strikes)),
            first_strike=min(strikes, default=None),
            curves=Curves(first_step=onset),
            outcome="crash",
            ending=ending,
            last_step=self._step,
            note=cause,
            seconds=time.monotonic() - self._began,
        )
        self._store(run)

    def _said(self, rank: int | None = None) -> str:
        """In the faulty run under way, or else since the ranks started; by one rank or by all."""
        said = ""
        for own in range(len(self._logs)) if rank is None else [rank]:
            with contextlib.suppress(OSError), self._logs[own].open("rb") as file:
                file.seek(self._starts[own])
                text = file.read().decode(errors="replace")
                # The ranks do not wait for this process, so only they can tell where a run begins.
                said += text.partition(heading_of(self._task.id))[2] if self._task else text
        return said
