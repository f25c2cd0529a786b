"""The optimizer adapter: what is common to all of Megatron's optimizers, sharded or not, chained or not."""

import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import layer_wise_optimizer
from megatron.core.optimizer import optimizer as optimizer_module
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from megatron_sdc.comm.group import Group
from megatron_sdc.interfaces import GatheredWeights, NormCall, Shard, Tree, Update, WeightObserver
from megatron_sdc.kernels.transfers import clone_all, copy_all
from megatron_sdc.mcore import features, te
from megatron_sdc.mcore.compat import write_weights_from_masters
from megatron_sdc.mcore.data_parallel import data_parallel_of
from megatron_sdc.mcore.data_parallel.base import local, unwrapped
from megatron_sdc.mcore.models.names import MASTER, is_expert, parameters_of
from megatron_sdc.mcore.models.stage import groups_of
from megatron_sdc.mcore.optimizers import OPTIMIZERS, algorithm_named, slices
from megatron_sdc.mcore.optimizers.algorithm import Algorithm
from megatron_sdc.mcore.optimizers.chains import gathering_parts, leaves_of, weight_buckets
from megatron_sdc.mcore.optimizers.muon import Muon
from megatron_sdc.mcore.optimizers.state_reader import (
    Entry,
    StateReader,
    copied,
)
from megatron_sdc.mcore.patch import patched
from megatron_sdc.workload import Capability

_PLAIN = (int, float, tuple)
_GRAD = operator.attrgetter("grad")


def _has_step_hooks(inner: Any) -> bool:
    global_hooks = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return bool(global_hooks or inner._optimizer_step_pre_hooks or inner._optimizer_step_post_hooks)


def why_state_is_unsupported(settings: object) -> str:
    """Returns why the optimizer's state cannot be fingerprinted or restored, or an empty string."""
    return features.unsupported(settings).get(Capability.OPTIMIZER_STATE, "")


def clips_in_groups(settings: object) -> bool:
    """Returns whether Megatron clips some parameters by a norm of their own."""
    has_own_limit = getattr(settings, "dsa_indexer_clip_grad", None) is not None
    return has_own_limit or bool(getattr(settings, "mtp_detach_heads", False))


