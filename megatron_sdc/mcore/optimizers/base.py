"""Megatron's optimizer, sharded or not, chained or not, as an `Optimizer`."""

import contextlib
import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core.utils import unwrap_model
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from megatron_sdc.comm.group import Group
from megatron_sdc.interfaces import Coefficients, GatheredWeights, Shard, Update, WeightObserver
from megatron_sdc.mcore.compat import write_weights_from_masters
from megatron_sdc.mcore.data_parallel.ddp import Buffers
from megatron_sdc.mcore.features import flag_for
from megatron_sdc.mcore.models.names import MASTER, is_expert, parameters_of
from megatron_sdc.mcore.patch import patched

# With these, a copy of the state's tensors would not take a step back.
_HINDRANCES = (
    "use_precision_aware_optimizer",
    "optimizer_cpu_offload",
    "chunked_optimizer_state_offload",
    "optimizer_cuda_graph",
    "use_layer_wise_distributed_optimizer",
    "fp8_param_gather",
    "embedding_min_norm",
)


class _Entry(NamedTuple):
    inner: Any
    """torch's, Transformer Engine's or Apex's optimizer."""
    group_index: int
    master: Tensor

    @property
    def group(self) -> Any:
        # Loading a checkpoint replaces the groups.
        return self.inner.param_groups[self.group_index]

    @property
    def state(self) -> Any:
        return self.inner.state.get(self.master, {})

    @property
    def moments(self) -> dict[str, Tensor]:
        return {key: value for key, value in sorted(self.state.items()) if _is_moment(value)}


def _is_moment(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _flat(tensor: Tensor | None) -> Any:
    return tensor if tensor is None or tensor.ndim == 1 else tensor.view(-1)


def _has_step_hooks(inner: Any) -> bool:
    everyones = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return bool(everyones or inner._optimizer_step_pre_hooks or inner._optimizer_step_post_hooks)


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in values.items() if k != "params"}


def hindrance_of(settings: object) -> str:
    given = [name for name in _HINDRANCES if getattr(settings, name, None)]
    return f"{flag_for(given[0])} keeps state that cannot be put back" if given else ""


