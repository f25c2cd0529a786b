"""`install()`: adds the flags to Megatron-LM, and our callbacks to each run that gives them.

The imports are inside the functions, because Megatron may be missing and a run without the flags must not
load the checks.
"""

import functools
import importlib
import sys
from typing import Any

from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.mcore.compat import check_megatron
from megatron_sdc.mcore.patch import patch_permanently


@functools.cache
def install() -> None:
    has_flags = any(argument.startswith("--sdc") for argument in sys.argv[1:])
    try:
        check_megatron()
    except SDCError as error:
        if has_flags:
            exit_with(error)
        # A patched script must keep working on any Megatron for those who do not ask for protection.
        return
    from megatron_sdc.mcore import flags

    if has_flags:
        # This reads the signatures of Megatron's functions, which the script may go on to wrap.
        importlib.import_module("megatron_sdc.mcore.trainers.megatron_lm")
    flags.add_to_megatron()
    _watch_for_runs()


def _watch_for_runs() -> None:
    """Has `_add_callbacks` called as each run's set-up begins, without the script passing a callback."""
    from megatron.training import training

    from megatron_sdc.mcore.compat import events

    if not events.HAS_CALLBACKS:
        stand_in = events.stand_in()
        stand_in.register("on_setup_start", lambda context: _add_callbacks(stand_in))
        return
    # A script has imported `pretrain` by name before it calls install(), so that cannot be wrapped.
    # `pretrain` looks this function up when it is called.
    normalize_callbacks = training.normalize_callbacks

    def with_ours(callbacks: Any) -> Any:
        callback_manager = normalize_callbacks(callbacks)
        if not hasattr(callback_manager, "has_megatron_sdc"):
            callback_manager.has_megatron_sdc = True
            callback_manager.register("on_setup_start", lambda context: _add_callbacks(callback_manager))
        return callback_manager

    patch_permanently(training, normalize_callbacks=with_ours)


def _add_callbacks(callback_manager: Any) -> None:
    """Adds the callbacks that the flags ask for, after the script's own."""
    from megatron.training import get_args

    from megatron_sdc.mcore.flags import config_from, idle_flags

    args = get_args()
    config = config_from(args)
    if args.rank == 0 and (idle := idle_flags(args)):
        from megatron_sdc.core.reporter import say

        say(f"NOT PROTECTED: --sdc is not given, so {', '.join(idle)} can have no effect.")
    if not (config.enabled or config.inject):
        return
    from megatron_sdc.mcore.callbacks import make_callbacks
    from megatron_sdc.mcore.trainers.megatron_lm import MegatronLM, ProtectionCallback

    try:
        callbacks = make_callbacks(config, MegatronLM(), lambda: ProtectionCallback(config))
    except SDCError as error:
        exit_with(error)
    callback_manager.add(callbacks.in_order)
