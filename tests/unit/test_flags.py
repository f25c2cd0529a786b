"""The `--sdc` flags, in Megatron's own parser."""

import argparse
import dataclasses
import re

import pytest
from megatron.training import arguments

from helpers import jobs
from megatron_sdc import SDCConfig
from megatron_sdc.config import FLAGS, flag_of
from megatron_sdc.mcore import flags
from megatron_sdc.mcore.patch import patched


@pytest.fixture(scope="module")
def parser():
    with patched(arguments, add_megatron_arguments=arguments.add_megatron_arguments):
        flags.add_to_megatron()
        return arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))


@pytest.fixture
def parse(parser, monkeypatch):
    """Returns a function that parses the flags of a job of two ranks."""
    monkeypatch.setenv("WORLD_SIZE", "2")
    return lambda words: parser.parse_args(jobs.arguments(f"{jobs.PLAIN} --sdc {words}", 6, [], 2))


def test_good_flags_become_the_config(parse):
    config = flags.config_from(parse("--sdc-budget 5 --sdc-checks gradient,weights"))
    assert config == SDCConfig(budget=5, checks=["gradient", "weights"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--sdc-layer-audit-intervall 3", "did you mean --sdc-layer-audit-interval?"),
        ("--sdc-budget lots", "--sdc-budget: invalid float value: 'lots'"),
        ("--sdc-budget", "--sdc-budget: expected one argument"),
        ("--sdc-mode observ", "--sdc-mode must be protect or observe, not 'observ'"),
        ("--sdc-snapshot disk", "--sdc-snapshot must be auto, host, device or off, not 'disk'"),
        (
            "--sdc-snapshot-interval 0",
            "--sdc-snapshot-interval must be a whole number of steps from 1, not 0",
        ),
        ("--sdc-snapshot-interval 2 --sdc-snapshot off", "has no effect with --sdc-snapshot off"),
        (
            "--sdc-snapshot-interval 2 --sdc-update-rule published",
            "must be 1 for --sdc-update-rule published",
        ),
        ("--sdc-snapshot off --sdc-update-rule published", "so it needs --sdc-snapshot"),
        ("--sdc-inject rank=1,phase=optimizer,layer=1,pattern=nan", "phase=optimizer has no layer"),
        ("--sdc-weight-check-interval -1", "--sdc-weight-check-interval must be a whole number"),
        ("--sdc-checks gradient,weigths", "did you mean weights?"),
        ("--sdc-inject rank=1,patern=nan", "unknown key 'patern'; did you mean pattern?"),
        ("--sdc-inject rank=2,pattern=nan", "the job has ranks 0 to 1"),
        ("--sdc-deterministic --cross-entropy-loss-fusion", "excludes --cross-entropy-loss-fusion"),
        ("--use-torch-fsdp2", "--use-torch-fsdp2: the checks need Megatron's own"),
        ("--yaml-cfg run.yaml", "--yaml-cfg run.yaml: Megatron then drops the --sdc flags"),
    ],
)
def test_a_bad_flag_is_refused_in_one_line(parse, capsys, words, cause):
    with pytest.raises(SystemExit, match=r"^2$"):
        parse(words)
    (line,) = "".join(capsys.readouterr()).splitlines()
    assert line.startswith("megatron_sdc: error: ")
    assert cause in line


def test_help_lists_a_flag_for_every_field(parse, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        parse("--help")
    section = capsys.readouterr().out.partition("silent data corruption (megatron_sdc):")[2]
    assert re.findall(r"^  (--sdc\S*)", section, re.M) == [
        flag_of(f.name) for f in dataclasses.fields(SDCConfig)
    ]


def test_help_takes_each_text_from_the_config(parser):
    helps = {action.option_strings[0]: action.help for action in parser._actions if action.option_strings}
    assert all(helps[flag_of(name)].startswith(flag.help) for name, flag in FLAGS.items())
    assert helps["--sdc-snapshot"].endswith("Default: auto.")
