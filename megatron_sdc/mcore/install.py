"""The only code that knows Megatron's internals."""

import functools
import sys

from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.mcore.compat import check_megatron


@functools.cache
def install() -> None:
    try:
        check_megatron()
    except SDCError as error:
        if any(argument.startswith("--sdc") for argument in sys.argv[1:]):
            exit_with(error)
        # A patched script must keep working on any Megatron for those who do not ask for protection.
        return
    from megatron_sdc.mcore import callbacks, flags

    flags.add_to_megatron()
    callbacks.add_to_megatron()
