"""The benchmark's arithmetic and options. Nothing here asserts a speed."""

import itertools
import random
import re
import sys
import types
from unittest import mock

import pytest
import torch

from helpers import ROOT
from helpers.processes import run_command
from megatron_sdc import cli
from megatron_sdc.lab.bench import command, suites, timing
from megatron_sdc.lab.bench.arm import Arm
from megatron_sdc.lab.bench.memory import TensorMeter
from megatron_sdc.lab.bench.sampling import Sample, StepNumbers, estimate, student_quantile

CPU = torch.device("cpu")


def cost_of(step, costs):
    return sum(cost for interval, cost in costs.items() if step % interval == 0)


class Machine:
    """A clock that only steps move, a rank alone, and a speed that falls steadily."""

    device = CPU

    def __init__(self, drift):
        self.now = 0.0
        self.drift = drift
        self.steps = 0

    def __len__(self):
        return 1

    all_reduce_max = all_reduce_sum = staticmethod(lambda values: values)

    def arm(self, name, costs):
        def step(number):
            self.steps += 1
            self.now += 1 + cost_of(number, costs) + self.drift * self.steps

        arm = Arm(name, types.SimpleNamespace(turn=mock.MagicMock(), step=step))
        arm.steps = StepNumbers(costs)
        return arm


def timed_rounds(costs, *, drift=0.0, **effort):
    machine = Machine(drift)
    arms = [machine.arm("plain", {}), machine.arm("control", {}), machine.arm("sdc", costs)]
    usual = {"seconds": 1e9, "within": 0, "rounds": None, "block": 1}
    effort = suites.Effort(**usual | effort, breakdown_steps=0, measures_memory=False)
    clock = types.SimpleNamespace(perf_counter=lambda: machine.now, monotonic=lambda: machine.now)
    with mock.patch.object(timing, "time", clock), mock.patch("torch.cuda.synchronize"):
        ran = timing.TimedRounds(arms, machine)
        ran.run(effort)
    return ran, *(ran.metrics(arm)["overhead"] for arm in arms[1:])


@pytest.mark.parametrize("block", [1, 4, 6])
@pytest.mark.parametrize("costs", [{1: 0.02}, {10: 1.2}, {1: 0.01, 2: 0.01, 24: 0.2, 48: 0.15, 5000: 3.0}])
def test_rare_work_counts_once_in_its_interval(costs, block):
    ran, control, protected = timed_rounds(costs, rounds=2, block=block)
    assert ran.rounds <= 16
    assert control["share"] == pytest.approx(0, abs=1e-9)
    assert protected["share"] == pytest.approx(sum(cost / interval for interval, cost in costs.items()))
    assert protected["by_interval"] == pytest.approx({1: 0} | costs, abs=1e-9)


@pytest.mark.parametrize("block", [1, 6])
def test_on_a_gpu_each_timed_step_pays_for_the_copy_of_the_one_before(block):
    now, is_copying = [0], [False]

    def step(number):
        now[0] += 1.3 if is_copying[0] else 1
        is_copying[0] = True

    def drain():
        now[0] += 5 * is_copying[0]
        is_copying[0] = False

    class Event(types.SimpleNamespace):
        def record(self):
            self.seconds = now[0]

        def elapsed_time(self, later):
            return 1000 * (later.seconds - self.seconds)

    arm, world = Arm("sdc", types.SimpleNamespace(turn=mock.MagicMock(), step=step)), Machine(0)
    arm.drain, world.device = drain, torch.device("cuda")
    with mock.patch.multiple(torch.cuda, Event=Event, synchronize=drain):
        laps = [seconds for round_ in range(2) for _, seconds in timing._turn(arm, round_, block, world)]
    assert laps == pytest.approx([1.3] * 2 * block)


def test_a_steady_drift_cancels():
    ran, control, protected = timed_rounds({1: 0.02}, drift=0.01, rounds=10)
    assert control["share"] == pytest.approx(0, abs=1e-9)
    assert protected["share"] * ran.plain_seconds() == pytest.approx(0.02)


def test_the_rounds_end_at_their_margin_or_their_time():
    assert timed_rounds({1: 0.02}, within=0.001)[0].rounds == 16
    assert timed_rounds({1: 0.02}, drift=1e-4, seconds=100)[0].rounds == 34


