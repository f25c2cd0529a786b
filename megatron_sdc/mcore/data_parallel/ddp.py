"""The parameter and gradient buffers of Megatron's DDP wrappers, one for each model chunk."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from megatron_sdc.checks.hooks import before_each_backward
from megatron_sdc.interfaces import GatheredWeights, Observers, Reduction
from megatron_sdc.mcore.patch import patched

if TYPE_CHECKING:
    from megatron_sdc.mcore.models.base import MegatronModel


class Buffers:
    def __init__(self, chunks: Sequence[Any]) -> None:
        self._chunks = chunks
        self._groups = [g for ddp in chunks for g in (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups)]
        self._buffers = [b for ddp in chunks for b in (*ddp.buffers, *ddp.expert_parallel_buffers)]
        self.is_sharded = bool(chunks[0].ddp_config.use_distributed_optimizer)

    @contextlib.contextmanager
    def at_rest(self) -> Iterator[None]:
        """Inside, passes neither reduce gradients nor gather weights."""
        with contextlib.ExitStack() as stack:
            for ddp in self._chunks:
                stack.enter_context(ddp.no_sync())
            # Left to fire, a gather hook would mark the weights as gathered for the next real step.
            for group in self._groups:
                stack.enter_context(patched(group, param_gather_dispatched=True))
            yield

    def gather_weights(self) -> None:
        """Complete an overlapped gather now, for a replay that runs before the step's first forward."""
        if self._chunks[0].remove_forward_pre_hook_handles:
            with torch.no_grad():
                for group in reversed(self._groups):
                    group.finish_param_sync(skip_next_bucket_dispatch=True)

    def keep_gathered_weights(self) -> None:
        """For a recompute. Gathering again would spread damage in one rank's shard to every replica."""
        for group in self._groups:
            group.param_gather_dispatched = True

    def finish_gathers(self) -> None:
        for group in self._groups:
            if group.param_gather_handle is not None:
                group.start_param_sync(force_sync=True)

    def gather_weights_again(self) -> None:
        for ddp in self._chunks:
            ddp.start_param_sync(force_sync=True)

    @contextlib.contextmanager
    def watching_forced_gathers(self, watch: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """Inside, an overlapped gather that is made to run at once does so in `watch`."""

        def gather(start: Callable[..., None], *args: Any, **options: Any) -> None:
            with watch() if options.get("force_sync") else contextlib.nullcontext():
                start(*args, **options)

        with contextlib.ExitStack() as stack:
            for ddp in self._chunks if self._chunks[0].ddp_config.overlap_param_gather else ():
                watched = functools.partial(gather, ddp.start_param_sync)
                stack.enter_context(patched(ddp, start_param_sync=watched))
            yield

    def gathered_weights(self) -> Sequence[GatheredWeights]:
        buckets: dict[Any, list[Tensor]] = defaultdict(list)
        for group in self._groups:
            rows = [bucket.param_data.view(self.shard_of(group)[0], -1) for bucket in group.buckets]
            buckets[group.intra_distributed_optimizer_instance_group] += rows
        return [GatheredWeights(group=group, buckets=rows) for group, rows in buckets.items()]

    def shard_of(self, group: Any) -> tuple[int, int]:
        """Into how many shards a bucket group is cut, and which is this rank's."""
        if not self.is_sharded:
            return 1, 0
        return (
            group.intra_distributed_optimizer_instance_size,
            group.intra_distributed_optimizer_instance_rank,
        )

    def clear_gradients(self) -> None:
        for ddp in self._chunks:
            ddp.zero_grad_buffer()
            for parameter in ddp.params_with_grad:
                parameter.grad = None

    def gradients(self) -> Sequence[Tensor]:
        return [g for buffer in self._buffers for g in (buffer.grad_data, *buffer.extra_main_grads)]

    def reduced_gradients(self) -> Sequence[Tensor]:
        stretches = []
        for group in self._groups:
            shards, own = self.shard_of(group)
            stretches += [bucket.grad_data.view(shards, -1)[own] for bucket in group.buckets]
        return stretches

    @contextlib.contextmanager
    def parked_gradients(self) -> Iterator[None]:
        parked = [gradient.to("cpu", copy=True) for gradient in self.gradients()]
        try:
            yield
        finally:
            for gradient, saved in zip(self.gradients(), parked, strict=True):
                gradient.copy_(saved)


@contextlib.contextmanager
def scratch_gradients(root: nn.Module, layers: Mapping[str, nn.Module]) -> Iterator[None]:
    """Inside, gradients below `root` go elsewhere. `layers` take turns with one layer's worth of memory."""
    places = {p: name for layer in layers.values() for name, p in layer.named_parameters()}
    scratch: dict[object, Tensor] = {}

    def clear(layer_name: str, *_: Any) -> None:
        for parameter in layers[layer_name].parameters():
            if hasattr(parameter, "main_grad"):
                parameter.main_grad.zero_()

    with before_each_backward(layers, clear), contextlib.ExitStack() as stack:
        for name, parameter in root.named_parameters():
            if (real := getattr(parameter, "main_grad", None)) is not None:
                place = (places.get(parameter, f".{name}"), real.shape, real.dtype)
                if place not in scratch:
                    scratch[place] = torch.zeros_like(real)
                stack.enter_context(
                    patched(parameter, main_grad=scratch[place], grad_added_to_main_grad=False)
                )
                # A replay that fails halfway must not leave a gradient for the next step to pick up.
                stack.callback(setattr, parameter, "grad", None)
        yield


@contextlib.contextmanager
def watching_reductions(job: "MegatronModel", observers: Observers) -> Iterator[None]:
    owners = {group: (ddp, ddp.dp_cp_group) for ddp in job.chunks for group in ddp.bucket_groups}
    owners |= {g: (ddp, ddp.expt_dp_group) for ddp in job.chunks for g in ddp.expert_parallel_bucket_groups}
    pending = set(owners)

    def show(group: Any, *, is_done: bool) -> None:
        (ddp, ranks), (shards, own) = owners[group], job.buffers.shard_of(group)
        divisor = ranks.size() if ddp.ddp_config.average_in_collective else 1
        for bucket in group.buckets:
            rows, factor = bucket.grad_data.view(shards, -1), bucket.gradient_scaling_factor / divisor
            for observer in observers.reductions:
                observer(Reduction(group=ranks, rows=rows, own_row=own, factor=factor, is_done=is_done))

    def start(group: Any, start_grad_sync: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if group in pending:
            pending.remove(group)
            for bucket in group.buckets:
                # Megatron does the same, but only once the reduction has begun.
                for parameter in bucket.params_with_extra_main_grads:
                    parameter.main_grad_copy_in_grad_buffer.copy_(parameter.main_grad)
            show(group, is_done=False)
        start_grad_sync(*args, **kwargs)

    def finish(ddp: Any, finish_grad_sync: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        finish_grad_sync(*args, **kwargs)
        for group in (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups):
            show(group, is_done=True)

    with contextlib.ExitStack() as stack:
        for group in owners:
            stack.enter_context(
                patched(group, start_grad_sync=functools.partial(start, group, group.start_grad_sync))
            )
        for ddp in job.chunks:
            stack.enter_context(
                patched(ddp, finish_grad_sync=functools.partial(finish, ddp, ddp.finish_grad_sync))
            )
        yield
