"""The optimizer adapter: what is common to all of Megatron's optimizers, sharded or not, chained or not."""

import contextlib
import copy
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import optimizer as optimizer_module
from megatron.core.utils import unwrap_model
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from megatron_sdc.comm.group import Group
from megatron_sdc.interfaces import (
    Capability,
    GatheredWeights,
    NormCall,
    Shard,
    Tree,
    Update,
    WeightObserver,
)
from megatron_sdc.mcore import features
from megatron_sdc.mcore.compat import write_weights_from_masters
from megatron_sdc.mcore.data_parallel import data_parallel_of
from megatron_sdc.mcore.models.names import MASTER, is_expert, parameters_of
from megatron_sdc.mcore.models.stage import groups_of
from megatron_sdc.mcore.optimizers import OPTIMIZERS, algorithm_named
from megatron_sdc.mcore.optimizers.algorithm import Algorithm
from megatron_sdc.mcore.optimizers.state_reader import Entry, StateReader, copied, is_moment
from megatron_sdc.mcore.patch import patched

_PLAIN = (int, float, tuple)
_GRAD = operator.attrgetter("grad")


def _has_step_hooks(inner: Any) -> bool:
    global_hooks = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return bool(global_hooks or inner._optimizer_step_pre_hooks or inner._optimizer_step_post_hooks)


def why_state_is_unsupported(settings: object) -> str:
    """Returns why the optimizer's state cannot be fingerprinted or restored, or an empty string."""
    return features.unsupported(settings).get(Capability.OPTIMIZER_STATE, "")


