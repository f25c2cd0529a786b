"""The flags that both commands take."""

import argparse
from pathlib import Path

from megatron_sdc.errors import SDCError


def _folder(text: str) -> Path:
    if not text.strip() or "://" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not the path of a folder")
    return Path(text).expanduser().absolute()


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dir", type=_folder, required=True, metavar="SDC_DIR", help="the job's --sdc-dir")
    parser.add_argument("--ledger", type=_folder, metavar="DIR", help="quarantine a wrong device here")
    parser.add_argument("--cpu", action="store_true", help="run on CPU, over gloo")


def require_ledger(folder: Path | None) -> None:
    """Before the work, so that a mistyped path does not cost the quarantine."""
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SDCError(f"--ledger: cannot write to {str(folder)!r}: {error.strerror}") from error
