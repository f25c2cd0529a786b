"""One launch: torchrun on some of the job's nodes, the signals that end it, and its verdict."""

import contextlib
import os
import signal
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.events import LAUNCH_VARIABLE, VERDICT_FILE
from megatron_sdc.formats.verdict_file import VerdictFile, read_verdict_file
from megatron_sdc.ops.slurm import one_node
from megatron_sdc.ops.supervisor.allocation import Allocation, host_of, read_allocation, terminate_step

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# When one node's torchrun has ended, rank 0 on another may still be writing the verdict.
_SECONDS_FOR_THE_OTHER_NODES = 60


class Signals:
    """Notes a request to end, in place of ending this process."""

    def __init__(self) -> None:
        self.received: int | None = None

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._note) for number in _ENDING_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def ignore(self) -> None:
        """Ignores the ending signals until `noted` ends. Commands started from now on ignore them too."""
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def _note(self, number: int, frame: object) -> None:
        self.received = number


class Launch:
    def __init__(self, allocation: Allocation, nodes: list[str], folder: Path) -> None:
        self._allocation = allocation
        self._nodes = nodes
        self._folder = folder
        self._id = uuid.uuid4().hex
        self._earlier_verdict = self._verdict_stamp()

    def run(self, srun_options: Sequence[str], command: Sequence[str], signals: Signals) -> int:
        """Runs the command under srun, and returns its exit code as a shell would give it."""
        name = f"sdc-{self._id[:8]}"
        environment = self._environment()
        if signals.received:
            return 128 + signals.received
        words = ["srun", f"--job-name={name}", *self._placement(), *srun_options, *command]
        try:
            # In its own session it gets no signal from the terminal, on which it would kill its tasks.
            srun = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
        except OSError as error:
            raise SDCError(f"cannot run srun: {error.strerror}") from error
        while not signals.received and srun.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                srun.wait(1)
        if srun.poll() is None:
            self._end(srun, name)
        code = srun.wait()
        return code if code >= 0 else 128 - code

    def verdict(self) -> VerdictFile | None:
        """Returns this launch's verdict, if it left one."""
        if self._verdict_stamp() == self._earlier_verdict:
            return None
        stop = read_verdict_file(self._folder)
        return stop if stop and stop.launch == self._id else None

    def _end(self, srun: subprocess.Popen[bytes], name: str) -> None:
        """Ends the launch by SIGTERM, which torchrun passes on and Megatron can answer with a checkpoint."""
        job = self._allocation.job
        # If Slurm is ending the job, it has sent the signal itself.
        with contextlib.suppress(SDCError):
            if not terminate_step(job, name) and read_allocation(job).is_running:
                # This is safe only before the step has begun, since srun would kill its tasks outright.
                srun.terminate()

    def _placement(self) -> list[str]:
        count = len(self._nodes)
        options = [f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--export=ALL"]
        options += ["--kill-on-bad-exit=0", f"--wait={_SECONDS_FOR_THE_OTHER_NODES}"]
        # Without a list, HyperPod is free to repeat the step on a replacement.
        if count < len(self._allocation.nodes):
            options.append(f"--nodelist={','.join(map(one_node, self._nodes))}")
        return options

    def _environment(self) -> dict[str, str]:
        # The job does not outlive this process's node, so that node is the one that is never replaced.
        own = os.environ.get("SLURMD_NODENAME")
        host = host_of(own if own in self._nodes else self._nodes[0])
        return os.environ | {
            LAUNCH_VARIABLE: self._id,
            # torchrun takes its options from these.
            "PET_NNODES": str(len(self._nodes)),
            "PET_RDZV_BACKEND": "c10d",
            "PET_RDZV_ENDPOINT": f"{host}:{os.environ.get('MASTER_PORT') or 29500}",
            "PET_RDZV_ID": self._id,
        }

    def _verdict_stamp(self) -> tuple[int, int, int] | None:
        """Returns what tells an old verdict.json from a new one, even if the file cannot be read."""
        try:
            # Listing the folder makes NFS look again for a file that was not there before.
            os.listdir(self._folder)  # noqa: PTH208
            status = (self._folder / VERDICT_FILE).stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size
