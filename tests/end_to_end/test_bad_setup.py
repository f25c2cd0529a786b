"""Mistakes end the job before it trains, with one line on every rank."""

import pytest

from helpers.jobs import PLAIN


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        # The parser's other refusals are in unit/test_flags.py.
        ("--sdc-layer-audit-intervall 3", "did you mean --sdc-layer-audit-interval?"),
        ("--sdc-budget lots", "--sdc-budget: invalid float value: 'lots'"),
        ("--sdc-inject rank=1,layer=2,pattern=nan", "the model has layers 0 to 1"),
        ("--sdc-inject rank=1,module=mlp.fc1,pattern=nan", "did you mean mlp.linear_fc1?"),
        ("--sdc-inject rank=1,pattern=bits:0x10000", "0x10000 does not fit in 16-bit values"),
        ("--sdc-dir /proc/nowhere", "--sdc-dir: cannot write to '/proc/nowhere'"),
        ("--sdc-dir ~nobody-at-all/sdc", "--sdc-dir: cannot find '~nobody-at-all/sdc'"),
        ("--sdc-dir log-0.txt", "log-0.txt': File exists"),
        ("--sdc-layer-audit-interval {rank}", "--sdc-layer-audit-interval differs between rank 0 and rank 1"),
        ("--distributed-backend nccl", "--cpu needs --distributed-backend gloo, not nccl"),
    ],
)
def test_a_bad_flag_ends_every_rank_with_its_cause(train, flags, cause):
    train(f"{PLAIN} --sdc {flags}", ranks=2).assert_refused(cause)


def test_a_snapshot_that_does_not_fit_is_refused(train):
    job = train(f"{PLAIN} --sdc --sdc-snapshot host --save saved", ranks=2, quirks="little_host_memory")
    job.assert_refused("the ranks on node0 need 4.1 MiB of host memory, and 1.0 MiB is free")


def test_by_default_a_host_with_little_memory_keeps_fewer_snapshots(train):
    flags = f"{PLAIN} --sdc --save saved --save-interval 9"
    job = train(flags, ranks=2, steps=1, quirks="host_memory_for_one_snapshot")
    job.assert_exit(0)
    assert "to undo an update; no rescue checkpoint: each rank would need 4.1 MiB of host memory" in job.log


def test_another_megatron_version_is_refused_only_with_sdc(train, tmp_path):
    script = tmp_path / "other.py"
    script.write_text(
        "import megatron.core.package_info as info, megatron_sdc\n"
        "info.VERSION, info.__version__ = (0, 18, 2, ''), '0.18.2'\n"
        "megatron_sdc.install()\n"
    )
    refused = train("--sdc", ranks=2, script=script, with_plugin=False)
    refused.assert_refused("megatron-core 0.18.2 is not supported; this release needs megatron-core 0.19")
    train("", ranks=1, script=script, with_plugin=False).assert_exit(0)
