"""`megatron-sdc diagnose`: candidates and references replay the evidence of an ambiguous alarm."""

import argparse
from pathlib import Path

from megatron_sdc.ops.diagnosis import add_shared_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "a folder in SDC_DIR/evidence, or one of its files. Default: the newest"
    parser.add_argument("bundle", nargs="?", type=Path, metavar="BUNDLE", help=what)
    add_shared_arguments(parser)


def main(options: argparse.Namespace) -> int:
    # These import torch, which --help and a mistyped flag should not wait for.
    from megatron_sdc.ops.diagnosis.devices import open_device_set
    from megatron_sdc.ops.diagnosis.replay import diagnose

    with open_device_set(on_cpu=options.cpu) as devices:
        return diagnose(devices, options.bundle, options.dir, options.ledger)
