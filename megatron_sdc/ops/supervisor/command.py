"""`megatron-sdc supervise`: runs training in a Slurm job, and restarts it after a verdict."""

import argparse
import contextlib
import itertools
import shlex
from pathlib import Path

from megatron_sdc.errors import EXIT_STOPPED, SDCError
from megatron_sdc.formats.device_ledger import DeviceLedger
from megatron_sdc.formats.events import VERDICT_FILE
from megatron_sdc.formats.io import printable
from megatron_sdc.formats.verdict_file import PREFLIGHT_CHECK, VerdictFile
from megatron_sdc.ops.supervisor.allocation import Allocation, own_job, read_allocation
from megatron_sdc.ops.supervisor.launches import Launch, Signals
from megatron_sdc.ops.supervisor.restarts import (
    STATE_FILE,
    Restarts,
    distrust_checkpoints,
    saved_step,
    why_incurable,
)

_THEN = "--then"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dir", type=Path, required=True, help="the job's --sdc-dir")
    add("--checkpoints", type=Path, required=True, metavar="DIR", help="the job's --save and --load")
    add("--ledger", type=Path, metavar="DIR", help="the job's --sdc-ledger (default: ledger in --dir)")
    add("--spare-nodes", type=_count, default=0, metavar="N", help="nodes of the job to keep idle")
    add("--retries", type=_count, default=2, metavar="N", help="restarts without progress (default: 2)")
    add("--srun", action="append", default=[], metavar="OPTION", help="for srun, as --srun=--label")
    add(
        "command",
        nargs=argparse.REMAINDER,
        metavar="-- TORCHRUN...",
        help=f"a torchrun command without its nodes and rendezvous; {_THEN} separates several",
    )


def main(options: argparse.Namespace) -> int:
    words = options.command[1:] if options.command[:1] == ["--"] else options.command
    commands = [list(group) for is_gap, group in itertools.groupby(words, _THEN.__eq__) if not is_gap]
    if not commands:
        raise SDCError("supervise needs a command: megatron-sdc supervise OPTIONS -- torchrun ...")
    signals = Signals()
    with signals.noted():
        return _Supervisor(options, commands, signals).run()


class _Supervisor:
    def __init__(self, options: argparse.Namespace, commands: list[list[str]], signals: Signals) -> None:
        self._options = options
        self._commands = commands
        self._signals = signals
        self._job = own_job()
        self._restarts = Restarts.read(options.dir)
        # After a requeue, a name may be a new machine's. Then only the job's check of the ledger can tell.
        self._left_out: list[str] = []

    def run(self) -> int:
        """Launches training until it ends or cannot be restarted, and returns the exit code."""
        allocation = read_allocation(self._job)
        self._begin(allocation)
        if self._is_out_of_retries():
            return self._wait_for_a_person()
        while True:
            nodes = self._choose_nodes(allocation)
            code, stop = self._launch(allocation, nodes)
            if stop is None:
                return code
            before = allocation
            allocation = read_allocation(self._job)
            # HyperPod may have brought in a node during the launch.
            stop.require_within([*nodes, *(node for node in allocation.nodes if node not in before.nodes)])
            self._record(stop)
            if self._signals.received or not allocation.is_running:
                _say("no restart, since the job was told to end")
                return EXIT_STOPPED
            if why := why_incurable(stop, self._options.checkpoints, self._options.dir):
                _say(f"no restart: {why}. See {self._options.dir / VERDICT_FILE}")
                return EXIT_STOPPED
            if self._is_out_of_retries():
                return self._wait_for_a_person()
            if len(self._choose_nodes(allocation)) < self._restarts.node_count:
                self._requeue(allocation)
                return EXIT_STOPPED

    def _begin(self, allocation: Allocation) -> None:
        size = len(allocation.nodes)
        spares = self._options.spare_nodes
        if spares >= size:
            raise SDCError(f"{spares} spare nodes leave none of the job's {size} to train on")
        self._restarts.begin(
            self._job, size - spares, saved_step(self._options.checkpoints, self._options.dir)
        )
        if size < self._restarts.node_count:
            raise SDCError(
                f"the job trained on {self._restarts.node_count} nodes and now has {size}; "
                "give sbatch one number of nodes, not a range"
            )
        self._restarts.write(self._options.dir)

    def _choose_nodes(self, allocation: Allocation) -> list[str]:
        """Returns the nodes for the next launch, which may be too few. Doubted nodes are taken last."""
        ledger = DeviceLedger(self._options.ledger or self._options.dir / "ledger")
        doubted = {*ledger.quarantined_nodes(), *self._restarts.bad_nodes}
        usable = [node for node in allocation.nodes if node not in self._left_out]
        return sorted(usable, key=doubted.__contains__)[: self._restarts.node_count]

    def _launch(self, allocation: Allocation, nodes: list[str]) -> tuple[int, VerdictFile | None]:
        """Runs the commands in turn until one fails or leaves a verdict. Returns its code and the verdict."""
        text = f"starting on {','.join(nodes)}"
        if idle := [node for node in allocation.nodes if node not in nodes]:
            text += f"; idle: {','.join(idle)}"
        _say(text)
        for command in self._commands:
            launch = Launch(allocation, nodes, self._options.dir)
            code = launch.run(self._options.srun, command, self._signals)
            # A launcher may hide the ranks' exit code, so the verdict counts even after a 0.
            if (stop := launch.verdict()) or code:
                return code, stop
        return 0, None

    def _record(self, stop: VerdictFile) -> None:
        named = f", on {','.join(stop.bad_nodes)}" if stop.bad_nodes else ""
        _say(f"stopped at step {stop.step}: {stop.verdict}, found by {stop.check}{named}")
        self._left_out += stop.bad_nodes
        if (
            stop.check == PREFLIGHT_CHECK
            and stop.bad_nodes
            and (done := distrust_checkpoints(stop, self._options.checkpoints, self._options.dir))
        ):
            _say(done)
        self._restarts.count(stop, saved_step(self._options.checkpoints, self._options.dir))
        self._restarts.write(self._options.dir)

    def _is_out_of_retries(self) -> bool:
        return bool(self._restarts.stops > self._options.retries)

    def _wait_for_a_person(self) -> int:
        state = shlex.quote(str(self._options.dir.absolute() / STATE_FILE))
        _say(
            f"waiting for a person: training has stopped {self._restarts.stops} times with no checkpoint "
            f"beyond step {self._restarts.best_step}. See {self._options.dir / VERDICT_FILE}"
        )
        _say(f"to go on, cure the cause, run `rm {state}`, and submit the job again")
        return EXIT_STOPPED

    def _requeue(self, allocation: Allocation) -> None:
        names = ",".join(self._left_out)
        if not allocation.may_requeue:
            _say(f"no spare node is left, and the job may not be requeued. Submit it with --exclude={names}")
            return
        _say(f"no spare node is left, so job {self._job} goes back to the queue with {names} excluded")
        self._signals.ignore()
        try:
            allocation.requeue_without(self._left_out)
        except SDCError as error:
            raise SDCError(f"{error}. Unless the job is queued, submit it with --exclude={names}") from error


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _say(text: str) -> None:
    # A full disk must not cost the restart.
    with contextlib.suppress(OSError):
        print(f"[sdc] supervisor: {printable(text)}", flush=True)