class MegatronOptimizer:
    """Implements `OptimizerAdapter`, which documents most of it. The constructor runs no collective."""

    def __init__(self, optimizer: Any, chunks: Sequence[Any], args: Any) -> None:
        self._optimizer = optimizer
        self._step = optimizer.step
        self._parts = getattr(optimizer, "chained_optimizers", [optimizer])
        self._data_parallel = data_parallel_of(chunks)
        self._first_chunk = chunks[0]
        self._groups = groups_of(unwrap_model(chunks[0]))
        self._parameters = parameters_of(unwrap_model(list(chunks)))
        self.is_sharded = self._data_parallel.is_sharded
        self.gathers_between_steps = bool(getattr(args, "overlap_param_gather_with_optimizer_step", False))
        self.unsupported_reason = why_state_is_unsupported(args)
        algorithm = algorithm_named(args.optimizer)
        self._entries = {} if self.unsupported_reason else self._find_entries(algorithm)
        self.state_bytes = algorithm.state_bytes(sum(entry.master.nbytes for entry in self._entries.values()))
        self._state = StateReader(self._entries)
        self.clip_limit = float(self._parts[0].config.clip_grad)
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
                own = {buffer.param_data.untyped_storage().data_ptr() for buffer in part.buffers}
                before_gather(
                    {n: w for n, w in self.own_weights().items() if w.untyped_storage().data_ptr() in own}
                )
            start(**options)

        with patched(self._optimizer, step_with_ready_grads=announced), contextlib.ExitStack() as stack:
            if self.is_sharded and before_gather:
                for part in self._active_parts():
                    observed = functools.partial(gather, part, part.start_param_sync_for_bucket_group_subset)
                    stack.enter_context(patched(part, start_param_sync_for_bucket_group_subset=observed))
            if self.gathers_between_steps:
                early = functools.partial(gather, self._parts[0], self._first_chunk.start_param_sync)
                stack.enter_context(patched(self._first_chunk, start_param_sync=early))
            result = self._step()
        return Update(bool(result[0]), result[1], result)

    def watching_norms(
        self, observer: Callable[[Sequence[Tensor], NormCall], None]
    ) -> contextlib.AbstractContextManager[None]:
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

        return patched(optimizer_module, get_grad_norm_fp32=watched)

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
        return [*map(_GRAD, self._state.masters)]

    def casts(self) -> tuple[Sequence[str], Sequence[Tensor], Sequence[Tensor]]:
        return self._casts

    @functools.cached_property
    def _model_gradients(self) -> list[Tensor]:
        return [self._own_part(name, vars(self._parameters[name])["main_grad"]) for name in self._entries]

    @functools.cached_property
    def _casts(self) -> tuple[list[str], list[Tensor], list[Tensor]]:
        sole = self._parameters if self.is_sharded else self._sole_weights
        names = [name for name in self._entries if name in sole and sole[name].dtype != torch.float32]
        weights = [self._own_part(name, sole[name]) for name in names]
        return names, [self._entries[name].master for name in names], weights

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        """Returns the part of a parameter, or of its gradient, that this rank updates."""
        if not self.is_sharded:
            return whole
        parameter = self._parameters[name]
        part = next(part for part in self._active_parts() if parameter in part.model_param_gbuf_map)
        own = part._get_model_param_range_map(parameter)["param"]
        return whole.detach().view(-1)[own.start : own.end]

    def has_step_hooks(self) -> bool:
        return any(_has_step_hooks(part.optimizer) for part in self._active_parts())

    def loss_scale(self) -> Tensor:
        scale: Tensor = self._optimizer.get_loss_scale()
        return scale

    def tensors(self) -> Mapping[str, Tensor]:
        return self._state.tensors()

    def readable_state(self, on: torch.device | None = None) -> Mapping[str, Tensor]:
        if not self.unsupported_reason:
            return self.tensors()
        if on is None and torch.cuda.is_initialized():
            # Offloaded state may still be on its way to the host.
            torch.cuda.synchronize()
        found = {}
        for name, inner, master in self._named_masters:
            found[name + MASTER] = master.data
            found |= {f"{name}.{key}": value for key, value in inner.state.get(master, {}).items()}
        return {
            name: value
            for name, value in found.items()
            if _is_readable(value) and (on is None or value.device.type == on.type)
        }

    @functools.cached_property
    def _named_masters(self) -> list[tuple[str, Any, Tensor]]:
        """Each master weight, after its name and the inner optimizer that updates it."""
        names = {getattr(p, "main_param", p): name for name, p in self._parameters.items()}
        return [
            (names.get(master, f"shard {number}"), inner, master)
            for number, (inner, master) in enumerate(_masters(self._optimizer))
        ]

    def counters(self) -> Any:
        groups = [copied(group) for group in self._optimizer.param_groups]
        return self._state.counters(), groups, [copy.deepcopy(vars(scaler)) for scaler in self._scalers()]

    def set_counters(self, counters: Any) -> None:
        states, groups, scalers = counters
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
            for part in self._parts:
                write_weights_from_masters(part)

    def rewrite_weights(self) -> None:
        self.cast_again()
        if self.is_sharded:
            with torch.no_grad():
                self._data_parallel.gather_weights_again()

    def slice_of(self, name: str, start: int, length: int) -> Tree:
        entry = self._entries[name]

        def cut(values: Tensor) -> Tensor:
            part = values.detach().reshape(-1)[start : start + length]
            return part.repeat(math.ceil(length / len(part)))[:length]

        # Every rank's slice packs to the same metadata: one length, and all groups with a mark on its own.
        groups = [*self._optimizer.param_groups]
        own = next(index for index, group in enumerate(groups) if group is entry.group)
        count = {"step": entry.group["step"]} if "step" in entry.group else {}
        return {
            "master": cut(entry.master),
            "gradient": None if entry.master.grad is None else cut(entry.master.grad),
            "state": copied({k: cut(v) if is_moment(v) else v for k, v in entry.state.items()}),
            "groups": [copied(dict(sorted((group | count).items()))) for group in groups],
            "is_own": torch.arange(len(groups), device=entry.master.device) == own,
        }

    def update_slice(self, recording: Tree) -> Mapping[str, Tensor]:
        inner = self._active_parts()[0].optimizer
        # A redo would call them a second time, and without them it would not be the same update.
        if self.has_step_hooks():
            raise RuntimeError("the script has hooks on the optimizer's step")
        results: dict[str, Tensor] = {}
        for group, is_own in zip(recording["groups"], recording["is_own"], strict=True):
            for name, values in _updated(inner, recording, group).items():
                results[name] = values.where(is_own, results.get(name, values))
        return results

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
                entries |= {
                    master: Entry(part.optimizer, algorithm, index, master) for master in group["params"]
                }
        # The shards of FP32 parameters are their own masters, and no `main_param` points to them.
        masters: dict[nn.Parameter, Tensor] = {}
        if self.is_sharded:
            for part in self._active_parts():
                for whole, shards in zip(part.model_fp32_groups, part.shard_fp32_groups, strict=True):
                    masters |= zip(whole, shards, strict=True)
        found = {n: getattr(p, "main_param", masters.get(p, p)) for n, p in self._parameters.items()}
        return {name: entries[master] for name, master in found.items() if master in entries}


def _masters(optimizer: Any) -> Iterator[tuple[Any, Tensor]]:
    """Yields each inner optimizer with each master weight that it updates. Chains may be nested."""
    if hasattr(optimizer, "chained_optimizers"):
        for part in optimizer.chained_optimizers:
            yield from _masters(part)
    elif (inner := optimizer.optimizer) is not None:
        yield from ((inner, master) for group in inner.param_groups for master in group["params"])


def _is_readable(value: Any) -> bool:
    # An offload may free a tensor's memory, and keep its shape.
    return type(value) in (Tensor, nn.Parameter) and value.ndim > 0 and value.untyped_storage().nbytes() > 0


def _updated(inner: Any, recording: Tree, group: Mapping[str, Any]) -> dict[str, Tensor]:
    """Runs a scratch copy of `inner` on a recorded slice, and returns the slice's new master and moments."""
    scratch = object.__new__(type(inner))
    master = recording["master"].clone()
    master.grad = None if recording["gradient"] is None else recording["gradient"].clone()
    state = defaultdict(dict, {master: copied(recording["state"])})
    vars(scratch).update(vars(inner), state=state, param_groups=[{**group, "params": [master]}])
    if "param_groups_master" in vars(inner):
        scratch.param_groups_master = [{"params": [None]}]
    # Through the class: a method that was set on the real optimizer would update the real weights.
    type(inner).step(scratch)
    return {"master": master, **{key: value for key, value in state[master].items() if is_moment(value)}}
