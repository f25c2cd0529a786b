"""`megatron-sdc supervise`: runs training in a Slurm job, until it ends or needs a person."""

import argparse
import itertools
import shlex
from pathlib import Path

from megatron_sdc.config import split_command
from megatron_sdc.core.user_hook import UserHook
from megatron_sdc.errors import EXIT_INTERRUPTED, EXIT_STOPPED, SDCError
from megatron_sdc.formats.device_ledger import DeviceLedger
from megatron_sdc.formats.events import SCHEMA, VERDICT_FILE
from megatron_sdc.formats.io import JsonObject, now
from megatron_sdc.formats.verdict_file import PREFLIGHT_CHECK, VerdictFile
from megatron_sdc.ops.supervisor.allocation import (
    Allocation,
    boot_time,
    own_job,
    read_allocation,
    read_domains,
)
from megatron_sdc.ops.supervisor.launch import Launch, say, submission
from megatron_sdc.ops.supervisor.placement import place
from megatron_sdc.ops.supervisor.restarts import (
    STATE_FILE,
    Restarts,
    distrust_checkpoints,
    saved_step,
    why_incurable,
)
from megatron_sdc.ops.supervisor.signals import Signals
from megatron_sdc.ops.supervisor.srun import SrunStep

_THEN = "--then"
# ft_launcher exits with this when its own restarts have brought no progress.
_EXIT_NO_PROGRESS = 93


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dir", type=Path, required=True, help="the job's --sdc-dir")
    add("--checkpoints", type=Path, required=True, metavar="DIR", help="the job's --save and --load")
    add("--ledger", type=Path, metavar="DIR", help="the job's --sdc-ledger (default: ledger in --dir)")
    add("--spare-nodes", type=_count, default=0, metavar="N", help="nodes of the job to keep idle")
    add("--segment", type=_count, default=1, metavar="N", help="nodes that must share an NVLink domain")
    add("--retries", type=_count, default=2, metavar="N", help="restarts without progress (default: 2)")
    add("--hook", metavar="COMMAND", help="it gets each incident, and each wait for a person, as JSON")
    add("--ft-launcher", action="store_true", help="the last command is ft_launcher, and gets the spares")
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
    supervisor = _Supervisor(options, commands)
    with supervisor.signals.noted():
        try:
            return supervisor.run()
        except SDCError as error:
            supervisor.call_for_a_person(str(error))
            raise
        finally:
            if supervisor.hook:
                supervisor.hook.wait()


