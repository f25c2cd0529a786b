"""What `preload` does, for ranks that run Transformer Engine, which must be loaded before Megatron."""

import importlib

from megatron_sdc.lab.cpu import engine

engine.load()
importlib.import_module("megatron_sdc.lab.cpu.preload")
