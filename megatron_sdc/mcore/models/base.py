"""The model adapter: this rank's chunks of a Megatron model, as the checks see them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from megatron.core.optimizer.grad_scaler import DynamicGradScaler
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_sdc.checks.hooks import before_each_backward, first_tensor, is_bias
from megatron_sdc.interfaces import (
    Attention,
    Linear,
    LossScaling,
    ModelAdapter,
    Recomputed,
    ReplicatedWeights,
    Tree,
)
from megatron_sdc.kernels.fingerprint import fingerprints
from megatron_sdc.kernels.transfers import copy_all
from megatron_sdc.mcore import constants, eager, features, recomputation, replay_state, te
from megatron_sdc.mcore.attributes import Attributes, Mark
from megatron_sdc.mcore.collective_hooks import CollectiveHooks
from megatron_sdc.mcore.data_parallel import data_parallel_of
from megatron_sdc.mcore.data_parallel.base import unwrapped, working
from megatron_sdc.mcore.features import check_options, describe_kernels, expects_fused_attention, has_fused
from megatron_sdc.mcore.models import family_of, names, stage
from megatron_sdc.mcore.models.attention import attentions_of
from megatron_sdc.mcore.models.attention_only import AttentionOnly
from megatron_sdc.mcore.optimizers.chains import leaves_of
from megatron_sdc.mcore.optimizers.fsdp import optimizer_of
from megatron_sdc.mcore.replay_state import LOGITS, ModuleState, mark_statistics
from megatron_sdc.mcore.trainers.base import Settings, Trainer
from megatron_sdc.workload import Capability


class MegatronModel:
    """Implements `ModelAdapter`, which documents most of it, for a model of any family.

    Each rank makes one when training starts. The constructor runs no collective, and raises SDCError for a
    model that cannot be protected. `chunks` have Megatron's wrappers, and `models` are the same without.
    """

    def __init__(
        self, chunks: Sequence[Any], optimizer: Any, scheduler: Any, device: torch.device, trainer: Trainer
    ) -> None:
        self.device = device
        self.trainer = trainer
        self.chunks = chunks
        self.models = [unwrapped(chunk) for chunk in chunks]
        self.family = family = family_of(self.models[0])
        self.config = config = self.models[0].config
        check_options(config)
        self.data_parallel = data_parallel_of(chunks)
        self.root = nn.ModuleList(self.models)
        self.groups = groups = stage.groups_of(self.models[0])
        args = trainer.settings
        self._optimizers = leaves_of(optimizer)
        self.optimizer = optimizer_of(optimizer, chunks, args)
        self.warm_up_steps = trainer.warm_up_steps(scheduler)

        self._modules = {model: family.renumbered(model, model.named_modules()) for model in self.models}
        self._parameters = {
            model: family.renumbered(model, model.named_parameters()) for model in self.models
        }
        self.parameters: Mapping[str, Any] = names.parameters_of(self.models)
        self._traced_modules: Callable[[Any], Mapping[str, nn.Module]] = functools.cache(
            self._find_traced_modules
        )
        self._traceable_parameters: Callable[[Any], Mapping[nn.Parameter, str]] = functools.cache(
            self._find_traceable_parameters
        )
        self._whole = whole = self.data_parallel.whole(self.parameters)
        self._experts = {name: p for name, p in whole.items() if names.is_expert(p)}
        self._dense = {name: p for name, p in whole.items() if name not in self._experts}
        self._unsplit = {name: p for name, p in self._dense.items() if not names.is_split(p)}
        self._masters = {
            kind: {
                n + names.MASTER: m
                for n, p in own.items()
                if (m := getattr(p, "main_param", None)) is not None
                and not getattr(p, "main_param_sharded", False)
            }
            for kind, own in ((False, self._dense), (True, self._experts))
        }
        self.layers: Mapping[str, Any] = {
            name: layer for model in self.models for name, layer in family.layers(model).items()
        }
        self.linears: Mapping[str, Linear] = dict(self._find_linears())
        self.attentions: Mapping[str, Attention] = dict(attentions_of(self.layers, self.replaying))
        self._states = functools.cache(ModuleState)
        module_names = {module: name for named in self._modules.values() for name, module in named.items()}
        self._module_names = module_names
        self._attributes = functools.cache(lambda root: Attributes(root, lambda m: module_names.get(m, "")))
        self._step = 0
        self._start_of_step: Mark | None = None
        self._self_tested: set[tuple[nn.Module, bool]] = set()
        self._changes_by_replays: dict[str, Tensor] = {}
        self._constants = constants.Constants(self.root)
        self.trains_buffers = bool(config.num_moe_experts)
        self.fp8 = te.FP8Weights(self.root, module_names, whole, config, self._replicas_of)

        has_experts = bool(config.num_moe_experts)
        self.model_parallel_groups: list[ProcessGroup] = [groups.tp, groups.cp]
        if has_experts:
            self.model_parallel_groups += [groups.ep, groups.expt_tp, groups.tp_ep]
        self._collectives = CollectiveHooks(self.model_parallel_groups)
        self.token_shape = (args.seq_length // groups.cp.size(), args.micro_batch_size)
        self._attention = [m for name, m in self.root.named_modules() if name.endswith(".core_attention")]
        # A stage without attention must expect the same kernels as the others.
        is_fused = has_fused(self._attention) if self._attention else expects_fused_attention(config)
        self.kernels = describe_kernels(self.settings, device, is_fused=is_fused, linears=self.linears)
        self.loss_scaling = self._loss_scaling() if config.fp16 else None
        self._delays_scaling = bool(config.fp8) and config.fp8_recipe == "delayed"
        # Recomputation makes delayed scales move during a backward, by what all replicas have seen.
        self.records_microbatch = groups.pp.size() > 1 or bool(
            self._delays_scaling and config.recompute_granularity
        )
        self.unseen = Capability(sum(lost.value for lost in features.unsupported(self.settings)))
        # A replay before the pass would complete gathers that a capture of the pass must hold.
        self.records_microbatch |= Capability.MODULE_HOOKS in self.unseen
        self.infects_whole_mp_group = not (has_experts or config.sequence_parallel or groups.cp.size() > 1)
        has_global_loss = has_experts and "global_aux_loss" in config.moe_router_load_balancing_type
        self.layers_span_replicas = has_global_loss or self.data_parallel.gathers_in_layers

    @property
    def settings(self) -> Settings:
        """The job's options by name. The model's config comes first, because a script may have changed it."""
        return Settings(self.config, self.trainer.settings)

    @functools.cached_property
    def attention_only(self) -> ModelAdapter:
        return cast(ModelAdapter, AttentionOnly(self))

    @functools.cached_property
    def scratch_bytes(self) -> int:
        in_layers = [set(layer.parameters()) for layer in self.layers.values()]
        outside = set(self.root.parameters()).difference(*in_layers)
        sizes = [sum(p.numel() for p in own if p.requires_grad) for own in (outside, *in_layers)]
        return torch.float32.itemsize * (sizes[0] + max(sizes[1:], default=0))

    def state(self, layer: nn.Module) -> Tree:
        return self._states(layer).save()

    def set_state(self, root: nn.Module, state: Tree) -> None:
        """Loads what `state` has returned, on this rank or on a peer."""
        self._states(root).load(state)

    def noting_scales(self, layer: nn.Module, notes: dict[str, Tree]) -> AbstractContextManager[None]:
        modules = self._scaled_modules(layer)
        return before_each_backward(modules, lambda name, *_: notes.update({name: te.scales(modules[name])}))

    def using_scales(self, root: nn.Module, notes: Mapping[str, Tree]) -> AbstractContextManager[None]:
        """Gives each backward below `root` the FP8 scales that `noting_scales` has noted for it."""
        modules = {name: module for name, module in self._scaled_modules(root).items() if name in notes}
        return before_each_backward(modules, lambda name, *_: te.set_scales(modules[name], notes[name]))

    def mark_step(self, step: int) -> Callable[[], None]:
        """Returns a function that takes the logged sums and all attributes back to this start of a step."""
        rewind_statistics = mark_statistics(*self.trainer.statistics())
        self._step = step
        self._start_of_step = start = self._attributes(self.root).mark(step)

        def rewind() -> None:
            rewind_statistics()
            start.rewind()

        return rewind

    def portable(self, argument: Any) -> Tree:
        # A script may write the next microbatch's mask into the same memory.
        if isinstance(argument, Tensor) and argument.dtype == torch.bool:
            return argument.clone()
        return replay_state.portable(argument)

    @contextlib.contextmanager
    def replaying(self, root: nn.Module) -> Iterator[None]:
        """Keeps passes through `root` from touching any other replica. Afterwards all state is as it was."""
        own = self.state(root)
        rewind_statistics = mark_statistics(*self.trainer.statistics())
        attributes = self._attributes(root).mark(self._step)
        try:
            # What no recording holds is as the step's first microbatch has found it.
            if self._start_of_step:
                self._start_of_step.rewind(attributes)
            with self._self_testing(root), self.data_parallel.without_sync(), torch.enable_grad():
                yield
        finally:
            rewind_statistics()
            attributes.rewind()
            self.set_state(root, own)

    def take_changes_by_replays(self) -> dict[str, Tensor]:
        changes, self._changes_by_replays = self._changes_by_replays, {}
        return changes

    @contextlib.contextmanager
    def _self_testing(self, root: nn.Module) -> Iterator[None]:
        """Notes whether an early replay of `root` changes a tensor that nothing puts back."""
        tensors: dict[str, Tensor] = {}
        # A second test covers what the first passes have created.
        if (test := (root, self._attributes(root).is_complete)) not in self._self_tested:
            self._self_tested.add(test)
            own = set(root.parameters())
            tensors = _stored_values({name: p for name, p in self._whole.items() if p in own})
            uncopied = self._attributes(root).uncopied
            tensors |= {name: t for name, t in uncopied.items() if t.device == self.device}
        before = fingerprints([*tensors.values()], 0) if tensors else None
        yield
        if before is not None:
            after = fingerprints([*tensors.values()], 0)
            changes = self._changes_by_replays
            for name, has_changed in zip(tensors, before != after, strict=True):
                changes[name] = has_changed | changes[name] if name in changes else has_changed

    def replay_layer(self, layer: Any, recording: Tree) -> None:
        args = [replay_state.rebuilt(value, self.groups) for value in recording["args"]]
        kwargs = {
            name: replay_state.rebuilt(value, self.groups) for name, value in recording["kwargs"].items()
        }
        as_recorded = te.replaying(layer, is_first="accumulated" not in recording)
        with self.replaying(layer), as_recorded, self.data_parallel.scratch_gradients(layer, {}):
            if accumulated := recording.get("accumulated"):
                buffers = self.gradient_buffers(layer)
                windows = [
                    buffers[name][start : start + len(own)] for name, (start, own) in accumulated.items()
                ]
                copy_all(windows, [own for _, own in accumulated.values()])
            if "state" in recording:
                self.set_state(layer, recording["state"])
            with eager.plainly(layer, self.unseen), self.using_scales(layer, recording["scales"]):
                with te.autocast(getattr(layer, "config", self.config), layer.layer_number):
                    output = first_tensor(layer(*args, **kwargs))
                if output is not None and "output_grad" in recording:
                    output.backward(recording["output_grad"])

    def traced_modules(self, root: Any) -> Mapping[str, nn.Module]:
        return self._traced_modules(root)

    def traced_parameters(self, root: nn.Module) -> Mapping[str, nn.Parameter]:
        named = self._traceable_parameters(root)
        return {name: p for p, name in named.items() if p.requires_grad and not is_bias(name)}

    def produced_gradients(self, parameter: nn.Parameter, incoming: Tensor) -> Sequence[Tensor]:
        if not getattr(parameter, "grad_added_to_main_grad", False):
            return [incoming]
        # The fused kernel wrote main_grad. `incoming` is uninitialized memory, unless the weight is tied.
        fused: Tensor = vars(parameter)["main_grad"]
        return [fused, incoming] if getattr(parameter, "zero_out_wgrad", False) else [fused]

    def gradient_buffers(self, root: nn.Module) -> Mapping[str, Tensor]:
        named = self._traceable_parameters(root).items()
        return {name: own for p, name in named if (own := self.data_parallel.gradient_buffer(p)) is not None}

    def watching_accumulation(
        self, root: nn.Module, observer: Callable[[str, nn.Parameter], None]
    ) -> AbstractContextManager[None]:
        named = self._traceable_parameters(root)

        def show(parameter: nn.Parameter) -> None:
            own = vars(parameter)
            if not own["grad_added_to_main_grad"] or own.get("zero_out_wgrad"):
                observer(named[parameter], parameter)

        return self.data_parallel.watching_accumulation(named, show)

    def watching_collectives(self, observer: Callable[[Tensor, bool], None]) -> AbstractContextManager[None]:
        return self._collectives.watching(observer)

    def watching_recomputation(
        self, wrap: Callable[[str, str, Recomputed], Recomputed]
    ) -> AbstractContextManager[None]:
        return recomputation.watching(wrap, self._module_names)

    def weights(self) -> Sequence[ReplicatedWeights]:
        return [
            self._weights(self.data_parallel.dense_group, is_expert=False),
            self._weights(self.data_parallel.expert_group, is_expert=True),
        ]

    def tied_weights(self) -> Sequence[tuple[ProcessGroup, Mapping[str, Tensor]]]:
        tied = [(self.groups.tp, _stored_values(self._unsplit))] if self.groups.tp.size() > 1 else []
        if self._whole and (weight := stage.shared_embedding(self.models, self.groups)) is not None:
            tied.append((self.groups.embd, {self.family.tied_weight: weight.data}))
        return tied

    def largest_attention_logit(self) -> Tensor:
        tracked = map(getattr, self._attention, itertools.repeat(LOGITS), itertools.repeat(None))
        of_heads = [logits.detach().reshape(-1) for logits in tracked if logits is not None]
        return torch.cat([torch.zeros(1, device=self.device), *of_heads]).amax()

    def other_state(self) -> Sequence[ReplicatedWeights]:
        return [*self.fp8.between_steps(), self.replicated_buffers(self.trained_buffers())]

    def trained_buffers(self, state: Tree = None) -> Mapping[str, Tensor]:
        """Returns the live buffers, or their copies in what `state` has returned for the whole model."""
        buffers = self._states(self.root).trained_buffers(state)
        return {f"{self._module_names[module]}.{name}": own for (module, name), own in buffers.items()}

    def replicated_buffers(
        self, buffers: Mapping[str, Tensor], *, is_recomputed: bool = False
    ) -> ReplicatedWeights:
        return ReplicatedWeights(
            group=self.data_parallel.dense_group,
            tensors=buffers,
            outlives_update=lambda _: True,
            optimizer_state=list,
            is_recomputed=is_recomputed,
        )

    def constants(self) -> dict[str, str]:
        optimizer_config = self._optimizers[0].config
        arguments = Settings(self.config, optimizer_config, self.trainer.settings).as_dict()
        return self._constants.describe(arguments) | self.optimizer.settings()

    def is_decisive(self, constant: str) -> bool:
        """Returns whether ranks that differ in this one of `constants` cannot train one model."""
        return constants.is_decisive(constant, self.config, self._optimizers[0].config)

    def _outlives_update(self, weight_name: str) -> bool:
        if weight_name.endswith(names.MASTER):
            return True
        parameter = self.parameters[weight_name]
        return not parameter.requires_grad or (
            parameter.dtype == torch.float32 and not self.data_parallel.is_sharded
        )

    def gradients(self) -> Mapping[str, Tensor]:
        return self.data_parallel.gradients_of(self.parameters)

    def reduced_gradients(self) -> Sequence[Tensor]:
        return self.data_parallel.reduced_gradients()

    def parked_gradients(self) -> AbstractContextManager[None]:
        return self.data_parallel.parked_gradients()

    def _replicas_of(self, parameter: nn.Parameter | None) -> ProcessGroup:
        is_expert = parameter is not None and names.is_expert(parameter)
        return self.data_parallel.expert_group if is_expert else self.data_parallel.dense_group

    def _scaled_modules(self, root: nn.Module) -> dict[str, nn.Module]:
        """Returns the modules below `root` that may hold delayed FP8 scales."""
        traced = self.traced_modules(root) if self._delays_scaling else {}
        return {name: module for name, module in traced.items() if module is not root}

    def _weights(self, group: ProcessGroup, *, is_expert: bool) -> ReplicatedWeights:
        parameters = self._experts if is_expert else self._dense
        tensors = _stored_values(parameters)
        optimizers = []
        if not self.data_parallel.is_sharded:
            tensors |= {name: master.data for name, master in self._masters[is_expert].items()}
            inner = [part.optimizer for part in self._optimizers if part.optimizer]
            optimizers = [
                o for o in inner if any(g["is_expert_parallel"] for g in o.param_groups) == is_expert
            ]
        return ReplicatedWeights(
            group=group,
            tensors=tensors,
            outlives_update=self._outlives_update,
            optimizer_state=lambda: [tensor for o in optimizers for tensor in te.optimizer_state(o)],
        )

    def _find_linears(self) -> Iterator[tuple[str, Linear]]:
        layer_numbers = {
            module: getattr(layer, "layer_number", None) or 0
            for layer in self.layers.values()
            for module in layer.modules()
        }
        # A tied head gets its weight from the innermost language model around it.
        language_models = [m for m in self.root.modules() if hasattr(m, "shared_embedding_or_output_weight")]
        owners = {module: owner for owner in language_models for module in owner.modules()}
        for model, named in self._modules.items():
            for name, module in named.items():
                owner = owners.get(module, model)
                if linear := self.family.linear_of(module, owner, layer_numbers.get(module, 0)):
                    yield name, self.data_parallel.adapted(linear)

    def _find_traced_modules(self, root: Any) -> Mapping[str, nn.Module]:
        if root in self._modules:
            named = self._modules[root]
            own = "loss" if stage.has_loss(root) else f"chunk{getattr(root, 'vp_stage', 0) or 0}.output"
        else:
            named = dict(root.named_modules())
            own = "output"
        traced = {
            f"{name}.output": module
            for name, module in named.items()
            if name.rpartition(".")[2].startswith(self.family.traced)
        }
        return traced | {own: root}

    def _find_traceable_parameters(self, root: nn.Module) -> Mapping[nn.Parameter, str]:
        return {
            working(p): name
            for name, p in (self._parameters.get(root) or dict(root.named_parameters())).items()
        }

    def _loss_scaling(self) -> LossScaling:
        scaler = self._optimizers[0].grad_scaler
        is_dynamic = isinstance(scaler, DynamicGradScaler)
        return LossScaling(
            is_static=not is_dynamic, at_floor=lambda: is_dynamic and bool(scaler.scale <= scaler.min_scale)
        )


def _stored_values(parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
    return {
        name: p.data if type(p) is nn.Parameter else te.stored_values(p) for name, p in parameters.items()
    }
