"""The steps of a diagnosis: read the evidence, replay it on every device, and report what follows."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Sequence, Set
from pathlib import Path

from megatron_sdc.checks.replay.known_answers import known_answer_tests
from megatron_sdc.checks.replay.trace import TensorTrace
from megatron_sdc.core.startup_block import count
from megatron_sdc.errors import EXIT_STOPPED, SDCError
from megatron_sdc.formats.events import EventFiles
from megatron_sdc.kernels.fingerprint import derive_key
from megatron_sdc.kernels.switches import restore_kernel_switches
from megatron_sdc.kernels.verification import verify_kernels
from megatron_sdc.mcore.compat import check_megatron
from megatron_sdc.ops.diagnosis import bundle, repro
from megatron_sdc.ops.diagnosis.bundle import About, Evidence
from megatron_sdc.ops.diagnosis.comparison import Comparator, compare
from megatron_sdc.ops.diagnosis.decision import Decision, Vote, decide
from megatron_sdc.ops.diagnosis.devices import DeviceSet
from megatron_sdc.ops.diagnosis.reporter import DecisionReporter, require_ledger
from megatron_sdc.ops.diagnosis.repro import Form
from megatron_sdc.verdict.suspects import Severity
from megatron_sdc.verdict.types import Attribution, Verdict

CHECK = "diagnose"
EXIT_CANNOT_TELL = 3
# Five times in six, this many runs catch twice a device that is wrong on one run in ten.
_RUNS = 32
_KNOWN_ANSWER_SEEDS = 12
_WHAT = {Form.LAYER: "all of", Form.LINEARS: "the linears of", Form.MATMULS: "the bare matmuls of"}


@dataclasses.dataclass(frozen=True)
class _Replay:
    """This rank's runs of one evidence file, and how all devices compared on it."""

    evidence: Evidence
    runs: list[TensorTrace]
    votes: list[Vote]
    comparator: Comparator


def diagnose(devices: DeviceSet, given: Path | None, folder: Path, ledger: Path | None) -> int:
    """Replays the given bundle, or the newest in `folder`, and returns the exit code. All ranks call this."""
    files = _read_evidence(devices, given, folder, ledger)
    about = files[0].about
    candidates = {
        rank for rank, identity in enumerate(devices.identities) if identity.place in about.candidates
    }
    references = len(devices.identities) - len(candidates)
    reporter = DecisionReporter(
        check=CHECK,
        devices=devices,
        files=EventFiles(folder),
        ledger=ledger,
        training=about.training,
        step=about.step,
        last_pass=about.last_pass,
    )
    reporter.notice(
        f"{count(len(candidates), 'candidate')} and {count(references, 'reference')} "
        f"replay {_WHAT[Form(about.form)]} {about.part} {_RUNS} times, "
        f"{'as it was in' if about.is_real else 'with noise for operands of'} step {about.step}."
    )
    _start_megatron(devices, about)

    failures: Counter[str] = Counter()
    replays = [_replay(reporter, evidence, candidates, failures) for evidence in files]
    votes = [vote for replay in replays for vote in replay.votes]
    decision = decide(CHECK, votes, devices.world.gather(failures))
    is_named = any(
        devices.rank in attribution.ranks and attribution.verdict is not Verdict.INCONCLUSIVE
        for attribution in decision.attributions
    )
    is_reference = devices.rank not in candidates and not is_named
    for replay in replays:
        for line in _evaluate_in_job_results(devices, replay, is_reference=is_reference):
            reporter.notice(line)
    reporter.warn(decision)

    if wrong := decision.with_verdict(Verdict.HARDWARE):
        _report_hardware(reporter, wrong, candidates)
        return EXIT_STOPPED
    if doubts := _doubts(devices, decision, replays, candidates):
        reporter.notice(f"CANNOT TELL. {' '.join(doubts)} Drain nothing yet.")
        return EXIT_CANNOT_TELL
    reporter.notice(f"NO DEVICE REPRODUCES A FAULT in {_RUNS} runs. Drain nothing.")
    return 0


def _read_evidence(
    devices: DeviceSet, given: Path | None, folder: Path, ledger: Path | None
) -> list[Evidence]:
    """Reads the bundle and checks the flags. It precedes Megatron's slow import, so errors show at once."""
    with devices.all_or_none("read the evidence"):
        bundle.require_safetensors(CHECK)
        files = [bundle.read(path) for path in bundle.find(folder, given)]
        if len({(evidence.about.step, evidence.about.key) for evidence in files}) > 1:
            raise SDCError(f"{str(files[0].path.parent)!r} holds the files of several alarms; name one")
        if files[0].about.blueprint["device"] != devices.device.type:
            raise SDCError(f"this evidence needs {'--cpu' if devices.device.type == 'cuda' else 'GPUs'}")
        if devices.rank == 0:
            require_ledger(ledger)
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise SDCError(f"--dir: cannot write to {str(folder)!r}")
    digests = devices.world.gather([evidence.digest for evidence in files])
    with devices.all_or_none("read the evidence"):
        if digests[devices.rank] != digests[0]:
            raise SDCError("the nodes see different evidence; copy all of the bundle to each")
    return files


def _start_megatron(devices: DeviceSet, about: About) -> None:
    """Imports Megatron under the job's kernel switches, and forms its groups. All ranks call this."""
    with devices.all_or_none("load Megatron"):
        restore_kernel_switches(about.blueprint["switches"])
        if devices.device.type == "cpu":
            from megatron_sdc.lab.cpu import mode as cpu_mode

            config = about.blueprint["config"]
            cpu_mode.enable(with_engine=bool(config["fp8"]) or config["transformer_impl"] != "local")
        check_megatron()
        verify_kernels(devices.device)
    from megatron_sdc.ops.diagnosis.rebuild import form_groups

    form_groups()