class MegatronOptimizer:
    def __init__(self, optimizer: Any, chunks: Sequence[Any], args: Any) -> None:
        self._optimizer, self._buffers = optimizer, Buffers(chunks)
        self._step = optimizer.step
        self._parts = getattr(optimizer, "chained_optimizers", [optimizer])
        self._groups = unwrap_model(chunks[0]).pg_collection
        self._parameters = parameters_of(unwrap_model(list(chunks)))
        self._ddp = chunks[0]
        self.is_sharded = self._buffers.is_sharded
        self.gathers_between_steps = bool(getattr(args, "overlap_param_gather_with_optimizer_step", False))
        self.unsupported_reason = hindrance_of(args)
        self._entries = {} if self.unsupported_reason else self._find_entries()
        copies = 3 if args.optimizer == "adam" else 2
        self.state_bytes = copies * sum(entry.master.nbytes for entry in self._entries.values())
        self.slots, self._slots = 0, dict[str, int]()

    def number_slots(self, world: Group) -> None:
        """Dense parameters by stage, and experts by stage and expert-parallel rank."""
        dense = [name for name, parameter in self._parameters.items() if not is_expert(parameter)]
        experts = [name for name, parameter in self._parameters.items() if is_expert(parameter)]
        most_dense, most_experts = world.maximum(torch.tensor([len(dense), len(experts)])).tolist()
        per_stage = most_dense + most_experts * self._groups.ep.size()
        start = per_stage * self._groups.pp.rank()
        self._slots = {name: start + index for index, name in enumerate(dense)}
        start += most_dense + most_experts * self._groups.ep.rank()
        self._slots |= {name: start + index for index, name in enumerate(experts)}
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
            for part in (
                p for p in self._parts if self.is_sharded and before_gather and p.optimizer is not None
            ):
                observed = functools.partial(gather, part, part.start_param_sync_for_bucket_group_subset)
                stack.enter_context(patched(part, start_param_sync_for_bucket_group_subset=observed))
            if self.gathers_between_steps:
                early = functools.partial(gather, self._parts[0], self._ddp.start_param_sync)
                stack.enter_context(patched(self._ddp, start_param_sync=early))
            result = self._step()
        return Update(bool(result[0]), result[1], result)

    def has_step_hooks(self) -> bool:
        return any(_has_step_hooks(part.optimizer) for part in self._parts if part.optimizer is not None)

    def loss_scale(self) -> Tensor:
        scale: Tensor = self._optimizer.get_loss_scale()
        return scale

    def tensors(self) -> Mapping[str, Tensor]:
        found = {}
        for name, entry in self._entries.items():
            found[name + MASTER] = entry.master.data
            found |= {f"{name}.{key}": moment for key, moment in entry.moments.items()}
        return found

    def readable_state(self, on: torch.device | None = None) -> Mapping[str, Tensor]:
        if not self.unsupported_reason:
            return self.tensors()
        if on is None and torch.cuda.is_initialized():
            # Offloaded state may still be on its way to the host.
            torch.cuda.synchronize()
        names = {getattr(p, "main_param", p): name for name, p in self._parameters.items()}
        found = {}
        for number, (inner, master) in enumerate(_masters(self._optimizer)):
            name = names.get(master, f"shard {number}")
            found[name + MASTER] = master.data
            found |= {f"{name}.{key}": value for key, value in inner.state.get(master, {}).items()}
        # An offload may free a tensor's memory, and keep its shape.
        return {
            name: value
            for name, value in found.items()
            if type(value) in (Tensor, nn.Parameter)
            and value.ndim
            and value.untyped_storage().nbytes()
            and (on is None or value.device.type == on.type)
        }

    def counters(self) -> Any:
        states = {
            name: (set(e.state), _copied({k: v for k, v in e.state.items() if not _is_moment(v)}))
            for name, e in self._entries.items()
        }
        groups = [_copied(group) for group in self._optimizer.param_groups]
        return states, groups, [copy.deepcopy(vars(scaler)) for scaler in self._scalers()]

    def set_counters(self, counters: Any) -> None:
        states, groups, scalers = counters
        for name, (keys, values) in states.items():
            entry = self._entries[name]
            kept = {key: value for key, value in entry.state.items() if key in keys} | _copied(values)
            entry.inner.state.pop(entry.master, None)
            if kept:
                entry.inner.state[entry.master] = kept
        for group, values in zip(self._optimizer.param_groups, groups, strict=True):
            parameters = group["params"]
            group.clear()
            group.update(_copied(values), params=parameters)
        for scaler, values in zip(self._scalers(), scalers, strict=True):
            vars(scaler).update(copy.deepcopy(values))

    def shards(self) -> Sequence[Shard]:
        shards, known = [], dict[tuple[Any, int], Coefficients]()
        for name, entry in self._entries.items():
            state, group = entry.state, (entry.inner, entry.group_index)
            if group not in known:
                known[group] = _coefficients(entry)
            shards.append(
                Shard(
                    name=name,
                    slot=self._slots[name],
                    master=_flat(entry.master.data),
                    exp_avg=_flat(state.get("exp_avg", state.get("momentum_buffer"))),
                    exp_avg_sq=_flat(state.get("exp_avg_sq")),
                    coefficients=known[group],
                )
            )
        return shards

    def own_weights(self) -> Mapping[str, Tensor]:
        if self.is_sharded:
            buckets = [(b, w.group.rank()) for w in self.gathered_weights() for b in w.buckets]
            return {f"weight bucket {number}": bucket[row] for number, (bucket, row) in enumerate(buckets)}
        return {
            name: parameter.data
            for name, parameter in self._parameters.items()
            if (self._ddp.expt_dp_group if is_expert(parameter) else self._ddp.dp_cp_group).size() == 1
            and parameter.dtype != torch.float32
            and parameter.requires_grad
        }

    def gathered_weights(self) -> Sequence[GatheredWeights]:
        return self._buffers.gathered_weights() if self.is_sharded and not self.unsupported_reason else []

    def rewrite_weights(self) -> None:
        with torch.no_grad():
            self._buffers.finish_gathers()
            for part in self._parts:
                write_weights_from_masters(part)
            if self.is_sharded:
                self._buffers.gather_weights_again()

    def slice_of(self, name: str, start: int, length: int) -> Any:
        entry = self._entries[name]

        def cut(values: Any) -> Any:
            part = values.detach().reshape(-1)[start : start + length]
            return part.repeat(-(-length // len(part)))[:length]

        # Every rank's slice has the same outline: one length, and all groups with a mark on its own.
        groups = [*self._optimizer.param_groups]
        own = next(index for index, group in enumerate(groups) if group is entry.group)
        count = {"step": entry.group["step"]} if "step" in entry.group else {}
        return {
            "master": cut(entry.master),
            "gradient": None if entry.master.grad is None else cut(entry.master.grad),
            "state": _copied({k: cut(v) if _is_moment(v) else v for k, v in entry.state.items()}),
            "groups": [_copied(dict(sorted((group | count).items()))) for group in groups],
            "is_own": torch.arange(len(groups), device=entry.master.device) == own,
        }

    def update_slice(self, recording: Any) -> Mapping[str, Tensor]:
        inner = next(part.optimizer for part in self._parts if part.optimizer is not None)
        # A redo would call them a second time, and without them it would not be the same update.
        if self.has_step_hooks():
            raise RuntimeError("the script has hooks on the optimizer's step")
        results: dict[str, Tensor] = {}
        for group, is_own in zip(recording["groups"], recording["is_own"], strict=True):
            for name, values in _updated(inner, recording, group).items():
                results[name] = values.where(is_own, results.get(name, values))
        return results

    def _scalers(self) -> list[Any]:
        return [part.grad_scaler for part in self._parts if getattr(part, "grad_scaler", None)]

    def _find_entries(self) -> dict[str, _Entry]:
        parts = [part for part in self._parts if part.optimizer is not None]
        entries = {
            master: _Entry(part.optimizer, index, master)
            for part in parts
            for index, group in enumerate(part.optimizer.param_groups)
            for master in group["params"]
        }
        masters: dict[nn.Parameter, Tensor] = {}
        for part in parts if self.is_sharded else ():
            for whole, shards in zip(part.model_fp32_groups, part.shard_fp32_groups, strict=True):
                masters |= zip(whole, shards, strict=True)
        found = {n: getattr(p, "main_param", masters.get(p, p)) for n, p in self._parameters.items()}
        return {name: entries[master] for name, master in found.items() if master in entries}


def _masters(optimizer: Any) -> Iterator[tuple[Any, Tensor]]:
    """Each with the inner optimizer that updates it. Chains of optimizers may be nested."""
    if hasattr(optimizer, "chained_optimizers"):
        for part in optimizer.chained_optimizers:
            yield from _masters(part)
    elif (inner := optimizer.optimizer) is not None:
        yield from ((inner, master) for group in inner.param_groups for master in group["params"])


def _updated(inner: Any, recording: Any, group: Mapping[str, Any]) -> dict[str, Tensor]:
    master, scratch = recording["master"].clone(), object.__new__(type(inner))
    master.grad = None if recording["gradient"] is None else recording["gradient"].clone()
    state = defaultdict(dict, {master: _copied(recording["state"])})
    vars(scratch).update(vars(inner), state=state, param_groups=[{**group, "params": [master]}])
    if "param_groups_master" in vars(inner):
        scratch.param_groups_master = [{"params": [None]}]
    # Through the class: a method that was set on the real optimizer would update the real weights.
    type(inner).step(scratch)
    return {"master": master, **{key: value for key, value in state[master].items() if _is_moment(value)}}


def _coefficients(entry: _Entry) -> Coefficients:
    group, rate = entry.group, float(entry.group["lr"])
    if "betas" not in group:
        # SGD's weight decay is part of its momentum.
        return Coefficients(1, rate, 1, 0, rate)
    # torch counts steps for each parameter, Transformer Engine and Apex for each group.
    steps = max(1, int(entry.state.get("step", group.get("step", 0))))
    first, second = (1 - beta**steps if group.get("bias_correction", True) else 1 for beta in group["betas"])
    is_decoupled = getattr(entry.inner, "adam_w_mode", group.get("decoupled_weight_decay", False))
    is_decoupled = is_decoupled or isinstance(entry.inner, torch.optim.AdamW)
    keep = 1 - rate * group["weight_decay"] * bool(is_decoupled)
    return Coefficients(keep, rate / first, 1 / math.sqrt(second), group["eps"], rate)
