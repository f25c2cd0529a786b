"""`megatron-sdc preflight`: before training, all devices do the same seeded work and are compared."""

import argparse
from collections.abc import Sequence

from megatron_sdc.core.startup_block import count
from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.formats.events import EventFiles
from megatron_sdc.formats.verdict_file import PREFLIGHT_CHECK
from megatron_sdc.ops.diagnosis import add_shared_arguments
from megatron_sdc.ops.diagnosis.decision import Decision, Vote, decide
from megatron_sdc.ops.diagnosis.reporter import DecisionReporter, require_ledger
from megatron_sdc.verdict.types import Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)


def main(options: argparse.Namespace) -> int:
    # These import torch, which --help and a mistyped flag should not wait for.
    from megatron_sdc.ops.diagnosis.devices import open_device_set
    from megatron_sdc.ops.diagnosis.exercises import ExerciseSuite, run_rounds

    with open_device_set(on_cpu=options.cpu) as devices:
        files = EventFiles(options.dir)
        with devices.all_or_none("start the preflight"):
            if devices.rank == 0:
                files.open()
                require_ledger(options.ledger)
            suite = ExerciseSuite(devices.device)
        votes, failures = run_rounds(devices, suite)
        reporter = DecisionReporter(
            check=PREFLIGHT_CHECK,
            devices=devices,
            files=files,
            ledger=options.ledger,
            training=str(options.dir),
        )
        return _report(reporter, decide(PREFLIGHT_CHECK, votes, failures), votes, len(suite.exercises))


def _report(reporter: DecisionReporter, decision: Decision, votes: Sequence[Vote], exercises: int) -> int:
    """Reports the outcome, and returns the exit code."""
    devices = reporter.devices
    reporter.warn(decision)
    if alone := [ranks[0] for ranks in devices.kinds if len(ranks) == 1]:
        reporter.notice(f"only known answers were checked, for lack of a peer, on: {reporter.names(alone)}.")
    if any(vote.is_uncomparable for vote in votes):
        reporter.notice("warning: most devices repeat some of the work too badly for it to be compared.")
    if wrong := decision.with_verdict(Verdict.HARDWARE):
        reporter.incident(wrong, f"take {reporter.nodes(wrong)} out of service, then start the job")
        return EXIT_STOPPED
    if inconclusive := decision.with_verdict(Verdict.INCONCLUSIVE):
        reporter.incident(inconclusive, "drain nothing yet; run the preflight again with more nodes")
        return EXIT_STOPPED
    nodes = count(len({identity.node for identity in devices.identities}), "node")
    work = f"{exercises} exercises and the known-answer tests"
    reporter.notice(f"passed. {count(len(devices.identities), 'device')} on {nodes} did {work}.")
    return 0
