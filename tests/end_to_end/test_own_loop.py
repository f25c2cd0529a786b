"""`SDCLoop`, through the example of a loop on megatron-core alone."""

import re

import pytest

from helpers import ROOT, jobs

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "own_loop.py"


PRELUDE = f"""
import runpy, torch
from megatron_sdc import *
globals().update({{n: v for n, v in runpy.run_path({str(EXAMPLE)!r}).items() if n[0] != "_"}})
model, optimizer = build()
def arguments(step):
    sizes = dict(num_microbatches=MICROBATCHES, seq_length=SEQUENCE, micro_batch_size=MICRO_BATCH)
    return dict(forward_step_func=forward_step, data_iterator=batches(step), model=[model], **sizes)
def finish():
    weights = torch.cat([weight.detach().float().flatten() for weight in model.parameters()])
    print("final weights: sha256", hashlib.sha256(weights.numpy()).hexdigest())
schedule = get_forward_backward_func()
"""


PLAIN_STEP = """
def plain(step):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    schedule(**arguments(step))
    optimizer.step()
"""


def example(folder, *faults):
    words = ["--save", ".", *(word for fault in faults for word in ("--inject", fault))]
    return jobs.launch(folder, words, script=EXAMPLE, only_flags=True, with_plugin=False)


def own(folder, text, ranks=3):
    folder.mkdir(exist_ok=True)
    (script := folder / "script.py").write_text(PRELUDE + PLAIN_STEP + text)
    job = jobs.launch(folder, [], script=script, ranks=ranks, only_flags=True, with_plugin=False)
    job.assert_exit(0)
    return job


def weights(job):
    job.assert_exit(0)
    return re.findall(r"final weights: sha256 (\w+)", job.log)[0]


@pytest.fixture(scope="module")
def unprotected(tmp_path_factory):
    return weights(own(tmp_path_factory.mktemp("plain"), "for step in range(1, 9): plain(step)\nfinish()"))


def test_a_healthy_run_is_checked_and_unchanged(tmp_path, unprotected):
    job = example(tmp_path)
    assert weights(job) == unprotected
    assert job.incidents == []
    assert (job.checks["gradient"], job.checks["layer_audit"]) == (8, 1)
    assert not job.events("start")[0]["saves_on_request"]


def test_a_one_off_is_repaired(tmp_path, unprotected):
    job = example(tmp_path, "rank=1,step=3,pattern=nan")
    assert job.first_strikes == [(1, 3)]
    assert job.outcomes == [(3, "transient", [1], "recompute")]
    assert weights(job) == unprotected


def test_a_permanent_fault_stops_every_rank_and_the_run_resumes(tmp_path, unprotected):
    job = example(tmp_path, "rank=2,step=6,mode=permanent,pattern=nan")
    assert job.first_strikes == [(2, 6)]
    assert job.outcomes == [(6, "hardware", [2], "stop")]
    job.assert_exit(86)
    assert "Traceback" not in job.log
    resumed = example(tmp_path)
    assert resumed.events("start")[-1]["step"] == 5
    assert weights(resumed) == unprotected


def test_replicas_with_sequences_of_other_lengths_replay_each_others_steps(tmp_path):
    text = """
def own_length(data, model, seq_length):
    text = next(data)["text"]
    assert text.shape[1] == seq_length + 1
    print("ran length", seq_length)
    losses = model(text[:, :-1], torch.arange(seq_length).expand(MICRO_BATCH, -1), None, labels=text[:, 1:])
    return losses, lambda losses: (losses.mean(), {})

length = told = SEQUENCE - 8 * dist.get_rank()
def noting(**given):
    global told
    told = given["seq_length"]
    try:
        return schedule(**given)
    finally:
        told = length

config = SDCConfig(checks=["gradient"], inject=["rank=2,step=3,mode=permanent,pattern=nan"])
try:
    with SDCLoop(config, model, optimizer) as loop:
        for step in range(1, 5):
            data = ({"text": batch["text"][:, : length + 1]} for batch in batches(step))
            own = dict(forward_step_func=lambda *given: own_length(*given, told), seq_length=length)
            loop.step(noting, **arguments(step) | own | {"data_iterator": data})
except SystemExit as stop:
    assert stop.code == 86
"""
    job = own(tmp_path, text)
    assert job.outcomes == [(3, "hardware", [2], "stop")]
    assert set(re.findall(r"ran length (\d+)", job.logs[0])) == {"16", "24", "32"}


def test_a_damaged_weight_is_repaired_before_a_save(tmp_path, unprotected):
    job = own(
        tmp_path,
        """
with SDCLoop(SDCConfig(), model, optimizer) as loop:
    for step in range(1, 9):
        loop.step(schedule, **arguments(step))
    if dist.get_rank() == 0:
        next(model.parameters()).data.view(torch.int16)[0, 0] ^= 1
    loop.check_before_save()
finish()
""",
    )
    assert job.outcomes == [(8, "transient", [0], "repair")]
    assert weights(job) == unprotected


def test_a_change_that_is_announced_is_kept_and_raises_no_alarm(tmp_path):
    text = """
def change():
    for weight in model.parameters():
        weight.data.mul_(0.5)
    optimizer.reload_model_params()
"""
    plain = own(tmp_path / "plain", text + "plain(1); change(); plain(2); finish()")
    text += """
with SDCLoop(SDCConfig(), model, optimizer) as loop:
    loop.step(schedule, **arguments(1))
    with loop.changing_state():
        change()
    loop.step(schedule, **arguments(2))
finish()
"""
    job = own(tmp_path / "protected", text)
    assert weights(job) == weights(plain)
    assert [event["kind"] for event in job.events()] == ["start", "summary"]


def test_mistakes_are_named(tmp_path):
    calls = {
        "SDCLoop(None, model, optimizer)": "must be an SDCConfig",
        "SDCLoop(SDCConfig(), model.module, optimizer)": "DistributedDataParallel",
        "SDCLoop(SDCConfig(), model, torch.optim.SGD(model.parameters()))": "not SGD",
        "SDCLoop(SDCConfig(), model, optimizer, steps_done=-1)": "not -1",
        "SDCLoop(SDCConfig(update_rule='published'), model, optimizer)": "warm-up",
        "loop.step(schedule, data_iterator=None)": "needs forward_step_func=",
        "loop.step(schedule, **arguments(1), forward_only=True)": "call the schedule itself",
        "model.config.finalize_model_grads_func = None; loop.step(schedule, **arguments(1))": "be reduced",
        "loop.close(); loop.step(schedule)": "is closed",
    }
    text = f"""
loop = SDCLoop(SDCConfig(), model, optimizer)
for call in {list(calls)}:
    try:
        exec(call)
    except SDCError as error:
        print("refused:", error)
"""
    said = re.findall(r"refused: (.*)", own(tmp_path, text, ranks=1).log)
    assert [cause in line for cause, line in zip(calls.values(), said, strict=True)] == [True] * len(calls)
