"""The imports and set-up that a fork server does once, so that no rank on CPU has to."""

import argparse
import atexit
import functools
import gc
import inspect
import warnings

from megatron_sdc.kernels import compiled
from megatron_sdc.lab.cpu import engine

if engine.would_be_imported():
    engine.load()
# Megatron warns of each GPU library that it lacks, which on CPU is no news.
with warnings.catch_warnings(action="ignore"):
    import megatron.training.models.gpt  # noqa: F401
    import torch._dynamo  # noqa: F401
    from megatron.training import arguments

# Megatron builds its help texts from its own source, which takes a fifth of the start-up time.
setattr(inspect, "getsource", functools.cache(inspect.getsource))  # noqa: B010
arguments.add_megatron_arguments(argparse.ArgumentParser())
compiled.load()
gc.freeze()
# A step makes thousands of short-lived objects, which need not be collected often.
gc.set_threshold(50_000)
# Triton would otherwise report its frozen objects as leaks.
atexit.register(gc.unfreeze)
