"""Finds the names of this rank's node and device."""

import os
import socket
from collections.abc import Mapping

import torch

from megatron_sdc.formats.identity import Identity

# Kubernetes sets no variable by itself; these are the usual names for `spec.nodeName` in a pod's spec.
_NODE_VARIABLES = ("SLURMD_NODENAME", "K8S_NODE_NAME", "KUBERNETES_NODE_NAME", "NODE_NAME")


def node_name(environment: Mapping[str, str] = os.environ) -> str:
    """Returns the name by which the scheduler knows this node, or else the machine's own name."""
    # NODE_NAME is too common a name to trust outside a pod.
    variables = _NODE_VARIABLES if "KUBERNETES_SERVICE_HOST" in environment else _NODE_VARIABLES[:-1]
    return next((environment[name] for name in variables if environment.get(name)), socket.gethostname())


def identify(device: torch.device) -> Identity:
    """Returns this rank's identity. A GPU goes by its UUID, and a rank on a CPU by its local rank."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name = f"GPU-{properties.uuid}"
        model = properties.name
    else:
        name = f"cpu:{os.environ.get('LOCAL_RANK', '0')}"
        model = torch.backends.cpu.get_cpu_capability()
    return Identity(node_name(), name, f"{model}, torch {torch.__version__}")