def test_steps_count_up_once_every_kind_is_sampled():
    steps = StepNumbers([0, 1, 7, 50])
    numbers = [steps.following(), steps.busiest(), *map(steps.sample, range(300))]
    assert numbers[:2] == [1, 350]
    assert numbers == sorted(set(numbers))
    assert {later - earlier for earlier, later in itertools.pairwise(numbers[14:])} == {1}
    assert steps.due[50] == 1 + sum(number % 50 == 0 for number in numbers)


def test_the_margin_holds_the_truth_19_times_in_20():
    noise = random.Random(0)
    costs = {1: 0.01, 10: 0.2}
    held = 0
    for _ in range(400):
        steps = StepNumbers(costs)
        samples = []
        for round_ in range(12):
            # The steps of a round share its error, as they share its plain steps.
            shared = noise.gauss(0, 0.03)
            for step in (steps.sample(round_) for _ in range(3)):
                samples.append(Sample(round_, step, cost_of(step, costs) + shared + noise.gauss(0, 0.03), 1))
        found = estimate(samples, steps.intervals)
        held += abs(found.share - 0.03) <= found.margin
    assert 0.92 <= held / 400 <= 0.98
    assert [student_quantile(n) for n in (2, 5, 30)] == pytest.approx([4.303, 2.571, 2.042], rel=0.01)


def test_time_belongs_to_the_innermost_section():
    now = [0]

    def work(seconds, inner=lambda: None):
        now[0] += seconds
        inner()

    class Context:
        def __enter__(self):
            work(100)

        def __exit__(self, *_):
            work(200)

    parts = timing.Sections(CPU)
    with mock.patch.object(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[0])):
        parts.timed("unrecorded", work)(1000)
        with parts.recording() as seconds:
            parts.timed("outer", work)(1, lambda: parts.timed("inner", work)(2))
            with parts.timed("context", Context)():
                work(4)
    assert seconds == {"outer": 1, "inner": 2, "context": 300, "rest": 4}


def test_the_meter_counts_storage_once_and_until_it_is_freed():
    old = torch.zeros(1000)
    with TensorMeter(CPU).measuring() as use:
        kept = torch.zeros(100)[:1].view(1, 1)
        old[1:].add_(1)
        torch.zeros(500)
    assert (use.kept, use.peak) == (kept.untyped_storage().nbytes(), 2400)


def test_suites_have_the_stated_shapes():
    shape = suites.TrialShape()
    budget = suites.SUITES["budget"](shape)
    short, large = suites.SUITES["growth"](shape)
    assert len({trial.shape for trial in budget}) == 3
    assert [arm.settings["budget"] for arm in budget[0].arms] == [1, 2, 5, 10]
    assert 10 <= large.shape.parameters / short.shape.parameters < 11
    # As Megatron counts them.
    assert suites.TrialShape(layers=8).parameters == 1_733_888
    words = command.megatron_flags(shape, "fp32", 8, ["--tensor-model-parallel-size=2"])
    assert words[words.index("--global-batch-size") + 1] == str(8 * 8 * 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--suite defualts", "did you mean defaults?"),
        ("aws", "chosen with --suite"),
        ("--layers 0", "'0' is not a whole number from 1 up"),
        ("--seconds nan", "'nan' is not a number"),
        ("--hidden 130", "--heads 4 does not divide --hidden 130"),
        ("--rounds 0 --suite growth", "measures only the breakdown"),
        ("--json /nowhere/figures.json", "--json: cannot write"),
        ("--dir /proc/nowhere", "--dir: cannot write"),
        ("-- --hidden-size=64", "use --hidden"),
        ("-- --sdc-inject rank=0", "healthy steps"),
        ("-- --sdc-budget 0", "--sdc-budget must be a percentage"),
        ("--ranks 3 -- --tensor-model-parallel-size 2", "does not divide --ranks 3"),
    ],
)
def test_bad_options_are_named(options, cause, capsys):
    if "--sdc-budget" in options:
        code, said = run_command([sys.executable, "-m", "megatron_sdc", "bench", *options.split()])
    else:
        with pytest.raises(SystemExit) as ended:
            cli.main(["bench", *options.split()])
        code, said = ended.value.code, capsys.readouterr().err
    assert code == 2
    assert cause in said.splitlines()[-1]


def test_docs_name_every_option_and_suite():
    page, parser = (ROOT / "docs" / "experiments.md").read_text(), mock.Mock()
    command.add_arguments(parser)
    options = {call.args[0] for call in parser.add_argument.call_args_list} - {"extra"}
    assert options | set(suites.SUITES) <= set(re.findall(r"`([a-z-]+)", page))