class _Supervisor:
    def __init__(self, options: argparse.Namespace, commands: list[list[str]]) -> None:
        self._options = options
        self._commands = commands
        self.signals = Signals()
        self.hook = None
        if options.hook is not None:
            self.hook = UserHook(split_command(options.hook, "--hook"), options.dir, say)
        self._job = own_job()
        self._restarts = Restarts()
        # After a requeue, a name may be a new machine's. Then only the job's check of the ledger can tell.
        self._left_out: list[str] = []
        self._placement: list[str] = []
        self._domains: dict[str, str] = {}
        self._crashes = 0
        """The crashes since the last progress. They are not stored, so a mended job can just go on."""

    def run(self) -> int:
        """Launches training until it ends or cannot be restarted, and returns the exit code."""
        allocation = read_allocation(self._job)
        self._begin(allocation)
        code, needs_time = EXIT_STOPPED, False
        while self._restarts.stops + self._crashes <= self._options.retries:
            if needs_time or not self._place(allocation):
                self._requeue(
                    allocation, "training has more to do" if needs_time else "no spare node is left"
                )
                return code
            first_step = self._saved_step()
            launch, stop = self._launch(allocation)
            if not stop and self._has_finished(launch):
                return 0
            code = EXIT_STOPPED if stop else launch.code or EXIT_INTERRUPTED
            allocation = self._record(launch, stop, allocation, first_step)
            is_at_limit = self.signals.is_time_up and allocation.has_timed_out
            if (self.signals.must_end or not allocation.is_running) and not is_at_limit:
                say("no restart, since the job was told to end")
                return code
            if stop and (why := why_incurable(stop, self._options.checkpoints, self._options.dir)):
                return self._give_up(f"no restart: {why}. See {self._options.dir / VERDICT_FILE}", code)
            if self._options.ft_launcher and code == _EXIT_NO_PROGRESS:
                return self._give_up("ft_launcher's restarts have brought no progress. See the log", code)
            needs_time = self.signals.is_time_up or launch.is_interrupted
        return self._give_up(self._why_out_of_retries(), code)

    def call_for_a_person(self, why: str) -> None:
        self._tell({"schema": SCHEMA, "time": now(), "kind": "waiting", "slurm_job": self._job, "text": why})

    def _tell(self, event: JsonObject) -> None:
        if self.hook:
            self.hook.send(event)

    def _begin(self, allocation: Allocation) -> None:
        self._restarts = Restarts.read(self._options.dir)
        size, spares, segment = len(allocation.nodes), self._options.spare_nodes, self._options.segment
        if spares >= size and self._restarts.job != self._job:
            raise SDCError(f"{spares} spare nodes leave none of the job's {size} to train on")
        self._restarts.begin(self._job, size - spares, self._saved_step())
        count = self._restarts.node_count
        if size < count:
            raise SDCError(
                f"the job trained on {count} nodes and now has {size}; "
                "give sbatch one number of nodes, not a range"
            )
        if not segment or count % segment:
            raise SDCError(f"segments of {segment} nodes do not divide the {count} that train")
        if segment > 1:
            self._domains = read_domains()
        if not self._place(allocation):
            raise SDCError(f"the job's nodes do not hold {count // segment} segments; give sbatch --segment")
        self._restarts.write(self._options.dir)

    def _place(self, allocation: Allocation) -> bool:
        """Chooses the nodes for the next launch, with doubted ones last. Returns whether there are enough."""
        count, segment = self._restarts.node_count, self._options.segment
        self._placement = place(self._placement, self._usable(allocation), count, segment, self._domains)
        return bool(self._placement)

    def _usable(self, allocation: Allocation) -> list[str]:
        return sorted(
            (n for n in allocation.nodes if n not in self._left_out), key=self._doubted().__contains__
        )

    def _doubted(self) -> set[str]:
        ledger = DeviceLedger(self._options.ledger or self._options.dir / "ledger")
        return {*ledger.quarantined_nodes(), *self._restarts.bad_nodes}

    def _launch(self, allocation: Allocation) -> tuple[Launch, VerdictFile | None]:
        """Runs the commands in turn until one fails or leaves a verdict. Returns that one, or the last."""
        nodes = self._placement
        text = f"starting on {','.join(nodes)}"
        if idle := [node for node in allocation.nodes if node not in nodes]:
            text += f"; idle: {','.join(idle)}"
        say(text)
        for command in self._commands:
            is_elastic = self._options.ft_launcher and command is self._commands[-1]
            spares = self._hot_spares(allocation) if is_elastic else []
            step = SrunStep(allocation, [*nodes, *spares], len(nodes), is_elastic=is_elastic)
            launch = Launch(self._options.dir, self.signals, self._tell)
            environment = step.environment() | submission(self._job, *command)
            launch.run(step.command(self._options.srun, command), environment, step.terminate)
            # A launcher may hide the ranks' exit code, so the verdict counts even after a 0.
            if (stop := launch.verdict()) and stop.launch == step.id:
                return launch, stop
            if launch.code or launch.is_interrupted:
                break
        return launch, None

    def _hot_spares(self, allocation: Allocation) -> list[str]:
        """Returns the idle nodes for ft_launcher, without doubted ones, which it would not use last."""
        others = {*self._placement, *self._left_out, *self._doubted()}
        return [node for node in allocation.nodes if node not in others]

    def _has_finished(self, launch: Launch) -> bool:
        # ft_launcher fails on a node that it has excluded, and so does srun.
        is_saved = self._options.ft_launcher and launch.last_step == self._saved_step()
        return (is_saved or not launch.code) and not launch.is_interrupted

    def _record(
        self, launch: Launch, stop: VerdictFile | None, before: Allocation, first_step: int
    ) -> Allocation:
        """Counts a launch that has not finished. Returns the job as it is now."""
        try:
            allocation = read_allocation(self._job)
        except SDCError as error:
            say(f"{error}; going on with the job's nodes as they were")
            allocation = before
        if stop:
            # HyperPod may have brought in a node during the launch.
            used = self._usable(before) if self._options.ft_launcher else self._placement
            stop.require_within([*used, *(node for node in allocation.nodes if node not in before.nodes)])
            self._act_on(stop)
        elif self.signals.must_end and not allocation.has_timed_out:
            return allocation
        saved = self._saved_step()
        # After a verdict has set it back, a job may need many launches to catch up.
        if saved > first_step:
            self._crashes = 0
        if stop:
            self._restarts.count(stop, saved)
        elif launch.is_interrupted:
            self._restarts.count_interruption(first_step, saved)
        else:
            self._restarts.note_progress(saved)
            say(f"training has ended with exit code {launch.code} and no verdict")
            self._crashes += 1
        if self._options.ft_launcher:
            replaced = [n for n in before.nodes if n in launch.bad_nodes and n not in self._left_out]
            self._left_out += replaced
            self._restarts.add_bad_nodes(replaced)
        self._restarts.write(self._options.dir)
        return allocation

    def _act_on(self, stop: VerdictFile) -> None:
        """Leaves out the nodes that a verdict names. After a failed preflight, it distrusts checkpoints."""
        named = f", on {','.join(stop.bad_nodes)}" if stop.bad_nodes else ""
        say(f"stopped at step {stop.step}: {stop.verdict}, found by {stop.check}{named}")
        self._left_out += stop.bad_nodes
        if (
            stop.check == PREFLIGHT_CHECK
            and stop.bad_nodes
            and (done := distrust_checkpoints(stop, self._options.checkpoints, self._options.dir))
        ):
            say(done)

    def _saved_step(self) -> int:
        return saved_step(self._options.checkpoints, self._options.dir)

    def _why_out_of_retries(self) -> str:
        state = shlex.quote(str(self._options.dir.absolute() / STATE_FILE))
        removal = f" run `rm {state}`," if self._restarts.stops > self._options.retries else ""
        return (
            f"training has stopped {self._restarts.stops + self._crashes} times with no checkpoint beyond "
            f"step {self._restarts.best_step}, by verdicts, crashes or time limits. See the log. To go on, "
            f"cure the cause,{removal} and submit the job again"
        )

    def _give_up(self, why: str, code: int) -> int:
        say(f"waiting for a person: {why}")
        self.call_for_a_person(why)
        return code

    def _requeue(self, allocation: Allocation, why: str) -> None:
        names = ",".join(self._left_out)
        how = f"with --exclude={names}" if names else "again"
        if not allocation.may_requeue:
            self._give_up(f"{why}, and the job may not be requeued. Submit it {how}", 0)
            return
        say(f"{why}, so job {self._job} goes back to the queue{f' with {names} excluded' if names else ''}")
        self.signals.ignore()
        try:
            count = self._restarts.node_count
            # A node that has booted since its exclusion may be a new machine, as on HyperPod.
            earlier = [node for node in self._restarts.bad_nodes if node in allocation.excluded]
            readmitted = [node for node in earlier if boot_time(node) > allocation.queued_at]
            allocation.requeue(self._left_out, readmitted, count, count + self._options.spare_nodes)
        except SDCError as error:
            raise SDCError(f"{error}. Unless the job is queued, submit it {how}") from error


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)
