"""The `--sdc` flags, in Megatron's own parser."""

import argparse
import dataclasses
import os
from collections.abc import Callable
from typing import Any, NoReturn

from megatron.training import arguments

from megatron_sdc.config import CHECK_NAMES, CHOICES, METAVARS, SDCConfig, flag_of
from megatron_sdc.errors import SDCError, exit_with, suggest
from megatron_sdc.lab.faults.spec import bad_spec, parse_fault
from megatron_sdc.mcore.features import check_options

_BY_BUDGET = "0 is off. Default: from --sdc-budget."

# Megatron pickles its arguments into checkpoints, which must load without this package: plain types only.
_OPTIONS: dict[str, dict[str, Any]] = {
    "enabled": {"action": "store_true", "help": "Check training for silent data corruption."},
    "dir": {"help": "For events.jsonl and verdict.json. Default: sdc in --save, else in ."},
    "mode": {"help": "Recompute, repair and stop (default), or only report."},
    "budget": {"type": float, "help": "Step time to spend on checks. Default: 2."},
    "layer_audit_interval": {"type": int, "help": f"Replay one layer on a peer every N steps. {_BY_BUDGET}"},
    "microbatch_audit_interval": {"type": int, "help": f"Replay a microbatch every N steps. {_BY_BUDGET}"},
    "shard_audit_interval": {
        "type": int,
        "help": "Run a layer's linears on a neighbour every N steps. 0 is off. "
        "Default: with the layer audit, if there are under three replicas.",
    },
    "weight_check_interval": {"type": int, "help": f"Compare replicas' weights every N steps. {_BY_BUDGET}"},
    "checks": {"help": f"Any of {', '.join(CHECK_NAMES)}. Default: all."},
    "deterministic": {"action": "store_true", "help": "Use deterministic kernels. This changes numerics."},
    "inject": {
        "action": "append",
        "help": "Corrupt training on purpose, with or without --sdc; may be repeated. "
        "Example: rank=1,layer=0,phase=forward,step=20,mode=once,pattern=nan",
    },
    "snapshot": {
        "help": "Where to keep the copy that undoes an update. Default: host.",
    },
    "on_reproducible": {
        "help": "For a spike that every device repeats. Default: apply.",
    },
    "update_rule": {
        "help": "The update guard's rule. Default: scale-free.",
    },
    "ledger": {"help": "For devices' strikes across jobs. Default: ledger in --sdc-dir."},
    "on_quarantined": {
        "help": "For a start on a device that the ledger has in quarantine. Default: stop.",
    },
    "evidence": {"action": "store_true", "help": "Save disputed work for megatron-sdc diagnose."},
}


def _given(args: argparse.Namespace) -> dict[str, Any]:
    values = {field: getattr(args, flag_of(field)[2:].replace("-", "_"), None) for field in _OPTIONS}
    return {field: value for field, value in values.items() if value is not None and value is not False}


def config_from(args: argparse.Namespace) -> SDCConfig:
    given = {"enabled": False, **_given(args)}
    if "checks" in given:
        names = [name.strip() for name in given["checks"].split(",") if name.strip()]
        given["checks"] = None if names == ["all"] else names
    return SDCConfig(**given)


def idle_flags(args: argparse.Namespace) -> list[str]:
    """The flags that were given but do nothing, because `--sdc` was not."""
    given = _given(args)
    in_use = ("inject", "dir") if "inject" in given else ()
    return [] if "enabled" in given else [flag_of(field) for field in given if field not in in_use]


def add_to_megatron() -> None:
    add_megatron_arguments = arguments.add_megatron_arguments

    def with_sdc_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser = add_megatron_arguments(parser)
        group = parser.add_argument_group("silent data corruption (megatron_sdc)")
        for field in dataclasses.fields(SDCConfig):
            value = "|".join(CHOICES.get(field.name, ())) or METAVARS.get(field.name)
            named: dict[str, Any] = {"metavar": value} if value else {}
            group.add_argument(flag_of(field.name), **named, **_OPTIONS[field.name])
        vars(parser).update(error=_in_one_line(parser.error), parse_known_args=_validating(parser))
        return parser

    arguments.add_megatron_arguments = with_sdc_flags


def _in_one_line(error: Callable[[str], NoReturn]) -> Callable[[str], NoReturn]:
    """argparse would bury the cause under a thousand lines of usage from every rank."""
    return lambda message: exit_with(message) if message.startswith("argument --sdc") else error(message)


def _validating(parser: argparse.ArgumentParser) -> Callable[..., tuple[argparse.Namespace, list[str]]]:
    parse_known_args = parser.parse_known_args

    def parse_and_validate(*args: Any, **kwargs: Any) -> tuple[argparse.Namespace, list[str]]:
        parsed, unknown = parse_known_args(*args, **kwargs)
        try:
            _validate(parsed, unknown)
        except SDCError as error:
            exit_with(error)
        return parsed, unknown

    return parse_and_validate


def _validate(args: argparse.Namespace, unknown: list[str]) -> None:
    for argument in unknown:
        if argument.startswith("--sdc"):
            flag = argument.partition("=")[0]
            raise SDCError(f"unknown flag {flag}; {suggest(flag, map(flag_of, _OPTIONS))}")
    config = config_from(args)
    if config.enabled:
        check_options(args)
    if config.enabled and config.deterministic:
        for name in ("cross_entropy_loss_fusion", "tp_comm_overlap"):
            if getattr(args, name):
                raise SDCError(f"--sdc-deterministic excludes --{name.replace('_', '-')}")
        # Megatron applies this while it validates, before cuBLAS, NCCL and Transformer Engine start.
        args.deterministic_mode = True
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    for fault in map(parse_fault, config.inject):
        if args.yaml_cfg:
            raise bad_spec(fault.spec, "Megatron drops this flag when --yaml-cfg is given")
        if fault.rank >= world_size:
            raise bad_spec(fault.spec, f"the job has ranks 0 to {world_size - 1}")
