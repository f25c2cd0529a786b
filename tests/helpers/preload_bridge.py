"""What the fork server for Megatron-Bridge does once. Bridge imports only in CPU mode."""

import gc
import importlib

import helpers.preload_engine  # noqa: F401
from megatron_sdc.lab.cpu import mode as cpu_mode

cpu_mode.enable()
for name in ("models.gpt_provider", "training.gpt_step", "training.pretrain"):
    importlib.import_module(f"megatron.bridge.{name}")
gc.freeze()
