"""Runs a test in a process of its own, in CPU mode on the real Transformer Engine.

The engine must be imported before Megatron, and CPU mode changes torch, so pytest's process can have neither.
"""

import functools
import inspect
import multiprocessing
import runpy
import traceback

import pytest
import torch
import torch.distributed as dist

from helpers import processes


def on_engine(test):
    """Decorates a test whose arguments can be pickled. It imports the engine's modules inside itself."""

    @functools.wraps(test)
    def in_a_process(**arguments):
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            child = processes.forker(True)(_run, theirs, inspect.getfile(test), test.__name__, arguments)
        with ours:
            failure = ours.recv() if ours.poll(processes.TIME_LIMIT) else "it hung"
        processes.wait([child], time_limit=0)
        if failure:
            pytest.fail(failure, pytrace=False)

    return in_a_process


def _run(pipe, file, name, arguments):
    from megatron_sdc.lab.cpu import mode

    try:
        mode.enable()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        torch.manual_seed(0)
        runpy.run_path(file)[name].__wrapped__(**arguments)
    except BaseException:
        pipe.send(traceback.format_exc())
    else:
        pipe.send("")
