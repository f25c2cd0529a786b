"""Adds our callbacks beside a script's own, without the script passing them."""

from typing import Any

from megatron.training import get_args

from megatron_sdc.core.reporter import say
from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.lab.faults.callback import InjectionCallback
from megatron_sdc.mcore.compat import events, state
from megatron_sdc.mcore.flags import config_from, idle_flags
from megatron_sdc.mcore.hooks import sdc_folder
from megatron_sdc.mcore.trainers.megatron_lm import ProtectionCallback


def add_to_megatron() -> None:
    events.for_each_run(_attach)


def _attach(manager: Any) -> None:
    args = get_args()
    config = config_from(args)
    if args.rank == 0 and idle_flags(args):
        say(f"NOT PROTECTED: --sdc is not given, so {', '.join(idle_flags(args))} can have no effect.")
    if config.inject:
        try:
            manager.add(InjectionCallback(config.inject, sdc_folder(config, args.save), state.steps_done))
        except SDCError as error:
            exit_with(error)
    if config.enabled:
        manager.add(ProtectionCallback(config))
