"""A step that stood out. It is undone and redone; if it repeats, other devices redo it too."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.grad_stats import OwnSizes
from megatron_sdc.checks.update import UpdateCheck
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.core.hearings.linears import LinearHearings
from megatron_sdc.core.outcome import Outcome
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.core.rollback import StateRollback
from megatron_sdc.interfaces import Observers, Tree
from megatron_sdc.verdict import judge, state
from megatron_sdc.verdict.spikes import OUT_OF_TRIES, Run, Sizes, SpikeJudge
from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Action, Attribution, Verdict

_MOST_HEARINGS_IN_A_STEP = 3
_ALIKE = 0.1
_REMEDIES = {"apply": Action.NONE, "skip": Action.SKIP, "stop": Action.STOP}
_OTHER_FORMULA = (
    "The optimizer steadily writes other masters than Adam's or SGD's formula gives. "
    "The update guard no longer compares the two."
)


class SpikeHearing:
    def __init__(
        self,
        check: UpdateCheck,
        rollback: StateRollback,
        linears: LinearHearings,
        reporter: Reporter,
        *,
        observe: bool,
    ) -> None:
        self._check, self._rollback, self._linears, self._reporter = check, rollback, linears, reporter
        self._observe, self._world = observe, check.peers.world
        replicas = list(zip(*check.peers.layout.stages, strict=True))
        self._judge = SpikeJudge(check.name, replicas, check.job.infects_whole_mp_group)
        self.begin_step()

    def begin_step(self) -> None:
        self._hearings = 0
        self._strays: dict[int, list[Tree]] = {}
        self._cleared: dict[str, float] | None = None
        """What stood out, if the gradients behind it have proved right."""
        self._own_update = 0.0
        self._witnesses = 0

    def attributions(self, attempt: Attempt, outcome: Outcome) -> list[Attribution]:
        check = self._check
        if strays := self._find_strays():
            attributions = self._hear_strays(strays, attempt, outcome)
            if attributions or outcome.is_void:
                return attributions
        if not check.is_worth_a_recompute:
            outcome.is_skipped = check.skips_this_step
            return []
        if self._repeats() or self._hearings >= _MOST_HEARINGS_IN_A_STEP:
            outcome.held.pop(check, None)
            return self._real(attempt, outcome)
        if self._observe and not check.decides_early:
            self._reporter.notice(
                attempt.step, check.name, f"{self._what()} Protect mode would look into it."
            )
            self._prove_real(attempt)
            return []
        return self._hear_gradients(attempt, outcome)

    def vanished(self) -> list[Attribution]:
        """The step no longer stands out, although its gradients were right: the update itself was wrong."""
        if self._cleared is None:
            return []
        self._cleared = None
        is_other = not math.isclose(self._own_update, self._check.written.own_size(), rel_tol=_ALIKE)
        ranks = tuple(rank for rank, has_changed in self._world.gather(is_other).items() if has_changed)
        suspects = Suspects(ranks or tuple(self._world.ranks), is_certain=len(ranks) == 1)
        return judge.wrong_once(self._check.name, suspects, "the update")

    def _find_strays(self) -> dict[int, list[Tree]]:
        if self._check.decides_early or not self._check.watches_masters:
            return {}
        return {rank: at for rank, at in self._world.gather(self._check.written.worst_place()).items() if at}

    def _hear_strays(
        self, strays: dict[int, list[Tree]], attempt: Attempt, outcome: Outcome
    ) -> list[Attribution]:
        check, slices = self._check, self._rollback.check
        is_on_most = check.peers.layout.are_most_of_a_stage(strays)
        is_widespread = is_on_most and (len(strays) > 1 or strays == self._strays)
        if is_widespread and (self._strays or self._observe):
            check.watches_masters = False
            outcome.held.pop(check, None)
            self._reporter.notice(attempt.step, check.name, _OTHER_FORMULA)
            return []
        if strays == self._strays:
            outcome.held.pop(check, None)
            return self._hear_repeated_strays(strays, attempt.step)
        suspect_sets = [Suspects((rank,), f"{name}.master") for rank, (name, _) in strays.items()]
        attributions = [
            r
            for suspects in suspect_sets
            for r in judge.wrong_once(check.name, suspects, "the optimizer's kernel")
        ]
        is_first, self._strays = not self._strays, strays
        if own := strays.get(self._world.rank):
            slices.place = own[0], own[1]
        slices.is_asked = True
        if self._observe or not is_first:
            return [*outcome.held.pop(check, []), *attributions]
        outcome.held[check], outcome.is_void = (
            [replace(r, last_pass=check.last_pass("")) for r in attributions],
            True,
        )
        return []

    def _hear_repeated_strays(self, strays: dict[int, list[Tree]], step: int) -> list[Attribution]:
        """They are the formula's only if a peer has agreed with that very place, or the script has hooks."""
        check, name = self._check, next(iter(strays.values()))[0]
        has_hooks = any(self._world.gather(check.job.optimizer.has_step_hooks()).values())
        if not (self._rollback.check.last_passed_slice == step or has_hooks):
            return [state.unexplained_masters(check.name, Suspects(tuple(strays), f"{name}.master"))]
        check.written.excuse_strays()
        self._reporter.notice(
            step, check.name, f"{_OTHER_FORMULA[:-1]} in the tensors that differ, such as {name}."
        )
        return []

    def _hear_gradients(self, attempt: Attempt, outcome: Outcome) -> list[Attribution]:
        check, work = self._check, attempt.work
        self._hearings += 1
        self._cleared, self._own_update = None, check.written.own_size()
        runs = [self._run(0, check.sizes.read(work.losses, was_reduced=True))]
        if lost := self._rollback.undo():
            return state.snapshot_lost(check.name, lost)
        outcome.is_void = True
        recording = work.whole_step()
        runs.append(self._redo(0, recording, attempt))
        # On kernels that do not repeat, another result proves nothing unless the step stops standing out.
        outcome.held.pop(check, None)
        if (
            self._hearings == 1
            and not self._observe
            and (attributions := self._judge.wrong_when_redone(*runs))
        ):
            outcome.held[check] = self._explained(attributions)
            return []
        if attributions := self._linears.for_whole_step(
            self._call_witnesses(runs, recording, attempt), attempt
        ):
            return self._explained(attributions)
        if not self._witnesses and (attributions := self._judge.wrong_when_redone(*runs, by_far=True)):
            return self._explained(attributions)
        self._cleared = dict(check.excess)
        return self._real(attempt, outcome) if self._observe else []

    def _call_witnesses(self, runs: list[Run], recording: Tree, attempt: Attempt) -> list[Attribution]:
        check, buffer, attributions = self._check, None, list[Attribution]()
        with contextlib.suppress(TypeError, torch.OutOfMemoryError):
            buffer = pack(recording, check.job.device)
        for offset in check.ring.offsets:
            if (received := check.ring.send_recv(buffer, offset, channel=check.name)) is None:
                break
            runs.append(self._redo(offset, unpack(received), attempt))
            # A whole step is costly, so more witnesses are called only if the first disagrees.
            if not (attributions := self._judge.outvoted(runs)):
                break
        self._witnesses = len(runs) - 2
        return attributions

    def _redo(self, offset: int, recording: Tree, attempt: Attempt) -> Run:
        observers = Observers()
        sizes = OwnSizes(self._check.job, observers)
        attempt.work.replay_step(recording, observers, 1)
        return self._run(offset, sizes.read(attempt.work.losses, was_reduced=False))

    def _run(self, offset: int, own: Sizes) -> Run:
        return Run(offset, {rank: Sizes(*sizes) for rank, sizes in self._world.gather(own).items()})

    def _repeats(self) -> bool:
        before, now = self._cleared or {}, self._check.excess
        return any(math.isclose(before[name], now[name], rel_tol=_ALIKE) for name in before.keys() & now)

    def _real(self, attempt: Attempt, outcome: Outcome) -> list[Attribution]:
        check, proposed_action = self._check, _REMEDIES[self._check.on_reproducible]
        where = (
            "on other devices too" if self._witnesses else "again on the same devices; no others could try"
        )
        reason = f"{self._what()} The same batches give it {where}."
        attributions = [
            Attribution(
                verdict=Verdict.REPRODUCIBLE, check=check.name, reason=reason, proposed_action=proposed_action
            )
        ]
        if not self._witnesses and (faults := self._linears.convicted_by_integers(attributions[0], attempt)):
            return faults
        is_news = proposed_action is Action.STOP or not check.watch.is_in_spike
        self._prove_real(attempt)
        self._cleared, outcome.is_skipped = None, proposed_action is Action.SKIP
        return attributions * is_news

    def _prove_real(self, attempt: Attempt) -> None:
        watch = self._check.watch
        had_tries = watch.has_tries
        watch.proved_real(self._check.excess)
        if had_tries and not watch.has_tries:
            self._reporter.notice(attempt.step, self._check.name, OUT_OF_TRIES)

    def _what(self) -> str:
        name, times = max(self._check.excess.items(), key=lambda item: item[1])
        return f"The {name} is {times:.3g} times what is usual."

    def _explained(self, attributions: Sequence[Attribution]) -> list[Attribution]:
        return [
            replace(r, reason=f"{self._what()} {r.reason}", last_pass=self._check.last_pass(""))
            for r in attributions
        ]
