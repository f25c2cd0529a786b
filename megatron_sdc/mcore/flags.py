"""The `--sdc` flags, in Megatron's own parser."""

import argparse
import os
from collections.abc import Callable
from typing import Any, NoReturn

from megatron.training import arguments

from megatron_sdc.config import FLAGS, Flag, SDCConfig, flag_of
from megatron_sdc.errors import SDCError, exit_with, suggest
from megatron_sdc.mcore.patch import patch_permanently


def add_to_megatron() -> None:
    """Makes every parser that Megatron builds from now on take the flags, and validate them."""
    add_megatron_arguments = arguments.add_megatron_arguments

    def with_sdc_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser = add_megatron_arguments(parser)
        group = parser.add_argument_group("silent data corruption (megatron_sdc)")
        for name, flag in FLAGS.items():
            group.add_argument(flag_of(name), **_argparse_options(flag))
        patch_permanently(parser, error=_in_one_line(parser.error), parse_known_args=_validating(parser))
        return parser

    patch_permanently(arguments, add_megatron_arguments=with_sdc_flags)


def config_from(args: argparse.Namespace) -> SDCConfig:
    """Returns the config that the parsed flags stand for. Raises SDCError for a bad value."""
    given = {"enabled": False, **_given(args)}
    if "checks" in given:
        names = [name.strip() for name in given["checks"].split(",") if name.strip()]
        given["checks"] = None if names == ["all"] else names
    return SDCConfig(**given)


def idle_flags(args: argparse.Namespace) -> list[str]:
    """Returns the flags that were given but do nothing, because `--sdc` was not."""
    given = _given(args)
    if "enabled" in given:
        return []
    in_use = ("inject", "dir") if "inject" in given else ()
    return [flag_of(name) for name in given if name not in in_use]


def _argparse_options(flag: Flag) -> dict[str, Any]:
    # Megatron pickles its arguments into checkpoints, which must load without this package: plain types only.
    # Defaults and choices are left to SDCConfig, so that a flag which is not given stays None or False.
    text = flag.help.replace("%", "%%")
    if isinstance(flag.default, bool):
        return {"action": "store_true", "help": text}
    if flag.default:
        text += f" Default: {flag.default}."
    action = "append" if isinstance(flag.default, tuple) else "store"
    return {"action": action, "type": flag.parse, "metavar": flag.usage, "help": text}


def _given(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the values of the flags that were given, by the names of their fields."""
    values = {name: getattr(args, flag_of(name)[2:].replace("-", "_"), None) for name in FLAGS}
    return {name: value for name, value in values.items() if value is not None and value is not False}


def _in_one_line(error: Callable[[str], NoReturn]) -> Callable[[str], NoReturn]:
    """Wraps a parser's `error`, which would bury the cause under a thousand lines of usage on every rank."""

    def report(message: str) -> NoReturn:
        if message.startswith("argument --sdc"):
            exit_with(message)
        error(message)

    return report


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
            raise SDCError(f"unknown flag {flag}; {suggest(flag, map(flag_of, FLAGS))}")
    config = config_from(args)
    if config.enabled:
        _validate_protection(args, config)
    if config.inject:
        _validate_faults(args, config)


def _validate_protection(args: argparse.Namespace, config: SDCConfig) -> None:
    from megatron_sdc.mcore.features import check_options

    check_options(args)
    if config.deterministic:
        for name in ("cross_entropy_loss_fusion", "tp_comm_overlap"):
            if getattr(args, name):
                raise SDCError(f"--sdc-deterministic excludes --{name.replace('_', '-')}")
        # Megatron applies this while it validates, before cuBLAS, NCCL and Transformer Engine start.
        args.deterministic_mode = True


def _validate_faults(args: argparse.Namespace, config: SDCConfig) -> None:
    from megatron_sdc.lab.faults.spec import bad_spec, parse_fault

    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    for fault in map(parse_fault, config.inject):
        if args.yaml_cfg:
            raise bad_spec(fault.spec, "Megatron drops this flag when --yaml-cfg is given")
        if fault.rank >= world_size:
            raise bad_spec(fault.spec, f"the job has ranks 0 to {world_size - 1}")
