"""`megatron-sdc preflight`: before training, all devices do the same seeded work and are compared."""

import argparse

from megatron_sdc.ops.diagnosis.options import add_shared_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)


def main(options: argparse.Namespace) -> int:
    from megatron_sdc.ops.diagnosis.devices import convened
    from megatron_sdc.ops.diagnosis.screening import screen

    with convened(on_cpu=options.cpu) as panel:
        return screen(panel, options.dir, options.ledger)
