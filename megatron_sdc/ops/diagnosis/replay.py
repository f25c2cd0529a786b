"""The course of a diagnosis: read the evidence, replay it on every device, and say what follows."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Sequence, Set
from pathlib import Path

from megatron_sdc.checks.replay.known_answers import tests_of
from megatron_sdc.checks.replay.trace import TensorTrace
from megatron_sdc.core.startup_block import count
from megatron_sdc.errors import EXIT_STOPPED, SDCError
from megatron_sdc.formats.events import EventFiles
from megatron_sdc.kernels.fingerprint import derive_key, verify_device
from megatron_sdc.ops.diagnosis import bundle, repro, switches
from megatron_sdc.ops.diagnosis.announcement import Announcer, nodes_of
from megatron_sdc.ops.diagnosis.bundle import About, Evidence
from megatron_sdc.ops.diagnosis.comparison import Comparator, compare
from megatron_sdc.ops.diagnosis.decision import Decision, Tally, decide
from megatron_sdc.ops.diagnosis.devices import DeviceSet
from megatron_sdc.ops.diagnosis.options import require_ledger
from megatron_sdc.ops.diagnosis.repro import Form
from megatron_sdc.verdict.suspects import Severity
from megatron_sdc.verdict.types import Verdict


def weigh_recorded_results(
    panel: DeviceSet, evidence: Evidence, runs: Sequence[TensorTrace], comparator: Comparator
) -> list[str]:
    """A sentence for each. All ranks call it; those that are no sound reference give no `runs`."""
    recorded, own = evidence.contents("results", panel.device), []
    for result in recorded:
        theirs = TensorTrace.from_tree(result["readings"]).on_host()
        comparable = runs if result["kind"] == panel.devices[panel.rank].kind else []
        own.append(min((_opinion(run, theirs, comparator) for run in comparable), default=(0, ""))[1])
    said, lines = panel.world.gather(own), []
    for index, result in enumerate(recorded):
        opinion = "no reference is of its kind"
        if given := [row[index] for row in said.values() if row[index]]:
            words, votes = Counter(given).most_common(1)[0]
            opinion = f"{words} by {votes} of {count(len(given), 'reference')}"
        work = "training pass" if result["is_original"] else f"replay of rank {evidence.about.origin}'s work"
        lines.append(f"the job's rank {result['rank']} on {result['node']}, {work}: {opinion}.")
    return list(dict.fromkeys(lines))


def _opinion(run: TensorTrace, theirs: TensorTrace, comparator: Comparator) -> tuple[int, str]:
    """The lower the number, the closer the two are."""
    mismatch = comparator.mismatch(run, theirs)
    if mismatch and mismatch.size == Severity.LARGE:
        return 3, f"contradicted from {mismatch.tensor}"
    # A training pass seldom leaves sketches, and other bits alone may be rounding.
    bits = dict(zip((point.name for point in run.points), run.fingerprints.tolist(), strict=True))
    for point, fingerprint in zip(theirs.points, theirs.fingerprints.tolist(), strict=True):
        if point.name not in theirs.sketches and bits.get(point.name, fingerprint) != fingerprint:
            return 2, f"not matched bit for bit from {comparator.prefix}{point.name}"
    return (1, "supported to within rounding") if mismatch else (0, "supported")


CHECK = "diagnose"
EXIT_CANNOT_TELL = 3
# Enough to catch twice, five times in six, a device that is wrong on one run in ten.
_RUNS = 32
_INTEGER_ROUNDS = 12
_WHAT = {Form.LAYER: "all of", Form.LINEARS: "the linears of", Form.MATMULS: "the bare matmuls of"}


@dataclasses.dataclass(frozen=True)
class _Replayed:
    evidence: Evidence
    runs: list[TensorTrace]
    tallies: list[Tally]
    comparator: Comparator


def retry(panel: DeviceSet, given: Path | None, folder: Path, ledger: Path | None) -> int:
    files = _read(panel, given, folder, ledger)
    about = files[0].about
    suspects = {rank for rank, device in enumerate(panel.devices) if device.place in about.candidates}
    announcer = Announcer(
        check=CHECK,
        panel=panel,
        files=EventFiles(folder),
        ledger=ledger,
        training=about.training,
        step=about.step,
        last_pass=about.last_pass,
    )
    announcer.notice(
        f"{count(len(suspects), 'candidate')} and {count(len(panel.devices) - len(suspects), 'reference')} "
        f"replay {_WHAT[Form(about.form)]} {about.part} {_RUNS} times, "
        f"{'as it was in' if about.is_real else 'with noise for operands of'} step {about.step}."
    )
    with panel.together("load Megatron"):
        switches.restore(about.blueprint["switches"])
        switches.load_megatron(on_cpu=panel.device.type == "cpu")
        verify_device(panel.device)
    from megatron_sdc.ops.diagnosis import rebuild

    rebuild.form_groups()
    failures: Counter[str] = Counter()
    replays = [_replay(announcer, evidence, suspects, failures) for evidence in files]
    decision = decide(CHECK, [t for replay in replays for t in replay.tallies], panel.world.gather(failures))
    named = {rank for r in decision.attributions if r.verdict is not Verdict.INCONCLUSIVE for rank in r.ranks}
    for replay in replays:
        own_runs = [] if panel.rank in suspects | named else replay.runs
        for line in weigh_recorded_results(panel, replay.evidence, own_runs, replay.comparator):
            announcer.notice(line)
    announcer.warn(decision)

    if wrong := decision.under(Verdict.HARDWARE):
        return _convict(announcer, decision, about, suspects, nodes_of(panel, wrong))
    if doubts := _doubts(panel, decision, replays, suspects):
        announcer.notice(f"CANNOT TELL. {' '.join(doubts)} Drain nothing yet.")
        return EXIT_CANNOT_TELL
    announcer.notice(f"NO DEVICE REPRODUCES A FAULT in {_RUNS} runs. Drain nothing.")
    return 0


def _read(panel: DeviceSet, given: Path | None, folder: Path, ledger: Path | None) -> list[Evidence]:
    """Before Megatron is imported, so that a mistake is told at once."""
    with panel.together("read the evidence"):
        bundle.require_safetensors(CHECK)
        files = [bundle.read(path) for path in bundle.find(folder, given)]
        if len({(evidence.about.step, evidence.about.key) for evidence in files}) > 1:
            raise SDCError(f"{str(files[0].path.parent)!r} holds the files of several alarms; name one")
        if files[0].about.blueprint["device"] != panel.device.type:
            raise SDCError(f"this evidence needs {'--cpu' if panel.device.type == 'cuda' else 'GPUs'}")
        if panel.rank == 0:
            require_ledger(ledger)
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise SDCError(f"--dir: cannot write to {str(folder)!r}")
    digests = panel.world.gather([evidence.digest for evidence in files])
    with panel.together("read the evidence"):
        if digests[panel.rank] != digests[0]:
            raise SDCError("the nodes see different evidence; copy all of the bundle to each")
    return files


def _replay(
    announcer: Announcer, evidence: Evidence, suspects: Set[int], failures: Counter[str]
) -> _Replayed:
    from megatron_sdc.ops.diagnosis.rebuild import RebuiltJob

    panel, about, form = announcer.panel, evidence.about, Form(evidence.about.form)
    with panel.together(f"replay {about.part}"):
        job, runs = RebuiltJob(about.blueprint, about.part, panel.device), []
        if form is Form.LAYER:
            job.warm_up(evidence.contents("operands", panel.device))
        for _ in range(_RUNS):
            # From the host every time, so that one flip in the device's copy is one mistake.
            job.load(evidence.contents("weights", panel.device))
            runs.append(
                repro.run(job, form, about.part, evidence.contents("operands", panel.device), about.key)
            )
        if not runs[0].points:
            raise SDCError(f"{about.part} has none of Megatron's own linears, so it cannot be rebuilt")
        seeds = [derive_key(evidence.digest, number) for number in range(_INTEGER_ROUNDS)]
        for test, kernels in tests_of(job.linears.values(), job.attentions.values()).items():
            failures.update(
                test.name for seed in seeds[: test.most_seeds] if test.passes(job, kernels, [seed]) is False
            )
    if job.strangers and form is Form.LAYER:
        announcer.notice(f"warning: {job.strangers[0]} is of another class here than it was in the job.")
    return _Replayed(evidence, runs, *compare(panel, runs, job.kernels, f"{about.part}.", suspects))


def _convict(announcer: Announcer, decision: Decision, about: About, suspects: Set[int], nodes: str) -> int:
    wrong, advice = decision.under(Verdict.HARDWARE), f"take {nodes} out of service"
    if any(attribution.ranks[0] in suspects for attribution in wrong):
        wrong = [dataclasses.replace(attribution, suspect_from=about.last_pass) for attribution in wrong]
        advice += ", then restart the job"
    else:
        advice += "; it was no candidate, so run this again without it"
    if announcer.panel.rank == 0:
        # Only now: any other outcome leaves the job's own verdict in place.
        with contextlib.suppress(SDCError):
            announcer.files.open()
    announcer.incident(wrong, advice)
    return EXIT_STOPPED


def _doubts(
    panel: DeviceSet, decision: Decision, replays: Sequence[_Replayed], suspects: Set[int]
) -> list[str]:
    """Why the candidates cannot be cleared, although none is convicted."""
    about, here = replays[0].evidence.about, {device.place for device in panel.devices}
    doubts = [attribution.reason for attribution in decision.attributions]
    if absent := sorted({node for place, node in about.candidates.items() if place not in here}):
        doubts.append(f"Candidates on {', '.join(absent)} did not take part.")
    if any(set(ranks) <= suspects for ranks in panel.kinds):
        doubts.append("Add references: other devices of the candidates' model, with the same torch.")
    elif decision.under(Verdict.INCONCLUSIVE):
        doubts.append("Add more references.")
    if any(found.is_blurred for replay in replays for found in replay.tallies):
        doubts.append("Most devices repeat this work too badly for it to be compared.")
    if not any(replay.evidence.about.shows_dispute for replay in replays):
        doubts.append(
            f"The saved work did not show the difference in {about.tensor or 'the step'} in the job either."
        )
    return doubts
