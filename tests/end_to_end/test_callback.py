"""`SDCCallback` in Megatron-LM's own `pretrain(callbacks=...)`, with no `install()` and no flags."""

import pytest

from helpers.jobs import SHARDED
from megatron_sdc import SDCCallback, SDCError

pytestmark = pytest.mark.slow

SCRIPT = """
import train
from megatron_sdc import SDCCallback, SDCConfig
train.adapt_to_flags()
train.train_gpt.main([train.History(), {}])
"""


@pytest.fixture
def run(train, tmp_path):
    def with_callbacks(callbacks, flags="", **options):
        (script := tmp_path / "script.py").write_text(SCRIPT.format(callbacks))
        return train(f"{SHARDED} {flags}", script=script, **{"with_plugin": False} | options)

    return with_callbacks


def callback(*faults, **fields):
    return f"SDCCallback(SDCConfig(dir='sdc', microbatch_audit_interval=1, inject={faults}, **{fields}))"


def test_a_one_off_is_repaired(run, clean):
    job = run(callback("rank=1,layer=1,step=3,call=2,pattern=scale:1000"))
    assert job.first_strikes == [(1, 3)]
    assert job.outcomes == [(3, "transient", [1], "recompute")]
    assert job.checks["microbatch_audit"] >= 6
    job.assert_same_as(clean(SHARDED), 6)


def test_a_permanent_fault_stops_the_job_and_it_resumes_clean(run, clean):
    saving = "--save saved --load saved --save-interval 2"
    stopped = run(callback("rank=2,step=4,mode=permanent,pattern=scale:4"), saving)
    assert stopped.first_strikes == [(2, 4)]
    assert stopped.outcomes == [(4, "hardware", [2], "stop")]
    stopped.assert_stopped_at(4)
    resumed = run(callback(), saving)
    assert min(resumed.history) > 1
    resumed.assert_same_as(clean(SHARDED), 6)


def test_switched_off_it_does_nothing(run, clean, tmp_path):
    run(callback(enabled=False)).assert_same_as(clean(SHARDED), 6)
    assert not (tmp_path / "sdc").exists()


def test_a_run_is_protected_only_once(run):
    run(callback(), "--sdc", with_plugin=True, ranks=1).assert_refused("leave one of them out")
    run(f"{callback()}, {callback()}", ranks=1).assert_refused("two SDCCallbacks")


def test_it_takes_only_a_config():
    with pytest.raises(SDCError, match="must be an SDCConfig, not dict"):
        SDCCallback({"budget": 2})
