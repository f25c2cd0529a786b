"""What a test job needs to run on this machine's GPUs."""

import importlib.util
import os

import torch

HAS_ENGINE = importlib.util.find_spec("transformer_engine") is not None
# Forked ranks start in a second or two, but they run without torch.compile.
FORKS = "GPU_TESTS_FORK" in os.environ
BACKEND = os.environ.get("GPU_TESTS_BACKEND", "nccl")
LOCAL = "--transformer-impl local"
_NO_FUSIONS = (
    "--no-persist-layer-norm --no-masked-softmax-fusion --no-rope-fusion --no-gradient-accumulation-fusion"
)
_ONLY_WITH_ENGINE = ("--fp8-format", "--sequence-parallel", "--context-parallel-size", "transformer_engine")
_LEAST_CAPABILITY = {"--fp8-format": (8, 9), "blockwise": (9, 0), "mxfp8": (10, 0)}


def are_shared(ranks):
    return torch.cuda.device_count() < ranks


def obstacle(flags):
    """Why these flags cannot run here, if they cannot."""
    for flag in _ONLY_WITH_ENGINE:
        if flag in flags and (LOCAL in flags or not HAS_ENGINE):
            return f"{flag} needs Transformer Engine"
    if "--pipeline-model-parallel-size" in flags and BACKEND == "gloo":
        return "a pipeline on GPUs needs NCCL"
    for flag, least in _LEAST_CAPABILITY.items():
        if flag in flags and torch.cuda.get_device_capability() < least:
            return f"{flag} needs compute capability {least}"
    return None


def extra_flags(flags):
    local = f"{LOCAL} {_NO_FUSIONS}" * (LOCAL in flags or not HAS_ENGINE)
    return f"{local} --distributed-backend {BACKEND}".split()


def environment(rank, ranks):
    own = {"LOCAL_RANK": str(rank % torch.cuda.device_count()), "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk through sockets.
    apart = {"NCCL_HOSTID": f"node{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return own | apart if are_shared(ranks) else own
