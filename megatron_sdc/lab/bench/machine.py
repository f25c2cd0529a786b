"""The hardware and the versions that figures were taken on."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_sdc import __version__
from megatron_sdc.comm.group import Group
from megatron_sdc.comm.identity import identify

_PACKAGES = ("megatron-core", "numpy", "numba", "triton", "transformer-engine", "apex", "lm-resiliency")


def describe(world: Group) -> dict[str, Any]:
    versions = {"megatron-sdc": __version__, "python": platform.python_version(), "torch": torch.__version__}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    own, is_cuda = identify(world.device), world.device.type == "cuda"
    places = world.gather([own.node, own.place]).values()
    hardware = {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "threads_per_rank": torch.get_num_threads(),
        "load": os.getloadavg()[0],
        "gpu": torch.cuda.get_device_name() if is_cuda else None,
        "gpus": len({place for _, place in places}) * is_cuda,
        "nodes": len({node for node, _ in places}),
        "backend": str(dist.get_backend()),
    }
    return {"hardware": hardware, "versions": versions}
