"""`megatron-sdc pause DIR`: creates or removes the file that pauses a running job's checks."""

import argparse
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.events import run_folder
from megatron_sdc.formats.status import PAUSE_FILE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the job's --sdc-dir")
    parser.add_argument("--end", action="store_true", help="let the checks go on")


def main(options: argparse.Namespace) -> int:
    pause_file = run_folder(options.dir) / PAUSE_FILE
    try:
        if options.end:
            pause_file.unlink(missing_ok=True)
        else:
            pause_file.touch()
    except OSError as error:
        raise SDCError(f"cannot change {str(pause_file)!r}: {error.strerror}") from error
    paused = "All checks pause from the job's next step, and stay paused across restarts. --end undoes this."
    print("The checks go on from the job's next step." if options.end else paused)
    return 0
