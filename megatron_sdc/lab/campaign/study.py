"""A study: its file, and the runs that it asks for."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.campaign import protections, workload
from megatron_sdc.lab.campaign.protections import Protection, parse_protection
from megatron_sdc.lab.campaign.results import UNPROTECTED, FaultSite, StudyRecord
from megatron_sdc.lab.campaign.sites import Case, Space, read_cases
from megatron_sdc.lab.campaign.workload import PRECISIONS, PRESETS, ModelSpec, Setup, read_model, read_setup
from megatron_sdc.lab.faults.spec import parse_fault
from megatron_sdc.lab.toml_file import Table, read_toml, shown

MOST_RUNS = 100_000
SEEDS_FOR_THE_SPREAD = 4
_MOST_STEPS = 1_000_000
_LASTING_MODES = ("permanent", "intermittent", "values", "burst")
_KEYS = (
    *("name", "model", "data", "device", "ranks", "steps", "follow", "precisions", "seeds", "protections"),
    *("follow_modes", "sample_seed", "hang_seconds", "training", "flags", "faults"),
    *("layers", "optimizer", "tensor_parallel"),
)


@dataclass(frozen=True)
class Task:
    """One run that is yet to be made. Without a protection it is a twin."""

    precision: str
    seed: int
    protection: Protection | None = None
    fault: FaultSite | None = None

    @property
    def twin(self) -> str:
        return f"twin-{self.precision}-{self.seed}"

    @property
    def id(self) -> str:
        if not self.protection:
            return self.twin
        if self.fault:
            return f"{self.fault.id}-{self.protection.name}"
        return f"clean-{self.precision}-{self.seed}-{self.protection.name}"

    @property
    def role(self) -> str:
        if self.fault:
            return "faulty"
        return "clean" if self.protection else "twin"

    @property
    def labels(self) -> dict[str, Any]:
        """Returns the fields of this task's `Run` that are known beforehand."""
        return {
            "id": self.id,
            "role": self.role,
            "precision": self.precision,
            "seed": self.seed,
            "protection": self.protection.name if self.protection else UNPROTECTED,
            "twin": self.twin,
            "fault": self.fault,
        }


@dataclass(frozen=True, kw_only=True)
class Study:
    name: str
    preset: str
    model: ModelSpec
    setup: Setup
    data: workload.Source
    device: str
    ranks: int
    steps: int
    follow: int
    follow_modes: tuple[str, ...]
    hang_seconds: float
    precisions: tuple[str, ...]
    seeds: tuple[int, ...]
    protections: tuple[Protection, ...]
    cases: tuple[Case, ...]
    settings: dict[str, Any]

    def twins(self, precision: str) -> list[Task]:
        """Returns each seed's twin, with further seeds if the study has too few to measure their spread."""
        first = max(self.seeds) + 1
        further = range(first, first + SEEDS_FOR_THE_SPREAD - len(self.seeds))
        return [Task(precision, seed) for seed in (*self.seeds, *further)]

    def series(self) -> list[list[Task]]:
        """Groups the runs that share a healthy beginning: the clean one, then the faulty ones by onset."""
        faults: dict[tuple[str, int], list[FaultSite]] = {
            (p, s): [] for p in self.precisions for s in self.seeds
        }
        for case in sorted(self.cases, key=lambda case: case.fault.onset):
            faults[case.precision, case.seed].append(case.fault)
        return [
            [Task(precision, seed, protection, fault) for fault in (None, *own)]
            for (precision, seed), own in faults.items()
            for protection in self.protections
        ]

    @property
    def size(self) -> int:
        """Returns the number of runs, with twins and clean runs."""
        twins = len(self.precisions) * max(len(self.seeds), SEEDS_FOR_THE_SPREAD)
        return twins + (len(self.cases) + len(self.precisions) * len(self.seeds)) * len(self.protections)

    def record(self) -> StudyRecord:
        flags = {protection.name: list(protection.flags) for protection in self.protections}
        decisive = [dataclasses.asdict(self.model), self.data.digest(), self.device, self.ranks, self.steps]
        # A study that uses nothing newer than schema 1 keeps its digest, so that its folder can be continued.
        modes = [mode for mode in self.follow_modes if mode != "values" or "follow_modes" in self.settings]
        of_aws = {"aws": protections.BUILT_IN["aws"].removesuffix(protections.ONLY_AUDITS).split()}
        decisive += [
            self.follow,
            modes,
            self.precisions,
            self.seeds,
            {n: of_aws.get(n, f) for n, f in flags.items()},
        ]
        decisive += [dataclasses.asdict(self.setup)] if self.setup != Setup() else []
        decisive += [(case.precision, case.seed, case.fault.spec) for case in self.cases]
        # A signature's file may change too.
        signed = {case.fault.pattern for case in self.cases if case.fault.pattern.startswith("file:")}
        decisive += [repr(parse_fault(f"rank=0,pattern={pattern}").pattern) for pattern in sorted(signed)]
        return StudyRecord(
            name=self.name,
            digest=hashlib.sha256(json.dumps(decisive).encode()).hexdigest(),
            model=self.preset,
            data=self.settings.get("data", workload.BUILT_IN),
            device=self.device,
            ranks=self.ranks,
            steps=self.steps,
            precisions=list(self.precisions),
            seeds=list(self.seeds),
            protections=flags,
            planned_runs=self.size,
            settings=self.settings,
        )


