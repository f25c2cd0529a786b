"""The course of a preflight: a short round, and a long one only if something is amiss."""

from collections import Counter
from pathlib import Path

import torch

from megatron_sdc.checks.replay.trace import TensorTrace
from megatron_sdc.core.startup_block import count
from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.formats.events import EventFiles
from megatron_sdc.formats.verdict_file import PREFLIGHT_CHECK
from megatron_sdc.ops.diagnosis.announcement import Announcer, nodes_of
from megatron_sdc.ops.diagnosis.comparison import compare
from megatron_sdc.ops.diagnosis.decision import Tally, decide
from megatron_sdc.ops.diagnosis.devices import DeviceSet
from megatron_sdc.ops.diagnosis.exercises import Bench
from megatron_sdc.ops.diagnosis.options import require_ledger
from megatron_sdc.verdict.types import Verdict

# The long round tells a one-off fault from one that comes and goes, and both from rare noise.
_SHORT_ROUND, _LONG_ROUND = 3, 24


def screen(panel: DeviceSet, folder: Path, ledger: Path | None) -> int:
    files = EventFiles(folder)
    with panel.together("start the preflight"):
        if panel.rank == 0:
            files.open()
            require_ledger(ledger)
        bench = Bench(panel.device)
    tallies, failures = _examine(panel, bench)
    decision = decide(PREFLIGHT_CHECK, tallies, failures)

    announcer = Announcer(
        check=PREFLIGHT_CHECK, panel=panel, files=files, ledger=ledger, training=str(folder)
    )
    announcer.warn(decision)
    if alone := [ranks[0] for ranks in panel.kinds if len(ranks) == 1]:
        announcer.notice(
            f"only known answers were checked, for lack of a peer, on: {announcer.listed(alone)}."
        )
    if any(found.is_blurred for found in tallies):
        announcer.notice("warning: most devices repeat some of the work too badly for it to be compared.")
    if wrong := decision.under(Verdict.HARDWARE):
        announcer.incident(wrong, f"take {nodes_of(panel, wrong)} out of service, then start the job")
    elif unsettled := decision.under(Verdict.INCONCLUSIVE):
        announcer.incident(unsettled, "drain nothing yet; run the preflight again with more nodes")
    else:
        nodes = count(len({device.node for device in panel.devices}), "node")
        work = f"{len(bench.exercises)} exercises and the known-answer tests"
        announcer.notice(f"passed. {count(len(panel.devices), 'device')} on {nodes} did {work}.")
        return 0
    return EXIT_STOPPED


def _examine(panel: DeviceSet, bench: Bench) -> tuple[list[Tally], dict[int, dict[str, int]]]:
    runs: dict[str, list[TensorTrace]] = {exercise.name: [] for exercise in bench.exercises}
    tallies: dict[str, list[Tally]] = {}
    failures: Counter[str] = Counter()
    due = bench.exercises
    for seeds in (range(_SHORT_ROUND), range(_SHORT_ROUND, _LONG_ROUND)):
        with panel.together("do the preflight's work"):
            for seed in seeds:
                for exercise in due:
                    runs[exercise.name].append(bench.run(exercise))
                failures.update(bench.wrong_answers(seed))
            # NCCL allocates outside torch's cache, which the memory test has filled.
            torch.cuda.empty_cache()
        for exercise in due:
            tallies[exercise.name], _ = compare(
                panel, runs[exercise.name], exercise.kernels, f"{exercise.name}."
            )
        all_failures = panel.world.gather(failures)
        due = [exercise for exercise in due if any(found.departing for found in tallies[exercise.name])]
        if not due and not any(all_failures.values()):
            break
    return [found for by_kind in tallies.values() for found in by_kind], all_failures
