"""What a test job needs to run on this machine's GPUs."""

import importlib.util

import torch

HAS_ENGINE = importlib.util.find_spec("transformer_engine") is not None
LOCAL = "--transformer-impl local"
_NO_FUSIONS = (
    "--no-persist-layer-norm --no-masked-softmax-fusion --no-rope-fusion --no-gradient-accumulation-fusion"
)
_ONLY_WITH_ENGINE = ("--fp8-format", "--sequence-parallel", "--context-parallel-size", "transformer_engine")
_ONLY_WITH_NCCL = ("--pipeline-model-parallel-size", "--context-parallel-size")
_LEAST_CAPABILITY = {"--fp8-format": (8, 9), "blockwise": (9, 0), "mxfp8": (10, 0)}


def are_shared(ranks):
    return torch.cuda.device_count() < ranks


def obstacle(flags, ranks):
    """Why these flags cannot run here, if they cannot."""
    for flag in _ONLY_WITH_ENGINE:
        if flag in flags and (LOCAL in flags or not HAS_ENGINE):
            return f"{flag} needs Transformer Engine"
    for flag in _ONLY_WITH_NCCL:
        if flag in flags and are_shared(ranks):
            return f"{flag} needs a GPU for each of {ranks} ranks"
    for flag, least in _LEAST_CAPABILITY.items():
        if flag in flags and torch.cuda.get_device_capability() < least:
            return f"{flag} needs compute capability {least}"
    return None


def extra_flags(flags, ranks):
    local = f"{LOCAL} {_NO_FUSIONS}" * (LOCAL in flags or not HAS_ENGINE)
    # NCCL refuses two ranks on one GPU.
    return f"{local} {'--distributed-backend gloo' * are_shared(ranks)}".split()


def environment(rank):
    return {"LOCAL_RANK": str(rank % torch.cuda.device_count()), "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
