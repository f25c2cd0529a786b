"""The error that users can cause, and the exit codes."""

import difflib
import sys
from collections.abc import Iterable
from typing import NoReturn

EXIT_BAD_SETUP = 2
EXIT_INTERRUPTED = 75
# Megatron and its launcher give 16, 17 and 93 meanings of their own.
EXIT_STOPPED = 86


class SDCError(ValueError):
    """A mistake in the set-up. The message is one line that names the cause."""


class SDCStop(SystemExit):
    """Training must stop; verdict.json says why. Left uncaught, it ends the process with the stop code."""

    def __init__(self) -> None:
        super().__init__(EXIT_STOPPED)


def exit_with(error: SDCError | str) -> NoReturn:
    """Prints the error as one line, and ends the process with `EXIT_BAD_SETUP`."""
    # A single write keeps the lines of several ranks from mixing.
    sys.stderr.write(f"megatron_sdc: error: {' '.join(str(error).splitlines())}\n")
    sys.stderr.flush()
    raise SystemExit(EXIT_BAD_SETUP)


def suggest(given: str, choices: Iterable[str]) -> str:
    """Returns the end of a message about an unknown name: the likeliest choice, or else all choices."""
    names = list(choices)
    close = difflib.get_close_matches(given, names, n=1, cutoff=0.65)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(names)}"
