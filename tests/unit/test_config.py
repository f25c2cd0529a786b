"""`SDCConfig` holds plain values, and names the flag of a bad one."""

import dataclasses
import sys

import pytest

from helpers.processes import run_command
from megatron_sdc import SDCConfig, SDCError
from megatron_sdc.config import flag_of


@pytest.mark.parametrize(
    "fields",
    [
        {"budget": 0},
        {"budget": float("nan")},
        {"budget": 101},
        {"budget": "2"},
        {"layer_audit_interval": 1.5},
        {"shard_audit_interval": True},
        {"dir": ""},
        {"dir": "s3://bucket/run"},
        {"checks": []},
        {"checks": "weights"},
        {"inject": "rank=1,pattern=nan"},
        {"enabled": "no"},
    ],
    ids=str,
)
def test_bad_config_names_its_flag(fields):
    with pytest.raises(SDCError, match=f"^{flag_of(*fields)} must be"):
        SDCConfig(**fields)


def test_config_is_frozen_and_holds_plain_values(tmp_path):
    config = SDCConfig(dir=tmp_path, checks=["weights"])
    assert (config.dir, config.checks) == (str(tmp_path), ("weights",))
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.budget = 5


def test_importing_the_package_imports_no_torch():
    code = "import sys, megatron_sdc.cli; sys.exit('torch' in sys.modules or 'megatron' in sys.modules)"
    assert run_command([sys.executable, "-c", code]) == (0, "")