class MegatronOptimizer:
    """Implements `OptimizerAdapter`, which documents most of it. The constructor runs no collective."""

    def __init__(self, optimizer: Any, chunks: Sequence[Any], args: Any) -> None:
        self._optimizer = optimizer
        self._step = optimizer.step
        self._parts = leaves_of(optimizer)
        self._data_parallel = data_parallel_of(chunks)
        self._first_chunk = chunks[0]
        self._groups = groups_of(unwrapped(chunks[0]))
        self._parameters = parameters_of([*map(unwrapped, chunks)])
        self.is_sharded = self._data_parallel.is_sharded
        self.gathers_between_steps = bool(getattr(args, "overlap_param_gather_with_optimizer_step", False))
        self.unsupported_reason = why_state_is_unsupported(args)
        self.changes_after_step = bool(unwrapped(chunks[0]).config.qk_clip)
        self._algorithm = algorithm = algorithm_named(args.optimizer)
        self._entries = self._find_entries(algorithm) if algorithm and not self.unsupported_reason else {}
        self._state = StateReader(self._entries)
        self._stages_weights = bool(getattr(args, "reuse_grad_buf_for_mxfp8_param_ag", False))
        self._kept_weights = {} if self.unsupported_reason else self._find_kept_weights()
        self._weight_scales = te.scales_reader(self._parameters.values() if self._kept_weights else ())
        self.state_bytes = sum(weights.nbytes for weights in self._kept_weights.values()) + sum(
            entry.master.numel() * entry.algorithm.bytes_for_each_parameter(args)
            for entry in self._entries.values()
        )
        self._gathering_parts = gathering_parts(optimizer)
        self.clip_limit = None if clips_in_groups(args) else float(self._parts[0].config.clip_grad)
        self.slots = 0
        self._slots: list[int] = []
        self._sole_weights = {} if self.is_sharded else self._find_sole_weights()

    def number_slots(self, world: Group) -> None:
        """Gives each parameter its `Shard.slot`. All ranks call it once, before the first step.

        Dense parameters are numbered by stage, and experts by stage and expert-parallel rank.
        """
        dense = [name for name, parameter in self._parameters.items() if not is_expert(parameter)]
        experts = [name for name, parameter in self._parameters.items() if is_expert(parameter)]
        most_dense, most_experts = world.all_reduce_max(torch.tensor([len(dense), len(experts)])).tolist()
        per_stage = most_dense + most_experts * self._groups.ep.size()
        start = per_stage * self._groups.pp.rank()
        slots = {name: start + index for index, name in enumerate(dense)}
        start += most_dense + most_experts * self._groups.ep.rank()
        slots |= {name: start + index for index, name in enumerate(experts)}
        self._slots = [slots[name] for name in self._entries]
        self.slots = per_stage * self._groups.pp.size()

    def step(self, before_kernels: Callable[[], None], before_gather: WeightObserver | None) -> Update:
        run_kernels = self._optimizer.step_with_ready_grads

        def announced() -> Any:
            before_kernels()
            return run_kernels()

        def gather(part: Any, start: Callable[..., None], **options: Any) -> None:
            if before_gather:
                own = {_address(bucket) for bucket in weight_buckets(part)}
                before_gather({n: w for n, w in self.own_weights().items() if _address(w) in own})
            start(**options)

        with patched(self._optimizer, step_with_ready_grads=announced), contextlib.ExitStack() as stack:
            if self.is_sharded and before_gather:
                for part in self._gathering_parts:
                    observed = functools.partial(gather, part, part.start_param_sync_for_bucket_group_subset)
                    stack.enter_context(patched(part, start_param_sync_for_bucket_group_subset=observed))
            if self.gathers_between_steps:
                early = functools.partial(gather, self._parts[0], self._first_chunk.start_param_sync)
                stack.enter_context(patched(self._first_chunk, start_param_sync=early))
            result = self._step()
        return Update(bool(result[0]), result[1], result)

    @contextlib.contextmanager
    def watching_norms(self, observer: Callable[[Sequence[Tensor], NormCall], None]) -> Iterator[None]:
        take_norm, all_reduce = optimizer_module.get_grad_norm_fp32, dist.all_reduce

        def watched(gradients: Sequence[Tensor], **options: Any) -> Any:
            terms: list[Tensor] = []

            def noting_term(term: Tensor, *args: Any, **kwargs: Any) -> Any:
                terms.append(term.clone())
                return all_reduce(term, *args, **kwargs)

            with patched(dist, all_reduce=noting_term):
                norm = take_norm(gradients, **options)
            if len(terms) == 1:
                ranks = dist.get_world_size(options.get("grad_stats_parallel_group"))
                observer(gradients, NormCall(terms[0], norm, ranks))
            return norm

        with (
            patched(optimizer_module, get_grad_norm_fp32=watched),
            patched(layer_wise_optimizer, get_grad_norm_fp32=watched),
        ):
            yield

    def settings(self) -> dict[str, str]:
        groups = [group for part in self._active_parts() for group in part.optimizer.param_groups]
        return {
            f"{key} of parameter group {number}": repr(value)
            for number, group in enumerate(groups)
            for key, value in sorted(group.items())
            # An empty group counts no steps.
            if isinstance(value, _PLAIN) and key != "step"
        }

    def model_gradients(self) -> Sequence[Tensor]:
        return self._model_gradients

    def master_gradients(self) -> Sequence[Tensor]:
        masters = self._state.masters
        gradients: Iterator[Any] = map(
            getattr, masters, itertools.repeat(slices.DECOUPLED), map(_GRAD, masters)
        )
        return [*gradients]

    def casts(self) -> tuple[Sequence[str], Sequence[Tensor], Sequence[Tensor]]:
        return self._casts

    @functools.cached_property
    def _model_gradients(self) -> list[Tensor]:
        return [self._own_part(name, vars(self._parameters[name])["main_grad"]) for name in self._entries]

    @functools.cached_property
    def _casts(self) -> tuple[list[str], list[Tensor], list[Tensor]]:
        sole = self._parameters if self.is_sharded else self._sole_weights
        names = [
            name
            for name, entry in self._entries.items()
            if name in sole and type(sole[name]) is nn.Parameter and sole[name].dtype != entry.master.dtype
        ]
        if self._stages_weights:
            names = []
        weights = [self._own_part(name, sole[name]) for name in names]
        return names, [self._entries[name].master for name in names], weights

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        """Returns the part of a parameter, or of its gradient, that this rank updates."""
        parameter = self._parameters[name]
        part = next(
            (part for part in self._parts if parameter in getattr(part, "model_param_gbuf_map", ())), None
        )
        if part is None:
            return whole.detach()
        own = part._get_model_param_range_map(parameter)["param"]
        return whole.detach().view(-1)[own.start : own.end]

    def has_step_hooks(self) -> bool:
        return any(_has_step_hooks(part.optimizer) for part in self._active_parts())

    def loss_scale(self) -> Tensor:
        scale: Tensor = self._optimizer.get_loss_scale()
        return scale

    def unscaled_by(self) -> Tensor:
        if len(self._scalers()) < 2:
            return self.loss_scale()
        # Each of the chained optimizers lowers its scale only for an overflow of its own.
        scales = {part.optimizer: part.get_loss_scale() for part in self._active_parts()}
        return torch.cat([scales[entry.inner] for entry in self._entries.values()])

    def tensors(self) -> Mapping[str, Tensor]:
        return self._state.tensors() | self._kept_weights

    def readable_state(self, on: torch.device | None = None) -> Mapping[str, Tensor]:
        if not self.unsupported_reason:
            return self.tensors()
        if on is None and torch.cuda.is_initialized():
            # Offloaded state may still be on its way to the host.
            torch.cuda.synchronize()
        found = {}
        for name, inner, master in self._named_masters:
            found[name + MASTER] = local(master).data
            found |= {f"{name}.{key}": local(value) for key, value in inner.state.get(master, {}).items()}
        return {
            name: value
            for name, value in found.items()
            if _is_readable(value) and (on is None or value.device.type == on.type)
        }

    @functools.cached_property
    def _named_masters(self) -> list[tuple[str, Any, Tensor]]:
        """Each master weight, after its name and the inner optimizer that updates it."""
        inners = [part.optimizer for part in self._active_parts()]
        masters = [(inner, m) for inner in inners for group in inner.param_groups for m in group["params"]]
        names = {getattr(p, "main_param", p): name for name, p in self._parameters.items()}
        return [
            (names.get(master, f"shard {number}"), inner, master)
            for number, (inner, master) in enumerate(masters)
        ]

    def counters(self) -> Any:
        groups = [copied(group) for group in self._optimizer.param_groups]
        scalers = [copy.deepcopy(vars(scaler)) for scaler in self._scalers()]
        scales = self._weight_scales()
        return (
            self._state.counters(),
            groups,
            scalers,
            torch.cat([*map(torch.flatten, scales)]) if scales else None,
        )

    def set_counters(self, counters: Any) -> None:
        states, groups, scalers, saved_scales = counters
        if scales := self._weight_scales():
            for scale, saved in zip(scales, saved_scales.split([*map(Tensor.numel, scales)]), strict=True):
                scale.copy_(saved.view_as(scale))
        self._state.set_counters(states)
        for group, values in zip(self._optimizer.param_groups, groups, strict=True):
            parameters = group["params"]
            group.clear()
            group.update(copied(values), params=parameters)
        for scaler, values in zip(self._scalers(), scalers, strict=True):
            vars(scaler).update(copy.deepcopy(values))

    def shards(self) -> Sequence[Shard]:
        return self._state.shards(self._slots)

    def own_weights(self) -> Mapping[str, Tensor]:
        if self.is_sharded:
            buckets = [(b, w.group.rank()) for w in self.gathered_weights() for b in w.buckets]
            return {f"weight bucket {number}": bucket[row] for number, (bucket, row) in enumerate(buckets)}
        return {name: p.data for name, p in self._sole_weights.items() if p.requires_grad}

    def gathered_weights(self) -> Sequence[GatheredWeights]:
        if self.is_sharded and not self.unsupported_reason:
            return self._data_parallel.gathered_weights()
        return []

    def cast_again(self) -> None:
        with torch.no_grad():
            self._data_parallel.finish_gathers()
            kept = clone_all([*self._kept_weights.values(), *self._weight_scales()])
            if self._stages_weights:
                self._data_parallel.clear_gradients()
            for part in self._parts:
                if self._stages_weights and part in self._gathering_parts:
                    part._copy_main_params_to_param_buffer()
                else:
                    write_weights_from_masters(part)
            copy_all([*self._kept_weights.values(), *self._weight_scales()], kept)

    def rewrite_weights(self) -> None:
        self.cast_again()
        if self.is_sharded:
            with torch.no_grad():
                for part in self._gathering_parts:
                    if hasattr(part, "_sync_unbuffered_model_params"):
                        part._sync_unbuffered_model_params()
                self._data_parallel.gather_weights_again()

    def is_elementwise(self, name: str) -> bool:
        return not self._entries[name].reach

    def slice_of(self, name: str, start: int, length: int) -> Tree:
        return slices.slice_of(self._entries[name], self._elementwise_inners, start, length)

    def values_of(self, recording: Tree) -> Mapping[str, Tensor]:
        return slices.values_of(recording["master"], recording["state"])

    @functools.cached_property
    def _elementwise_inners(self) -> list[Any]:
        inners = [part.optimizer for part in self._active_parts()]
        return [inner for inner in inners if not any(map(self._is_orthogonalized, inner.param_groups))]

    def update_slice(self, recording: Tree) -> Mapping[str, Tensor]:
        # A redo would call them a second time, and without them it would not be the same update.
        if self.has_step_hooks():
            raise RuntimeError("the script has hooks on the optimizer's step")
        return slices.update_slice(self._elementwise_inners[0], recording)

    def _is_orthogonalized(self, group: Mapping[str, Any]) -> bool:
        return isinstance(self._algorithm, Muon) and self._algorithm.fits(group)

    def _find_kept_weights(self) -> dict[str, Tensor]:
        """Returns the weights whose bits a cast of the masters would not give again.

        An FP8 cast depends on the scales of its time, and qk-clip scales a weight apart from its master.
        """
        buckets = self.own_weights() if self.is_sharded else {}
        kept = {name: row for name, row in buckets.items() if row.itemsize == 1 or self.changes_after_step}
        in_buckets = {*map(_address, buckets.values())}
        # Without buckets, as in a compact layer-wise layout, a rank keeps the whole weights that it updates.
        for name in () if self._stages_weights or self._data_parallel.gathers_in_layers else self._entries:
            values = te.stored_values(self._parameters[name])
            is_clipped = self.changes_after_step and "attention." in name and values.dtype != torch.float32
            if (is_clipped or values.itemsize == 1) and _address(values) not in in_buckets:
                kept[name] = values
        return {f"{name}.kept": values for name, values in kept.items()}

    def _active_parts(self) -> list[Any]:
        """Returns the chained optimizers that have something to train on this rank."""
        return [part for part in self._parts if part.optimizer is not None]

    def _scalers(self) -> list[Any]:
        return [part.grad_scaler for part in self._parts if getattr(part, "grad_scaler", None)]

    def _find_sole_weights(self) -> dict[str, nn.Parameter]:
        """Returns the parameters of which this rank has the only copy, unless they are their own masters."""
        dense_copies = self._data_parallel.dense_group.size()
        expert_copies = self._data_parallel.expert_group.size()
        return {
            name: parameter
            for name, parameter in self._parameters.items()
            if (expert_copies if is_expert(parameter) else dense_copies) == 1
            and parameter.dtype != torch.float32
        }

    def _find_entries(self, configured: Algorithm) -> dict[str, Entry]:
        entries: dict[Tensor, Entry] = {}
        for part in self._active_parts():
            for index, group in enumerate(part.optimizer.param_groups):
                # A script may build its own inner optimizer, and leave the name in Megatron's config alone.
                algorithm = next(known for known in (configured, *OPTIMIZERS) if known.fits(group))
                own = group["params"]
                reach = algorithm.reach(part.config, own, self._groups.tp.size()) if own else 0
                entries |= {master: Entry(part.optimizer, algorithm, index, master, reach) for master in own}
        # No `main_param` points to the shards that are updated in place: FP32 ones, and precision-aware ones.
        masters: dict[nn.Parameter, Tensor] = {}
        for part in self._active_parts():
            if hasattr(part, "shard_fp32_groups"):
                wholes = *part.model_fp32_groups, *part.model_float16_groups
                shards = *part.shard_fp32_groups, *part.shard_float16_groups
                masters |= zip(itertools.chain(*wholes), itertools.chain(*shards), strict=True)
        candidates = (
            (name, master)
            for name, p in self._parameters.items()
            for master in (getattr(p, "main_param", None), masters.get(p, p))
        )
        return {name: entries[master] for name, master in candidates if master in entries}


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_readable(value: Any) -> bool:
    # An offload may free a tensor's memory, and keep its shape.
    return type(value) in (Tensor, nn.Parameter) and value.ndim > 0 and value.untyped_storage().nbytes() > 0