def read_study_file(path: Path) -> Study:
    """Returns the study. Any mistake in the file raises an `SDCError` that names the path and the key."""
    try:
        return read_toml(path, "study", lambda settings: _study(settings, path.absolute()))
    except SDCError as error:
        raise SDCError(f"{str(path)!r}: {error}") from None


def _study(settings: dict[str, Any], path: Path) -> Study:
    table = Table(settings, _KEYS)
    precisions = table.distinct("precisions", table.texts("precisions", "bf16", PRECISIONS))
    seeds = table.distinct("seeds", table.wholes("seeds", 1, 1, 2**31))
    preset = table.text("model", "tiny", PRESETS)
    model = read_model(preset, settings.get("training", {}), has_fp8="fp8" in precisions)
    steps = table.whole("steps", 2 * model.warm_up + 100, 4, _MOST_STEPS)
    if model.warm_up >= steps:
        raise table.error(
            "steps", f"{steps} is not more than warm_up in [training], which is {model.warm_up}"
        )
    ranks = table.whole("ranks", 3, 1, 64)
    space = Space(
        precisions=precisions,
        seeds=seeds,
        ranks=ranks,
        layers=model.layers,
        microbatches=model.microbatches,
        steps=steps,
        folder=path.parent,
    )
    study = Study(
        name=table.text("name", path.stem),
        preset=preset,
        model=model,
        setup=read_setup(table, model, ranks, has_fp8="fp8" in precisions),
        data=workload.find_source(table.text("data", workload.BUILT_IN), path.parent, model.sequence),
        device=table.text("device", "cpu", ("cpu", "cuda")),
        ranks=ranks,
        steps=steps,
        follow=table.whole("follow", 0, 0, _MOST_STEPS),
        follow_modes=tuple(table.texts("follow_modes", list(_LASTING_MODES), _LASTING_MODES)),
        hang_seconds=table.number("hang_seconds", 120, 86_400),
        precisions=precisions,
        seeds=seeds,
        protections=_protections(table),
        cases=tuple(read_cases(settings.get("faults"), space, table.whole("sample_seed", 0, 0, 2**63))),
        settings=settings,
    )
    if study.size > MOST_RUNS:
        raise SDCError(
            f"faults, precisions, seeds and protections make {study.size:,} runs; a study takes {MOST_RUNS:,}"
        )
    return study


def _protections(study: Table) -> tuple[Protection, ...]:
    """Returns the protections that the study compares: built-in ones, and those of its `[flags]` table."""
    given = study.values.get("flags", {})
    table = Table(given, given if isinstance(given, dict) else (), "[flags]")
    known = {name: parse_protection(name, flags.split()) for name, flags in protections.BUILT_IN.items()}
    for name in given:
        if name in known or not protections.NAME.fullmatch(name):
            raise table.error(shown(name), "a protection needs a new name of up to 40 of a-z, 0-9, _ and -")
        flags = " ".join(table.texts(name, None)).split()
        try:
            known[name] = parse_protection(name, flags)
        except SDCError as error:
            raise table.error(name, str(error)) from None
    names = study.distinct(
        "protections", study.texts("protections", [UNPROTECTED, "defaults", *given], known)
    )
    if unused := [name for name in given if name not in names]:
        raise table.error(unused[0], "it is not in protections")
    return tuple(known[name] for name in names)
