"""A release of Megatron that was not tested is probed, and then run or refused."""

import pytest

from helpers.jobs import PLAIN

pytestmark = pytest.mark.slow

SCRIPT = """
import megatron.core.package_info as info, megatron_sdc
from megatron.core.distributed import DistributedDataParallel
from megatron.training import training
info.VERSION, info.__version__ = (0, 99, 0, ''), '0.99.0'
{}
megatron_sdc.install()
import train
train.adapt_to_flags()
train.train_gpt.main([train.History()])
"""


def newer(train, tmp_path, change, flags="--sdc"):
    (script := tmp_path / "newer.py").write_text(SCRIPT.format(change))
    return train(f"{PLAIN} {flags}", script=script, with_plugin=False)


def test_an_unknown_release_that_has_what_we_need_runs_with_a_notice(train, clean, tmp_path):
    job = newer(train, tmp_path, "")
    job.assert_same_as(clean(PLAIN), 6)
    assert job.checks["gradient"] == 6
    (notice,) = job.notices
    assert "megatron-core 0.99.0 is not a tested release" in notice


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("del training.load_checkpoint", "it has no megatron.training.training.load_checkpoint"),
        (
            "DistributedDataParallel.start_param_sync = lambda self: None",
            "start_param_sync takes no force_sync",
        ),
    ],
)
def test_one_that_lacks_something_is_refused_with_the_reason(train, tmp_path, change, cause):
    newer(train, tmp_path, change).assert_refused(cause)
