"""What the fork server for jobs on Transformer Engine does once."""

import megatron_sdc.lab.cpu.preload_engine  # noqa: F401

# isort: split
import helpers.preload  # noqa: F401
