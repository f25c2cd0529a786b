"""`megatron-sdc controller`: the actions on a `hardware` verdict that need an administrator's rights."""

import argparse
import time
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.ops.controller.hyperpod import HyperPod
from megatron_sdc.ops.controller.kubernetes import KubernetesScheduler
from megatron_sdc.ops.controller.scheduler import Scheduler
from megatron_sdc.ops.controller.slurm import SlurmScheduler
from megatron_sdc.ops.controller.state import Journal, StateFolder
from megatron_sdc.ops.controller.steps import Pass, Rules
from megatron_sdc.ops.controller.verdicts import VerdictScan

_SECONDS_BETWEEN_PASSES = 10
_EXIT_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # An abbreviation must not switch on something that destroys a node.
    parser.allow_abbrev = False
    add = parser.add_argument
    add("dirs", nargs="+", metavar="DIR", help="a job's --sdc-dir, or a quoted pattern such as 'runs/*/sdc'")
    add("--state", type=Path, required=True, help="the controller's own folder, which jobs cannot write")
    add("--scheduler", choices=("slurm", "kubernetes"), default="slurm", help="default: slurm")
    add("--apply", action="store_true", help="act; without this it is a dry run")
    add("--watch", action="store_true", help=f"make a pass every {_SECONDS_BETWEEN_PASSES} seconds, not one")
    add("--daily-cap", type=int, default=3, metavar="N", help="most nodes to touch in 24 hours (default: 3)")
    add("--hyperpod", metavar="CLUSTER", help="also replace the node, in the cluster of this name or ARN")
    add(
        "--replace-by",
        choices=("api", "scheduler"),
        help="BatchReplaceClusterNodes (default), or the Slurm reason or node label that HyperPod watches",
    )
    add("--auto-replace", action="store_true", help="destroy the node and its volumes without approval")


def main(options: argparse.Namespace) -> int:
    if options.daily_cap < 1:
        raise SDCError(f"--daily-cap must be at least 1, not {options.daily_cap}")
    if options.hyperpod is None and (options.auto_replace or options.replace_by):
        flag = "--auto-replace" if options.auto_replace else "--replace-by"
        raise SDCError(f"{flag} needs --hyperpod")
    rules = Rules(
        daily_cap=options.daily_cap,
        auto_replace=options.auto_replace,
        replace_by_api=options.replace_by != "scheduler",
    )
    scheduler: Scheduler = SlurmScheduler() if options.scheduler == "slurm" else KubernetesScheduler()
    hyperpod = None if options.hyperpod is None else _hyperpod(options.hyperpod, scheduler, rules)
    journal = Journal(StateFolder(options.state), dry_run=not options.apply)

    def make_pass() -> None:
        journal.begin_pass()
        # The scan runs outside the lock, since a job's storage may hang.
        verdicts = VerdictScan(options.dirs)
        for problem in verdicts.problems:
            journal.problem(problem)
        with journal.state.locked():
            Pass(scheduler, hyperpod, rules, journal).run(verdicts.found)

    if journal.dry_run:
        print("This is a dry run: nothing in the cluster changes without --apply.", flush=True)
    try:
        make_pass()
        while options.watch:
            time.sleep(_SECONDS_BETWEEN_PASSES)
            try:
                make_pass()
            except SDCError as error:
                journal.problem(str(error))
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    if journal.is_silent:
        print("Nothing to do.")
    return int(journal.has_problems)


def _hyperpod(cluster: str, scheduler: Scheduler, rules: Rules) -> HyperPod:
    hyperpod = HyperPod(cluster)
    if hyperpod.scheduler != scheduler.name:
        raise SDCError(f"the HyperPod cluster {cluster} needs --scheduler {hyperpod.scheduler}")
    if not (rules.replace_by_api or hyperpod.recovers_nodes):
        raise SDCError(f"--replace-by scheduler needs automatic node recovery, which is off in {cluster}")
    return hyperpod
