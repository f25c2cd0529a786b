"""What the fork server for jobs on Transformer Engine does once."""

import importlib
import sys

# Core 0.21 looks for Muon's library under a layout that the library's latest release lacks.
sys.modules["emerging_optimizers.legacy_soap"] = importlib.import_module("emerging_optimizers.soap")

for name in ("megatron_sdc.lab.cpu.preload_engine", "helpers.preload"):
    importlib.import_module(name)
