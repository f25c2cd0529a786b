"""Runs a replay plainly, whatever the real pass does, so that hooks see it and it stays inside its layers.

That is with no CUDA graph, no combined 1F1B schedule and no offloading. `te.replaying` ends the delay of
weight gradients.
"""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.transformer.cuda_graphs import CudaGraphManager
from torch import nn

from megatron_sdc.mcore.patch import patched
from megatron_sdc.workload import Capability

PLAIN = {
    "cuda_graph_impl": "none",
    "overlap_moe_expert_parallel_comm": False,
    "fine_grained_activation_offloading": False,
    "cpu_offloading": False,
    "_cpu_offloading_context": None,
}


def _call_module(manager: Any, module: nn.Module, args: Any, kwargs: Any, cache_key: object = None) -> Any:
    return manager.func(*args, **kwargs) if manager.func else nn.Module.__call__(module, *args, **kwargs)


def _call_schedule(wrapper: Any, **arguments: Any) -> Any:
    return wrapper.forward_backward_func(**arguments)


def without_local_graphs() -> AbstractContextManager[None]:
    """Keeps Megatron's own graphs of layers from running, and from recording what they are to capture."""
    return patched(CudaGraphManager, __call__=_call_module)


def without_iteration_graph() -> AbstractContextManager[None]:
    """Makes the schedule run as it is, and not count towards the warm-up of a whole iteration's graph."""
    return patched(FullCudaGraphWrapper, __call__=_call_schedule)


@contextlib.contextmanager
def plainly(root: nn.Module, unseen: Capability) -> Iterator[None]:
    """Makes the passes through `root` plain, unless `unseen` says that the real pass is so too.

    Enter it inside `MegatronModel.replaying`, which rewinds the attributes that this replaces.
    """
    if Capability.MODULE_HOOKS not in unseen:
        yield
        return
    with without_local_graphs(), without_iteration_graph(), contextlib.ExitStack() as stack:
        # A hybrid's layers have configs of their own.
        configs = {}
        for module in root.modules():
            own = vars(module)
            if isinstance(config := own.get("config"), ModelParallelConfig):
                configs[id(config)] = config
            # Each module notes what it offloads when it is built.
            plain: dict[str, object] = {n: False for n in own if n.startswith("offload_") and own[n] is True}
            if "offload_context" in own:
                plain["offload_context"] = contextlib.nullcontext()
            if plain:
                stack.enter_context(patched(module, **plain))
        for config in configs.values():
            stack.enter_context(patched(config, **{n: v for n, v in PLAIN.items() if hasattr(config, n)}))
        yield
