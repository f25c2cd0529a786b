"""Megatron's own DDP, with or without the distributed optimizer."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed import ProcessGroup

from megatron_sdc.interfaces import GatheredWeights, Reduction
from megatron_sdc.mcore.data_parallel.base import DataParallel
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.replay_state import waiting_after_error


def _bucket_groups(ddp: Any) -> list[Any]:
    return [*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups]


class DDP(DataParallel):
    """Each chunk keeps its gradients in flat buffers, which it reduces one group of buckets at a time."""

    wrapper_class = DistributedDataParallel

    def __init__(self, chunks: Sequence[Any]) -> None:
        super().__init__(chunks)
        self.is_sharded = bool(chunks[0].ddp_config.use_distributed_optimizer)
        self.dense_group = chunks[0].dp_cp_group
        self.expert_group = chunks[0].expt_dp_group
        self._bucket_groups = [group for ddp in chunks for group in _bucket_groups(ddp)]
        # MXFP8 weights, and those of a compact layer-wise layout, are gathered in memory that is used again.
        is_staged = chunks[0].ddp_config.reuse_grad_buf_for_mxfp8_param_ag
        self._gathering_groups = [g for g in self._bucket_groups if self._has_shards(g) and not is_staged]
        self._group_of = {p: group for ddp in chunks for p, group in ddp.param_to_bucket_group.items()}
        self._buffers = [b for ddp in chunks for b in (*ddp.buffers, *ddp.expert_parallel_buffers)]

    @contextlib.contextmanager
    def without_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for ddp in self._chunks:
                stack.enter_context(ddp.no_sync())
            # Left to fire, a gather hook would mark the weights as gathered for the next real step.
            for group in self._bucket_groups:
                stack.enter_context(patched(group, param_gather_dispatched=True))
            stack.enter_context(waiting_after_error())
            yield

    def gather_weights(self) -> None:
        if self._chunks[0].remove_forward_pre_hook_handles:
            with torch.no_grad():
                for group in reversed(self._bucket_groups):
                    group.finish_param_sync(skip_next_bucket_dispatch=True)

    def keep_gathered_weights(self) -> None:
        for group in self._bucket_groups:
            group.param_gather_dispatched = True

    def finish_gathers(self) -> None:
        for group in self._bucket_groups:
            if group.param_gather_handle is not None:
                group.start_param_sync(force_sync=True)

    def gather_weights_again(self) -> None:
        for ddp in self._chunks:
            ddp.start_param_sync(force_sync=True)

    @contextlib.contextmanager
    def watching_forced_gathers(self, watch: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        def gather(start: Callable[..., None], *args: Any, **options: Any) -> None:
            with watch() if options.get("force_sync") else contextlib.nullcontext():
                start(*args, **options)

        with contextlib.ExitStack() as stack:
            if self._chunks[0].ddp_config.overlap_param_gather:
                for ddp in self._chunks:
                    watched = functools.partial(gather, ddp.start_param_sync)
                    stack.enter_context(patched(ddp, start_param_sync=watched))
            yield

    def gathered_weights(self) -> Sequence[GatheredWeights]:
        buckets: dict[ProcessGroup, list[Tensor]] = defaultdict(list)
        for group in self._gathering_groups:
            shards, _ = self._shard_of(group)
            rows = [bucket.param_data.view(shards, -1) for bucket in group.buckets]
            buckets[group.intra_distributed_optimizer_instance_group] += rows
        return [GatheredWeights(group=ranks, buckets=rows) for ranks, rows in buckets.items()]

    def clear_gradients(self) -> None:
        for ddp in self._chunks:
            ddp.zero_grad_buffer()
            for parameter in ddp.params_with_grad:
                parameter.grad = None

    def gradient_buffer(self, parameter: nn.Parameter) -> Tensor | None:
        buffer: Tensor | None = getattr(parameter, "main_grad", None)
        return None if buffer is None else buffer.view(-1)

    def gradients(self) -> Sequence[Tensor]:
        return [g for buffer in self._buffers for g in (buffer.grad_data, *buffer.extra_main_grads)]

    def reduced_gradients(self) -> Sequence[Tensor]:
        stretches = []
        for group in self._bucket_groups:
            shards, own = self._shard_of(group)
            stretches += [bucket.grad_data.view(shards, -1)[own] for bucket in group.buckets]
        return stretches

    @contextlib.contextmanager
    def watching_reductions(self, observers: Sequence[Callable[[Reduction], None]]) -> Iterator[None]:
        owners = {group: (ddp, ddp.dp_cp_group) for ddp in self._chunks for group in ddp.bucket_groups}
        for ddp in self._chunks:
            owners |= dict.fromkeys(ddp.expert_parallel_bucket_groups, (ddp, ddp.expt_dp_group))
        pending = set(owners)

        def show(group: Any, *, is_done: bool) -> None:
            ddp, ranks = owners[group]
            shards, own = self._shard_of(group)
            divisor = ranks.size() if ddp.ddp_config.average_in_collective else 1
            for bucket in group.buckets:
                rows = bucket.grad_data.view(shards, -1)
                factor = bucket.gradient_scaling_factor / divisor
                for observer in observers:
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
            for group in _bucket_groups(ddp):
                show(group, is_done=True)

        with contextlib.ExitStack() as stack:
            for group in owners:
                watched = functools.partial(start, group, group.start_grad_sync)
                stack.enter_context(patched(group, start_grad_sync=watched))
            for ddp in self._chunks:
                watched = functools.partial(finish, ddp, ddp.finish_grad_sync)
                stack.enter_context(patched(ddp, finish_grad_sync=watched))
            yield

    @contextlib.contextmanager
    def watching_gathers(self, observers: Sequence[Callable[[Tensor], None]]) -> Iterator[None]:
        def show(group: Any) -> None:
            for bucket, observer in itertools.product(group.buckets, observers):
                observer(bucket.param_data)

        def finish(group: Any, own: contextlib.ExitStack, *args: Any, **kwargs: Any) -> None:
            # Each module's forward calls this, and only the first call matters.
            own.close()
            group.finish_param_sync(*args, **kwargs)
            show(group)

        with contextlib.ExitStack() as stack:
            for group in self._gathering_groups if observers else ():
                if self._chunks[0].remove_forward_pre_hook_handles:
                    own = stack.enter_context(contextlib.ExitStack())
                    own.enter_context(patched(group, finish_param_sync=functools.partial(finish, group, own)))
                else:
                    show(group)
            yield

    @contextlib.contextmanager
    def watching_accumulation(
        self, parameters: Collection[nn.Parameter], observer: Callable[[nn.Parameter], None]
    ) -> Iterator[None]:
        def ready(register: Callable[..., None], parameter: nn.Parameter, *args: Any, **kwargs: Any) -> None:
            if parameter in parameters:
                observer(parameter)
            register(parameter, *args, **kwargs)

        with contextlib.ExitStack() as stack:
            if self._chunks[0].ddp_config.overlap_grad_reduce:
                # DDP's own hook may go on to start the reduction, so no hook after it would do.
                for group in {self._group_of[p] for p in parameters if p in self._group_of}:
                    watched = functools.partial(ready, group.register_grad_ready)
                    stack.enter_context(patched(group, register_grad_ready=watched))
            else:
                for parameter in filter(self._group_of.__contains__, parameters):
                    hook = functools.partial(lambda own, *_: observer(own), parameter)
                    stack.enter_context(get_gradient_edge(parameter).node.register_hook(hook))
            yield

    def _has_shards(self, group: Any) -> bool:
        # A compact layer-wise layout has buckets that are reduced whole.
        return self.is_sharded and bool(getattr(group, "num_optimizer_shards", True))

    def _shard_of(self, group: Any) -> tuple[int, int]:
        """Returns into how many shards a bucket group is cut, and which of them is this rank's."""
        if not self._has_shards(group):
            return 1, 0
        return (
            group.intra_distributed_optimizer_instance_size,
            group.intra_distributed_optimizer_instance_rank,
        )