def _replay(
    reporter: DecisionReporter, evidence: Evidence, candidates: Set[int], failures: Counter[str]
) -> _Replay:
    """Replays one file on all ranks, and votes. This rank's wrong known answers are added to `failures`."""
    from megatron_sdc.ops.diagnosis.rebuild import RebuiltModel

    devices = reporter.devices
    about = evidence.about
    form = Form(about.form)
    with devices.all_or_none(f"replay {about.part}"):
        model = RebuiltModel(about.blueprint, about.part, devices.device)
        if form is Form.LAYER:
            model.warm_up(evidence.contents("operands", devices.device))
        runs = []
        for _ in range(_RUNS):
            # Every run uploads its own copy, so that one flip in device memory counts as one mistake.
            model.load(evidence.contents("weights", devices.device))
            runs.append(
                repro.run(model, form, about.part, evidence.contents("operands", devices.device), about.key)
            )
        if not runs[0].points:
            raise SDCError(f"{about.part} has none of Megatron's own linears, so it cannot be rebuilt")
        seeds = [derive_key(evidence.digest, number) for number in range(_KNOWN_ANSWER_SEEDS)]
        for test, kernels in known_answer_tests(model.linears.values(), model.attentions.values()).items():
            for seed in seeds[: test.most_seeds]:
                if test.passes(model, kernels, [seed]) is False:
                    failures[test.name] += 1
    if model.substituted and form is Form.LAYER:
        reporter.notice(f"warning: {model.substituted[0]} is of another class here than it was in the job.")
    votes, comparator = compare(devices, runs, model.kernels, f"{about.part}.", candidates)
    return _Replay(evidence, runs, votes, comparator)


def _evaluate_in_job_results(devices: DeviceSet, replay: _Replay, *, is_reference: bool) -> list[str]:
    """Returns a sentence for each result that the job recorded, which says if the references support it.

    All ranks call this together, but only references of the same kind as the job's device count.
    """
    results = replay.evidence.contents("results", devices.device)
    own_findings = []
    for result in results:
        finding = ""
        if is_reference and result["kind"] == devices.identities[devices.rank].kind:
            theirs = TensorTrace.from_tree(result["readings"]).to_cpu()
            _, finding = min(_agreement(run, theirs, replay.comparator) for run in replay.runs)
        own_findings.append(finding)
    all_findings = devices.world.gather(own_findings)

    lines = []
    origin = replay.evidence.about.origin
    for index, result in enumerate(results):
        summary = "no reference is of its kind"
        if findings := [row[index] for row in all_findings.values() if row[index]]:
            finding, votes = Counter(findings).most_common(1)[0]
            summary = f"{finding} by {votes} of {count(len(findings), 'reference')}"
        work = "training pass" if result["is_original"] else f"replay of rank {origin}'s work"
        lines.append(f"the job's rank {result['rank']} on {result['node']}, {work}: {summary}.")
    return list(dict.fromkeys(lines))


def _agreement(run: TensorTrace, theirs: TensorTrace, comparator: Comparator) -> tuple[int, str]:
    """Returns how far apart two runs are, as a grade from 0 for no difference, and in words."""
    mismatch = comparator.mismatch(run, theirs)
    if mismatch and mismatch.severity == Severity.LARGE:
        return 3, f"contradicted from {mismatch.tensor}"
    # A training pass seldom leaves sketches, and other bits alone may be rounding.
    own = run.fingerprints_by_name()
    for point, fingerprint in zip(theirs.points, theirs.fingerprints.tolist(), strict=True):
        if point.name not in theirs.sketches and own.get(point.name, fingerprint) != fingerprint:
            return 2, f"not matched bit for bit from {comparator.prefix}{point.name}"
    if mismatch:
        return 1, "supported to within rounding"
    return 0, "supported"


def _report_hardware(reporter: DecisionReporter, wrong: Sequence[Attribution], candidates: Set[int]) -> None:
    advice = f"take {reporter.nodes(wrong)} out of service"
    if any(attribution.ranks[0] in candidates for attribution in wrong):
        wrong = [dataclasses.replace(attribution, suspect_from=reporter.last_pass) for attribution in wrong]
        advice += ", then restart the job"
    else:
        advice += "; it was no candidate, so run this again without it"
    if reporter.devices.rank == 0:
        # Opening the files sets the job's own verdict aside, which no other outcome may do.
        with contextlib.suppress(SDCError):
            reporter.files.open()
    reporter.incident(wrong, advice)


def _doubts(
    devices: DeviceSet, decision: Decision, replays: Sequence[_Replay], candidates: Set[int]
) -> list[str]:
    """Returns why the candidates cannot be cleared, although none has a hardware verdict."""
    about = replays[0].evidence.about
    present = {identity.place for identity in devices.identities}
    doubts = [attribution.reason for attribution in decision.attributions]
    if absent := sorted({node for place, node in about.candidates.items() if place not in present}):
        doubts.append(f"Candidates on {', '.join(absent)} did not take part.")
    if any(set(ranks) <= candidates for ranks in devices.kinds):
        doubts.append("Add references: other devices of the candidates' model, with the same torch.")
    elif decision.with_verdict(Verdict.INCONCLUSIVE):
        doubts.append("Add more references.")
    if any(vote.is_uncomparable for replay in replays for vote in replay.votes):
        doubts.append("Most devices repeat this work too badly for it to be compared.")
    if not any(replay.evidence.about.shows_dispute for replay in replays):
        doubts.append(
            f"The saved work did not show the difference in {about.tensor or 'the step'} in the job either."
        )
    return doubts
