"""The rest of `torch.cuda`: a device with an H100's properties, and the calls that pin host memory."""

import contextlib
import os
import sys
from types import SimpleNamespace

import torch

from helpers.strict import frames, memory, report, streams
from helpers.strict.tensors import DEVICE_AS_CPU

FREE_BYTES = 1 << 24
# This is CUDA's cudaErrorHostMemoryAlreadyRegistered.
_ALREADY_REGISTERED = 712


def _register(address, size, flags):
    if any(start < address + size and address < start + n for start, n in memory.registered.items()):
        return _ALREADY_REGISTERED
    report.count("registered bytes", size)
    memory.registered[address] = size
    return 0


def _unregister(address):
    if memory.registered.pop(address, None) is None:
        report.violation("address", "cudaHostUnregister of memory that is not registered")
    return 0


def _properties(device=None):
    uuid = f"stand-in-{os.environ.get('RANK', 0)}"
    return SimpleNamespace(
        name="stand-in", uuid=uuid, major=9, minor=0, multi_processor_count=132, total_memory=80 << 30
    )


def _current_device():
    # Megatron hands this to Transformer Engine, whose torch.device(0) would fail.
    is_for_engine = sys._getframe(1).f_globals["__name__"].startswith("megatron.core.extensions.")
    return DEVICE_AS_CPU if is_for_engine else 0


def install():
    for_everyone = {
        "is_available": lambda: frames.is_called_by_plugin(or_engine=True),
        "current_device": _current_device,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "current_stream": streams.current_stream,
        "default_stream": lambda device=None: streams.DEFAULT,
        "synchronize": streams.synchronize,
        "empty_cache": report.note_emptied_cache,
    }
    for name, value in for_everyone.items():
        setattr(torch.cuda, name, value)
    for_the_plugin = {
        "is_initialized": lambda: True,
        "device": contextlib.nullcontext,
        "cudart": lambda: SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister),
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties().name,
        "get_device_capability": lambda device=None: (_properties().major, _properties().minor),
        "mem_get_info": lambda device=None: (FREE_BYTES, _properties().total_memory),
    }
    for name, answer in for_the_plugin.items():
        frames.answer_plugin(torch.cuda, name, answer)
