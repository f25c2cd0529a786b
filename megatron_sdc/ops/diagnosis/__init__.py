"""Tests of devices outside training: `preflight` before a job, and `diagnose` on the evidence of an alarm.

In both, every device does the same work several times, `comparison` finds the runs that differ, `decision`
names the devices at fault, and `reporter` records that. In a training job, `save` writes the evidence.
"""

import argparse
from pathlib import Path


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dir", type=_folder, required=True, metavar="SDC_DIR", help="the job's --sdc-dir")
    parser.add_argument("--ledger", type=_folder, metavar="DIR", help="quarantine a wrong device here")
    parser.add_argument("--cpu", action="store_true", help="run on CPU, over gloo")


def _folder(text: str) -> Path:
    if not text.strip() or "://" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not the path of a folder")
    return Path(text).expanduser().absolute()
