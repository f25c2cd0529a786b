"""The step loop, the check runner and the policy, with fake checks and no processes."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from megatron_sdc import SDCConfig, SDCError
from megatron_sdc.checks.base import Check, CheckContext
from megatron_sdc.checks.replay.calibration import Calibration
from megatron_sdc.comm.ring import LinkDownError
from megatron_sdc.core import stopwatch
from megatron_sdc.core.check_runner import CheckRunner
from megatron_sdc.core.step import Step
from megatron_sdc.core.stopwatch import Stopwatch
from megatron_sdc.interfaces import Update
from megatron_sdc.verdict.policy import ReproduciblePolicy, RetryPolicy
from megatron_sdc.verdict.strikes import Strikes
from megatron_sdc.verdict.types import Action, Attribution, Resolution, Verdict

CPU = torch.device("cpu")


def attribution(verdict=Verdict.TRANSIENT, action=Action.RECOMPUTE, ranks=(1,)):
    return Attribution(verdict=verdict, check="fake", reason="", ranks=ranks, proposed_action=action)


def found(*args, **kwargs):
    return Resolution([attribution(*args, **kwargs)])


class FakeCheck(Check):
    """Has a finding for each resolution in its script, one for each attempt. None is a pass."""

    name = purpose = "fake"

    def __init__(self, context, passes=(), updates=()):
        super().__init__(context, 1)
        self.passes, self.updates, self.attributed = list(passes), list(updates), 0

    @staticmethod
    def cost(workload):
        return 0

    def after_backward(self, attempt):
        return self._next(self.passes)

    def after_update(self, attempt):
        return self._next(self.updates)

    def attribute(self, attempt):
        self.attributed += 1
        return self._resolution(self) if callable(self._resolution) else self._resolution

    def dated(self, attributions):
        return list(attributions)

    def _next(self, script):
        self._resolution = script.pop(0) if script else None
        return torch.tensor(self._resolution is not None)


class Job:
    """One rank, which notes what is done to it."""

    step = 5

    def __init__(self, *scripts, mode="protect", state=None, is_applied=True, can_undo=True):
        self.done, self.is_updated, self._is_applied, self.can_undo = [], False, is_applied, can_undo
        self.links = []
        world = SimpleNamespace(device=CPU, all_reduce_sum_to_cpu=lambda values: values)
        ring = SimpleNamespace(take_damaged_links=lambda: [self.links.pop() for _ in [*self.links]])
        context = CheckContext(
            config=SDCConfig(mode=mode),
            model=None,
            peers=SimpleNamespace(world=world, replicas=ring, shards=ring),
            reporter=None,
            rollback=self,
            on_reproducible=None,
            failures=None,
            strikes=None,
        )
        self.checks = [FakeCheck(context, **script) for script in scripts]
        states = list(state or ())
        verifier = SimpleNamespace(compare=lambda *_: states.pop(0) if states else Resolution())
        self.runner = CheckRunner(self.checks, context, verifier)
        policy = RetryPolicy(self.step, Strikes(4))
        optimizer, self.stopwatch = SimpleNamespace(step=self.run_optimizer), Stopwatch(CPU)
        self.loop = Step(
            self,
            optimizer,
            self.runner,
            policy,
            self,
            self.stopwatch,
            protects=context.protects,
            why_no_replay="",
        )

    def train(self):
        self.loop.compute()
        self.loop.update()
        self.loop.decide()
        self.incidents = [(i.verdict, i.ranks, i.action, i.attempts) for i in self.loop.policy.incidents()]
        return " ".join(self.done)

    def compute(self, observers):
        self.done.append("pass")

    def discard(self):
        self.done.append("discard")

    def wait_for_copies(self):
        pass

    def update(self, run):
        self.wait_for_copies()
        self.is_updated = True
        return run(self.before_gather)

    def run_optimizer(self, before_kernels, before_gather):
        before_kernels()
        self.done.append("update")
        before_gather({})
        return Update(self._is_applied, 1.0, None)

    def before_gather(self, weights):
        pass

    def undo(self):
        if self.is_updated and self.can_undo:
            self.done.append("undo")
            self.is_updated = False
        return []


def test_a_healthy_step_is_one_pass_and_one_update():
    job = Job({}, {})
    assert (job.train(), job.incidents, job.loop.action) == ("pass update", [], Action.NONE)
    assert job.runner.runs == {"fake": 2}
    assert [check.last_pass("") for check in job.checks] == [5, 5]


def test_a_second_update_in_one_step_is_refused():
    job = Job({})
    job.train()
    with pytest.raises(SDCError, match="calls the optimizer twice"):
        job.loop.update()
    assert job.done == ["pass", "update"]


def test_a_one_off_in_the_pass_is_recomputed_before_any_update():
    job = Job({"passes": [found()]})
    assert (job.train(), job.incidents) == ("pass pass update", [("transient", [1], "recompute", 2)])


def test_a_one_off_in_the_update_is_undone_and_the_whole_step_is_recomputed():
    job = Job({"updates": [found()]})
    assert job.train() == "pass update undo pass update"
    assert job.incidents == [("transient", [1], "recompute", 2)]


def test_a_rank_that_is_wrong_again_in_the_recompute_stops_the_job():
    job = Job({"passes": [found(), found()]})
    assert (job.train(), job.incidents) == ("pass pass", [("hardware", [1], "stop", 2)])
    assert job.checks[0].last_pass("") is None


def test_a_step_gets_three_attempts():
    job = Job({"updates": [found(Verdict.TRANSPORT, ranks=())] * 9})
    assert job.train() == " ".join(["pass update undo"] * 3)
    assert (job.loop.action, job.incidents) == (Action.STOP, [("transport", [], "stop", 3)])


def test_a_retry_without_an_attribution_is_not_counted():
    job = Job({"passes": [*[Resolution(retry=True)] * 5, found()]})
    assert (job.train(), job.incidents) == ("pass " * 7 + "update", [("transient", [1], "recompute", 2)])


@pytest.mark.parametrize(
    ("second", "incidents"),
    [
        (None, [("transient", [1], "recompute", 2)]),
        (found(Verdict.SOFTWARE, Action.STOP, ()), [("software", [], "stop", 1)]),
    ],
)
def test_a_pending_attribution_stands_only_if_the_retry_passes(second, incidents):
    def suspect(check):
        check.pending = [attribution()]
        return Resolution(retry=True)

    job = Job({"passes": [suspect, second]})
    job.train()
    assert job.incidents == incidents


def test_a_skip_undoes_the_update_and_discards_the_pass():
    job = Job({"updates": [Resolution(skip=True)]})
    assert (job.train(), job.loop.action) == ("pass update undo discard", Action.SKIP)


def test_damaged_state_is_repaired_and_explains_the_other_findings():
    repair = mock.Mock()
    damage = Resolution([attribution(action=Action.REPAIR, ranks=(2,))], repair=repair, explains_others=True)
    job = Job({"passes": [found()]}, state=[damage])
    assert (job.train(), job.incidents) == ("pass pass update", [("transient", [2], "repair", 2)])
    assert (repair.call_count, job.checks[0].attributed) == (1, 0)


def test_two_checks_that_see_one_fault_cause_one_recompute():
    job = Job({"passes": [found()]}, {"passes": [found()]})
    assert (job.train(), job.incidents) == ("pass pass update", [("transient", [1], "recompute", 2)])


def test_a_last_resort_is_not_asked_once_another_check_has_rejected_the_attempt():
    job = Job({"passes": [found()]}, {"passes": [found(ranks=(2,))]})
    job.checks[1].is_last_resort = True
    job.train()
    assert ([check.attributed for check in job.checks], job.incidents[0][1]) == ([1, 0], [1])


def test_evidence_on_an_update_that_overflowed_is_dropped():
    job = Job({}, {"updates": [found()]}, is_applied=False)
    assert (job.train(), job.incidents) == ("pass update", [])


def test_a_link_that_stays_down_stops_the_job_and_names_no_rank():
    def fail(check):
        job.links.append((0, 1))
        raise LinkDownError

    job = Job({"passes": [fail]})
    assert (job.train(), job.incidents) == ("pass", [("transport", [], "stop", 1)])


def test_observe_mode_reports_and_changes_nothing():
    job = Job({"passes": [found(Verdict.HARDWARE, Action.STOP)]}, mode="observe")
    assert (job.train(), job.loop.action) == ("pass update", Action.NONE)
    assert job.incidents == [("hardware", [1], "stop", 1)]


@pytest.mark.parametrize("is_on_most_devices", [False, True])
def test_an_audit_that_never_settles_ends_the_step_unless_most_devices_are_noisy(is_on_most_devices):
    audit = mock.Mock()
    audit.name = "audit"
    calibration = Calibration(audit)
    job = Job({"passes": [lambda _: calibration._retry(5, may_switch_off=is_on_most_devices)] * 10})
    job.train()
    assert audit.switch_off.called == is_on_most_devices
    assert job.incidents == ([] if is_on_most_devices else [("software", [], "stop", 3)])


@pytest.mark.parametrize(
    ("setting", "with_scaler", "skips"),
    [("skip", False, 10), ("apply", True, 10), ("apply", False, 0), ("stop", True, 0)],
)
def test_a_nan_that_follows_the_data_is_skipped_at_most_ten_times_in_a_row(setting, with_scaler, skips):
    policy, nan = ReproduciblePolicy(setting), attribution(Verdict.REPRODUCIBLE, Action.STOP, ())
    actions = [
        policy.on_non_finite(step, [nan], loss_scaler_would_skip=with_scaler)[0].proposed_action
        for step in range(1, 13)
    ]
    assert actions == [Action.SKIP] * skips + [Action.STOP] * (12 - skips)


@pytest.mark.parametrize(
    ("resolution", "verdict", "ranks"),
    [
        (found(), Verdict.TRANSIENT, [1]),
        (Resolution(retry=True), Verdict.INCONCLUSIVE, []),
        (found(Verdict.HARDWARE, Action.STOP), Verdict.HARDWARE, [1]),
    ],
)
def test_a_rejected_update_without_a_snapshot_stops_the_job(resolution, verdict, ranks):
    job = Job({"updates": [resolution]}, can_undo=False)
    assert (job.train(), job.incidents) == ("pass update", [(verdict, ranks, Action.STOP, 1)])


def test_without_a_recompute_the_steps_since_the_last_pass_are_in_doubt():
    job = Job({"updates": [Resolution([replace(attribution(), last_pass=2)])]}, can_undo=False)
    job.train()
    assert [incident.suspect_from for incident in job.loop.policy.incidents()] == [2]


def test_the_wait_for_the_snapshot_and_the_work_inside_the_update_count_as_overhead(monkeypatch):
    job, now = Job({}), [0]
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def taking(seconds):
        return lambda *_: now.append(now.pop() + seconds)

    job.compute, job.wait_for_copies, job.before_gather = taking(100), taking(20), taking(3)
    with job.stopwatch.timing(is_ours=True):
        job.train()
    job.stopwatch.settle()
    assert job.stopwatch.overhead == pytest.approx(0.23)
