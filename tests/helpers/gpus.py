"""What a test job needs to run on this machine's GPUs."""

import os

import torch

from megatron_sdc.lab import gpus

HAS_ENGINE = gpus.has_engine()
# Forked ranks start in a second or two, but they run without torch.compile.
FORKS = "GPU_TESTS_FORK" in os.environ
LOCAL = "--transformer-impl local"
_ONLY_WITH_ENGINE = ("--fp8-format", "--sequence-parallel", "--context-parallel-size", "transformer_engine")
_LEAST_CAPABILITY = {"--fp8-format": gpus.FP8_CAPABILITY, "blockwise": (9, 0), "mxfp8": (10, 0)}


def obstacle(flags):
    """Why these flags cannot run here, if they cannot."""
    for flag in _ONLY_WITH_ENGINE:
        if flag in flags and (LOCAL in flags or not HAS_ENGINE):
            return f"{flag} needs Transformer Engine"
    for flag, least in _LEAST_CAPABILITY.items():
        if flag in flags and torch.cuda.get_device_capability() < least:
            return f"{flag} needs compute capability {least}"
    return None


def extra_flags(flags):
    return gpus.library_flags(with_engine=HAS_ENGINE and LOCAL not in flags)


def environment(rank, ranks):
    return gpus.placement(rank, ranks, torch.cuda.device_count()) | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
