"""Connects the injector to what follows the backward pass: the reduction, the optimizer and its state."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from megatron_sdc.lab.faults.injector import Site
from megatron_sdc.lab.faults.spec import bad_spec
from megatron_sdc.mcore.data_parallel import data_parallel_of
from megatron_sdc.mcore.data_parallel.base import local
from megatron_sdc.mcore.optimizers.chains import leaves_of
from megatron_sdc.mcore.patch import patched
from megatron_sdc.state.paced_copy import wait_for_pacer

PLACES = {
    "reduction": "the gradients that the reduction gives it",
    "optimizer": "the masters that its optimizer writes",
    "moment": "its optimizer's first moment",
}


def _largest_master(optimizer: Any) -> Tensor | None:
    masters = (master for group in optimizer.param_groups for master in group["params"])
    return max(masters, key=lambda master: local(master).numel(), default=None)


def armed(site: Site, chunks: Sequence[Any], optimizer: Any) -> AbstractContextManager[None]:
    """Returns a context in which the site is visited, for a fault with one of the phases in `PLACES`."""
    ddp = chunks[0]
    finish_grad_sync = ddp.finish_grad_sync
    zero_grad = optimizer.zero_grad
    inners = [part.optimizer for part in leaves_of(optimizer) if part.optimizer]
    inner = next((one for one in inners if _largest_master(one) is not None), None)
    if inner is None:
        raise bad_spec(site.fault.spec, f"rank {site.fault.rank} has nothing to train")
    step = type(inner).step

    def after_reduction(*args: Any, **kwargs: Any) -> None:
        finish_grad_sync(*args, **kwargs)
        site.visit(data_parallel_of([ddp]).reduced_gradients()[0])

    def after_kernel(any_optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = step(any_optimizer, *args, **kwargs)
        if (master := _largest_master(any_optimizer)) is not None:
            site.visit(local(master))
        return result

    def between_updates(*args: Any, **kwargs: Any) -> None:
        state = inner.state.get(_largest_master(inner), {})
        if (moment := state.get("exp_avg", state.get("momentum_buffer"))) is not None:
            # The outcome must not depend on how far another thread or stream has got.
            if moment.is_cuda:
                wait_for_pacer()
                torch.cuda.synchronize()
            site.visit(local(moment))
        zero_grad(*args, **kwargs)

    if site.fault.phase == "reduction":
        return patched(ddp, finish_grad_sync=after_reduction)
    if site.fault.phase == "optimizer":
        return patched(type(inner), step=after_kernel)
    return patched(optimizer, zero_grad=between_updates)
