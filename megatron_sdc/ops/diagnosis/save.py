"""Saves the work behind an ambiguous alarm, for `megatron-sdc diagnose`."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.checks.layer_audit import LayerAudit
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.tolerance import Tolerances
from megatron_sdc.checks.shard_audit import ShardAudit, part_with
from megatron_sdc.comm.group import Group
from megatron_sdc.comm.ring import LinkDownError
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.formats.identity import Identity
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.startup import on_all_ranks_or_none
from megatron_sdc.mcore.te.linear import plain_copy
from megatron_sdc.ops.diagnosis import bundle, layer_spec
from megatron_sdc.ops.diagnosis.capture import Capture, first_non_finite
from megatron_sdc.ops.diagnosis.repro import Form, InJobResult, Repro, results_differ, run_in_job
from megatron_sdc.verdict.refinement import names_no_rank
from megatron_sdc.verdict.types import Action, Attribution

# A launch tries this often for alarms that stop the job, or would, and as often for all others.
_MOST_TRIES = 4
# This is well below the usual distributed timeout, since the other ranks wait.
_SECONDS_TO_WRITE = 120
# An audit's trace of the training pass can be compared with a repro only of this form.
_FORM_OF_ORIGINAL: dict[type[Check], Form] = {LayerAudit: Form.LAYER, ShardAudit: Form.LINEARS}


class _Alarm(NamedTuple):
    stops: bool
    candidates: tuple[int, ...]


class EvidenceSaver:
    """Writes the bundles of `--sdc-evidence`. All ranks construct it together, at start-up."""

    def __init__(
        self,
        model: MegatronModel,
        world: Group,
        devices: Sequence[Identity],
        sdc_dir: Path,
        reporter: Reporter,
    ) -> None:
        with on_all_ranks_or_none(world):
            bundle.require_safetensors("--sdc-evidence")
        self._model = model
        self._world = world
        self._devices = devices
        self._reporter = reporter
        self._sdc_dir = Path(world.broadcast_json(str(sdc_dir)))
        self._tried: set[tuple[_Alarm, str]] = set()
        """Each alarm for which saving was tried, with the name of the check that raised it."""
        self._documented: set[_Alarm] = set()
        """The alarms that have a bundle which shows the dispute."""

    def save(self, check: Check, attempt: Attempt, attributions: Sequence[Attribution]) -> None:
        """Saves a bundle if an attribution has candidates but names no rank, and reports that in a notice.

        All ranks call this together, with the same attributions, after a check's finding has been attributed.
        """
        ambiguous = [
            attribution for attribution in attributions if names_no_rank(attribution) and attribution.parties
        ]
        if not ambiguous:
            return
        attribution = max(ambiguous, key=lambda attribution: attribution.proposed_action is Action.STOP)
        alarm = _Alarm(stops=attribution.proposed_action is Action.STOP, candidates=attribution.parties)
        tries = sum(earlier.stops == alarm.stops for earlier, _ in self._tried)
        # A lasting fault is found again by other checks, and in observe mode on every audit.
        if alarm in self._documented or (alarm, check.name) in self._tried or tries >= _MOST_TRIES:
            return
        self._tried.add((alarm, check.name))
        try:
            text, shows_dispute = self._save(check, attempt, attribution)
        except LinkDownError:
            text = "no evidence was saved: it was damaged between two ranks."
            shows_dispute = False
        if shows_dispute:
            self._documented.add(alarm)
        self._reporter.notice(attempt.step, check.name, text)

    def _save(self, check: Check, attempt: Attempt, attribution: Attribution) -> tuple[str, bool]:
        """Saves one bundle. Returns the notice for the user, and whether the bundle shows the dispute."""
        world = self._world
        attribution = dataclasses.replace(
            attribution, tensor=first_non_finite(check, attempt) or attribution.tensor
        )
        capture = self._capture(check, attempt, attribution)
        for find in (capture.real_work, capture.matmuls_on_noise):
            repro = find()
            if (results := run_in_job(check, repro, attempt.key)) is not None:
                break
        if repro is None or results is None:
            return "no evidence was saved: the disputed work is too large to copy.", False
        is_same_work = repro.is_real and _FORM_OF_ORIGINAL.get(type(check)) is repro.form
        if isinstance(check, Audit) and check.original and repro.part and is_same_work:
            original = check.original.to_cpu()
            # A repro adds its weight gradients to nothing.
            original = original.without(".grad") if check.is_later else original
            results.append(InJobResult(world.rank, original, is_original=True))

        tolerances = check.tolerances if isinstance(check, Audit) else Tolerances(self._model.kernels)
        # A rank that has nothing to save gives None.
        own = results_differ(results, tolerances, repro.part) if repro.part and results else None
        differs = world.gather(own)
        holders = [rank for rank in differs if differs[rank] is not None]
        writers = sorted(holders, key=lambda rank: (not differs[rank], rank not in attribution.parties))
        writers = writers[: bundle.MOST_FILES]
        name = world.broadcast_json(bundle.bundle_name(f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}", attempt.step))
        folder = self._sdc_dir / bundle.FOLDER / name
        problem = None
        if world.rank in writers:
            try:
                about = self._about(check, attempt, attribution, repro, differs[world.rank])
                tensors = self._staged(repro, results)
                problem = _in_time(lambda: bundle.write(folder, about, tensors))
            except Exception as error:
                problem = _one_line(error)
        problems = world.gather(problem)
        written = [rank for rank in writers if not problems[rank]]
        if world.rank in (written or writers):
            _in_time(lambda: bundle.prune(folder.parent))
        if written:
            text = f"evidence is in {folder}. Run megatron-sdc diagnose on the candidates and on other nodes."
            return text, any(differs[rank] for rank in written)
        return f"no evidence was saved: {problems[writers[0]] if writers else 'its replay failed'}.", False

    def _capture(self, check: Check, attempt: Attempt, attribution: Attribution) -> Capture:
        model = self._model
        layout = check.peers.layout
        parts = [*model.layers, *model.linears]
        part = part_with(model, attribution.tensor or "", parts)
        # The embedding and the loss work on tokens. A layer of the same devices is the next best thing.
        if not any(self._world.gather(part).values()):
            disputed_stage = layout.stage_and_replica[attribution.parties[0]][0]
            if parts and disputed_stage == check.peers.stage:
                part = parts[0]
        is_alone = layout.mp_group_size == 1 and not model.layers_span_replicas
        path = model.family.layers_path
        # In a model of no known family, any layer may be next to the tokens or the labels.
        ends = (f"{path}.0", f"{path}.{model.config.num_layers - 1}") if path else (part, part)
        return Capture(
            check=check,
            attempt=attempt,
            part=part,
            ends=ends,
            whole_layers={
                name
                for name, layer in model.layers.items()
                if is_alone and layer_spec.is_standard(model, layer)
            },
        )

    def _about(
        self, check: Check, attempt: Attempt, attribution: Attribution, repro: Repro, shows_dispute: bool
    ) -> bundle.About:
        return bundle.About(
            training=str(self._sdc_dir),
            step=attempt.step,
            last_pass=attempt.step if attribution.last_pass is None else attribution.last_pass,
            check=check.name,
            tensor=attribution.tensor,
            origin=self._world.rank,
            candidates={self._devices[rank].place: self._devices[rank].node for rank in attribution.parties},
            form=repro.form,
            part=repro.part,
            is_real=repro.is_real,
            shows_dispute=shows_dispute,
            key=attempt.key,
            blueprint=layer_spec.describe(self._model, repro.part),
        )

    def _staged(self, repro: Repro, results: Sequence[InJobResult]) -> dict[str, Tensor]:
        """Returns the contents of this rank's file, copied to host memory."""
        weights = {}
        if repro.form is Form.LAYER:
            parameters = self._model.layers[repro.part].named_parameters()
            weights = {name: plain_copy(parameter) for name, parameter in parameters}
        recorded = [
            {
                "rank": result.rank,
                "node": self._devices[result.rank].node,
                "kind": self._devices[result.rank].kind,
                "is_original": result.is_original,
                "readings": result.trace.as_tree(),
            }
            for result in results
        ]
        return bundle.staged({"operands": repro.operands, "weights": weights, "results": recorded})


def _in_time(task: Callable[[], None]) -> str | None:
    """Runs a task in a thread of its own, since storage may hang. Returns what went wrong, or None."""
    problems: list[str | None] = [f"the storage did not answer in {_SECONDS_TO_WRITE} seconds"]

    def run() -> None:
        try:
            task()
            problems.append(None)
        except Exception as error:
            problems.append(_one_line(error))

    with contextlib.suppress(RuntimeError):
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(_SECONDS_TO_WRITE)
    return problems[-1]


def _one_line(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error) or repr(error)).splitlines()[0][:300]
