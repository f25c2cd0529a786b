"""Megatron-FSDP, under which each rank keeps a shard of the weights and of the gradients."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from megatron.core.distributed.fsdp import mcore_fsdp_adapter
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from megatron_sdc.checks.grad_stats import norm
from megatron_sdc.interfaces import GatheredWeights, Linear, Reduction
from megatron_sdc.mcore.data_parallel.base import DataParallel, local, unwrapped, working
from megatron_sdc.mcore.data_parallel.gathered_linear import GatheredLinear
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.replay_state import waiting_after_error

# Core 0.19 has only the first version, under the name that later releases give to a factory.
_VERSION_1 = getattr(
    mcore_fsdp_adapter, "FullyShardedDataParallelV1", mcore_fsdp_adapter.FullyShardedDataParallel
)
_VERSION_2 = getattr(mcore_fsdp_adapter, "FullyShardedDataParallelV2", _VERSION_1)


class AnyFSDP(DataParallel):
    """Serves version 2, of which it reads only the reduced gradients. `FEATURES` turns off the rest."""

    wrapper_class = _VERSION_2
    is_sharded = True
    gathers_in_layers = True

    def __init__(self, chunks: Sequence[Any]) -> None:
        super().__init__(chunks)
        groups = getattr(unwrapped(chunks[0]), "pg_collection", None)
        groups = groups or ProcessGroupCollection.use_mpu_process_groups()
        self.dense_group = groups.dp_cp
        self.expert_group = groups.expt_dp

    def whole(self, parameters: Mapping[str, nn.Parameter]) -> Mapping[str, nn.Parameter]:
        return {}

    def adapted(self, linear: Linear) -> Linear:
        return GatheredLinear(linear, is_gathered=lambda _: False)

    def without_sync(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def gather_weights(self) -> None:
        pass

    def keep_gathered_weights(self) -> None:
        pass

    def finish_gathers(self) -> None:
        pass

    def gather_weights_again(self) -> None:
        for chunk in self._chunks:
            chunk.start_param_sync()

    def watching_forced_gathers(
        self, watch: Callable[[], AbstractContextManager[None]]
    ) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def gathered_weights(self) -> Sequence[GatheredWeights]:
        return []

    def clear_gradients(self) -> None:
        for chunk in self._chunks:
            chunk.zero_grad_buffer()

    def gradients(self) -> Sequence[Tensor]:
        return [local(p.grad) for chunk in self._chunks for p in chunk.parameters() if p.grad is not None]

    def gradients_of(self, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        return {name: local(p.grad) for name, p in parameters.items() if p.grad is not None}

    def reduced_gradients(self) -> Sequence[Tensor]:
        return self.gradients()

    def watching_reductions(
        self, observers: Sequence[Callable[[Reduction], None]]
    ) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def watching_gathers(self, observers: Sequence[Callable[[Tensor], None]]) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def watching_accumulation(
        self, parameters: Collection[nn.Parameter], observer: Callable[[nn.Parameter], None]
    ) -> AbstractContextManager[None]:
        return contextlib.nullcontext()


class FSDP(AnyFSDP):
    """Serves version 1, which gathers a layer's weights for each pass, and reduces each microbatch.

    A replay gathers the weights as a real pass does, so all ranks that share them replay together. Its
    gradients are not reduced. Each goes to scratch memory, and only its norm is kept.
    """

    wrapper_class = _VERSION_1

    def __init__(self, chunks: Sequence[Any]) -> None:
        super().__init__(chunks)
        self._wrappers = [chunk.module for chunk in chunks]
        self._buckets = {
            parameter: (wrapper, group)
            for wrapper in self._wrappers
            for group in wrapper.param_and_grad_buffer.parameter_groups
            for parameter in group.params
        }
        self._gradient_buffers = {
            parameter: group.main_grad_buffer
            for parameter, (_, group) in self._buckets.items()
            if group.main_grad_buffer
        }
        # The other gradients add up in their own buffer, as those of experts that exist only once do.
        self._reduced_each_time = {
            parameter
            for parameter in self._gradient_buffers
            if getattr(self._buckets[parameter][0], "_reduces_grad_every_backward", lambda _: True)(parameter)
        }
        self._spares_buffers = False
        self._replayed_norms: dict[nn.Parameter, Tensor] | None = None
        """The root of each gradient's squares over all microbatches, if the latest pass was a replay."""

    def adapted(self, linear: Linear) -> Linear:
        buffer = self._gradient_buffers.get(working(linear.weight))
        return GatheredLinear(linear, self._is_gathered, buffer and _summed_type(self._wrappers[0], buffer))

    def master_of(self, parameter: nn.Parameter) -> Tensor:
        """Returns the distributed tensor that the optimizer is given for a parameter."""
        return self._masters[parameter]

    def weight_shards(self, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        """Returns this rank's parts of the weights, and of FP8's columnwise copies. None is empty."""
        shards: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            _, group = self._buckets[parameter]
            buffers = {name: group.model_weight_buffer, f"{name}:columnwise": group.transpose_weight_buffer}
            shards |= {key: _shard(buffer, parameter) for key, buffer in buffers.items() if buffer}
        return {name: shard for name, shard in shards.items() if shard.numel()}

    def gradient_shard(self, parameter: nn.Parameter) -> Tensor:
        return _shard(self._gradient_buffers[parameter], parameter)

    @contextlib.contextmanager
    def without_sync(self) -> Iterator[None]:
        scratch: dict[nn.Parameter, Tensor] = {}
        norms: dict[nn.Parameter, Tensor] = {}

        def main_grad(parameter: nn.Parameter, in_buffer: Callable[[], Tensor]) -> Tensor:
            if not (self._spares_buffers or parameter in self._reduced_each_time):
                return in_buffer()
            if parameter not in scratch:
                dtype = _summed_type(self._buckets[parameter][0], self._gradient_buffers[parameter])
                scratch[parameter] = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
            return scratch[parameter]

        def drop(pipeline: Any, bucket: int) -> None:
            parameter = pipeline.bucket_grad_ready_params[bucket].pop()
            gradient, parameter.main_grad = scratch.pop(parameter, None), None
            if not self._spares_buffers:
                self._replayed_norms = norms
                if gradient is not None:
                    size = torch.linalg.vector_norm(gradient, dtype=torch.float32)
                    norms[parameter] = norms[parameter].hypot(size) if parameter in norms else size

        with contextlib.ExitStack() as stack:
            for wrapper in self._wrappers:
                stack.enter_context(_replaying_in(wrapper))
                pipeline = wrapper.grad_reduce_pipeline
                never_ready = functools.partial(drop, pipeline)
                stack.enter_context(patched(pipeline, get_ready_bucket_group_for_reduction=never_ready))
            for parameter in self._gradient_buffers:
                redirected = functools.partial(main_grad, parameter, vars(parameter)["get_main_grad"])
                stack.enter_context(patched(parameter, get_main_grad=redirected))
                # A replay that fails halfway must not leave a gradient for the next pass to pick up.
                stack.callback(setattr, parameter, "grad", None)
            stack.enter_context(waiting_after_error())
            yield

    @contextlib.contextmanager
    def scratch_gradients(self, root: nn.Module, layers: Mapping[str, nn.Module]) -> Iterator[None]:
        with patched(self, _spares_buffers=True), contextlib.ExitStack() as stack:
            # The hook for the model's backward may sit on a layer. It would give every weight a gradient.
            for wrapper in () if layers else self._wrappers:
                stack.enter_context(patched(wrapper, _root_pre_backward_hook_issued=True))
                _gather_part(wrapper, root)
            yield

    def finish_gathers(self) -> None:
        for wrapper in self._wrappers:
            _release_weights(wrapper)

    def clear_gradients(self) -> None:
        self._replayed_norms = None
        super().clear_gradients()

    def gradients(self) -> Sequence[Tensor]:
        return [
            wrapper.grad_reduce_pipeline.get_fsdp_buffer(bucket).data
            for wrapper in self._wrappers
            for bucket, _ in _trained_groups(wrapper)
        ]

    def gradients_of(self, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        trained = {name: p for name, p in parameters.items() if p in self._gradient_buffers}
        if (norms := self._replayed_norms) is None:
            return {name: self.gradient_shard(p) for name, p in trained.items()}
        return {
            name: norms[p] if p in norms else _unreduced(p)
            for name, p in trained.items()
            if p in norms or p not in self._reduced_each_time
        }

    def reduced_gradients(self) -> Sequence[Tensor]:
        return self._reduced_gradients

    def bytes_to_reduce(self, microbatches: int) -> int:
        return sum(
            p.numel() * buffer.dtype.itemsize * (microbatches if p in self._reduced_each_time else 1)
            for p, buffer in self._gradient_buffers.items()
        )

    @contextlib.contextmanager
    def watching_reductions(self, observers: Sequence[Callable[[Reduction], None]]) -> Iterator[None]:
        def show(wrapper: Any, group: Any, values: Tensor, *, is_done: bool) -> None:
            buffer = group.main_grad_buffer
            ranks = wrapper.dist_index.get_dp_group(is_expert_parallel=group.is_expert_param)
            factor = buffer.gradient_scaling_factor
            if factor is not None and wrapper.ddp_config.average_in_collective:
                factor /= ranks.size()
            shards = buffer.bucket_index.size // buffer.shard_bucket_index.size
            # Of the result, only the own row exists.
            rows = values.expand(shards, -1) if is_done else values.view(shards, -1)
            row = buffer.dp_rank % shards
            for observer in observers:
                observer(Reduction(group=ranks, rows=rows, own_row=row, factor=factor or 1, is_done=is_done))

        def reduce(wrapper: Any, start: Callable[..., bool], buckets: list[int], **options: Any) -> bool:
            for bucket in buckets:
                buffer = wrapper.grad_reduce_pipeline.get_fsdp_buffer(bucket)
                values = buffer.fetch_bucket(dtype=_summed_type(wrapper, buffer)).data
                # FSDP leaves the padding uninitialized, and never reads its sum.
                if padding := self._padding[buffer]:
                    torch._foreach_zero_([*map(values.__getitem__, padding)])
                show(wrapper, wrapper.param_and_grad_buffer.parameter_groups[bucket], values, is_done=False)
            return start(buckets, **options)

        def finish(wrapper: Any, finish_grad_sync: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            finish_grad_sync(*args, **kwargs)
            for _, group in _trained_groups(wrapper):
                show(wrapper, group, group.main_grad_buffer.get_shard_from_local_buffer(), is_done=True)

        self._replayed_norms = None
        with contextlib.ExitStack() as stack:
            for chunk, wrapper in zip(self._chunks, self._wrappers, strict=True) if observers else ():
                pipeline = wrapper.grad_reduce_pipeline
                watched = functools.partial(reduce, wrapper, pipeline._bucket_group_gradient_reduce)
                stack.enter_context(patched(pipeline, _bucket_group_gradient_reduce=watched))
                finished = functools.partial(finish, wrapper, chunk.finish_grad_sync)
                stack.enter_context(patched(chunk, finish_grad_sync=finished))
                # Some strategies would raise an error on the one rank that has a NaN.
                stack.enter_context(patched(wrapper.ddp_config, check_for_nan_in_grad=False))
            yield

    @contextlib.contextmanager
    def watching_accumulation(
        self, parameters: Collection[nn.Parameter], observer: Callable[[nn.Parameter], None]
    ) -> Iterator[None]:
        def ready(reduce: Callable[..., None], given: Sequence[nn.Parameter], **options: Any) -> None:
            for parameter in given:
                if parameter in parameters and parameter in self._reduced_each_time:
                    observer(parameter)
            reduce(given, **options)

        with contextlib.ExitStack() as stack:
            for pipeline in (wrapper.grad_reduce_pipeline for wrapper in self._wrappers):
                watched = functools.partial(ready, pipeline.reduce_gradients)
                stack.enter_context(patched(pipeline, reduce_gradients=watched))
            yield

    @functools.cached_property
    def _masters(self) -> dict[nn.Parameter, Tensor]:
        named = (wrapper.param_and_grad_buffer.optimizer_named_parameters for wrapper in self._wrappers)
        return {master.orig_param: master for _, master in itertools.chain(*named)}

    @functools.cached_property
    def _padding(self) -> dict[Any, list[slice]]:
        """The parts of each gradient bucket that belong to no parameter."""
        padding = {}
        for wrapper in self._wrappers:
            for bucket, _ in _trained_groups(wrapper):
                buffer = wrapper.grad_reduce_pipeline.get_fsdp_buffer(bucket)
                start, items = buffer.bucket_index.global_data_index, buffer.item_index_map.values()
                used = _merged([(item.global_data_index - start, item.size) for item in items])
                ends = [0, *itertools.chain(*used), buffer.bucket_index.size]
                padding[buffer] = [slice(*gap) for gap in itertools.batched(ends, 2) if gap[0] < gap[1]]
        return padding

    @functools.cached_property
    def _reduced_gradients(self) -> list[Tensor]:
        stretches = []
        for buffer in dict.fromkeys(self._gradient_buffers.values()):
            shards = [shard for p in buffer.params if (shard := _shard(buffer, p)).numel()]
            used = _merged([(s.storage_offset() - buffer.data.storage_offset(), len(s)) for s in shards])
            stretches += [buffer.data[start:end] for start, end in used]
        return stretches

    def _is_gathered(self, parameter: nn.Parameter) -> bool:
        wrapper, group = self._buckets[parameter]
        if not (buffer := group.model_weight_buffer):
            return True
        return bool(wrapper.all_gather_pipeline.bucket_status[buffer.bucket_id, False].name == "READY_TO_USE")


def _trained_groups(wrapper: Any) -> Iterator[tuple[int, Any]]:
    groups = enumerate(wrapper.param_and_grad_buffer.parameter_groups)
    return ((bucket, group) for bucket, group in groups if group.main_grad_buffer)


def _shard(buffer: Any, parameter: nn.Parameter) -> Tensor:
    shard: Tensor = buffer.get_item(buffer.param_idx[parameter], only_shard=True)
    return shard


def _unreduced(parameter: Any) -> Tensor:
    """Returns the norm of a gradient that adds up in its own buffer."""
    return norm(parameter._gbuf.get_item(parameter._item_id))


def _summed_type(wrapper: Any, buffer: Any) -> torch.dtype:
    """Returns the type in which a backward writes the gradients of this buffer."""
    dtype: torch.dtype = (buffer.is_data_distributed and wrapper.mp_policy.grad_comm_dtype) or buffer.dtype
    return dtype


def _merged(parts: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Returns the start and the end of each unbroken run of parts, which are given by start and length."""
    runs: list[tuple[int, int]] = []
    for start, length in sorted(parts):
        first = runs.pop()[0] if runs and runs[-1][1] == start else start
        runs.append((first, start + length))
    return runs


def _gather_part(wrapper: Any, part: nn.Module) -> None:
    """Gathers the weights of a part of a layer, such as its attention. FSDP's own hooks are on the layer."""
    own = [p for p in part.parameters() if p in wrapper.param_and_grad_buffer.param_to_param_group]
    if own and not isinstance(part, tuple(wrapper.fsdp_unit_modules)):
        for is_backward in (False, True):
            wrapper.all_gather_and_wait_parameters_ready(own, prefetch=False, bwd=is_backward)


def _release_weights(wrapper: Any) -> None:
    """Drops all that is gathered or on its way, so that the next pass gathers from the shards again."""
    pipeline = wrapper.all_gather_pipeline
    for bucket, is_backward in [*pipeline.param_gather_event_map]:
        pipeline.wait_bucket_ready(bucket, is_backward)
    pipeline.reset()


@contextlib.contextmanager
def _replaying_in(wrapper: Any) -> Iterator[None]:
    """Gives the modules their working parameters, and afterwards leaves FSDP as between two passes."""
    # It exists only from the end of the first `no_sync` on.
    vars(wrapper).setdefault("is_last_microbatch", False)
    had_masters = wrapper.is_param_fsdp_distributed
    wrapper._replace_param_with_raw_if_needed()
    try:
        # On a last microbatch FSDP hands on every gradient. On a first one, hybrid sharding gathers fully.
        with patched(
            wrapper,
            is_last_microbatch=True,
            microbatch_count=0,
            _root_pre_backward_hook_issued=wrapper._root_pre_backward_hook_issued,
        ):
            yield
    finally:
        _release_weights(wrapper)
        if had_masters:
            wrapper._replace_param_with_distributed_if_needed()
