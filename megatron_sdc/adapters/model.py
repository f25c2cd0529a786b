"""Megatron's GPT model and its DDP wrapper, as a `Job`."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from megatron_sdc.adapters import rng
from megatron_sdc.adapters.overrides import overridden
from megatron_sdc.adapters.support import check_options
from megatron_sdc.errors import SDCError
from megatron_sdc.job import Tree, Workload

_TAPPED = ("linear_", "core_attention", "embedding", "output_layer")
_MASTER = ".master"


class MegatronJob:
    def __init__(self, chunks: Sequence[Any], optimizer: Any, device: torch.device, args: Any) -> None:
        self.device = device
        self.ddp = chunks[0]
        self.model: nn.Module = unwrap_model(self.ddp)
        if not isinstance(self.model, GPTModel):
            raise SDCError(f"--sdc supports GPTModel, not {type(self.model).__name__}")
        check_options(self.ddp.config)
        if len(chunks) > 1 or not isinstance(self.ddp, DistributedDataParallel):
            raise SDCError("--sdc needs one model chunk, wrapped in Megatron's DistributedDataParallel")
        layers = self.model.get_submodule("decoder.layers").named_children()
        self.layers: Mapping[str, nn.Module] = {f"decoder.layers.{name}": layer for name, layer in layers}
        self._bucket_groups = self.ddp.bucket_groups + self.ddp.expert_parallel_bucket_groups
        self._buffers = self.ddp.buffers + self.ddp.expert_parallel_buffers
        self._optimizers = getattr(optimizer, "chained_optimizers", [optimizer])
        # Buffers that no checkpoint holds are caches, such as rotary tables.
        self._module_buffers = [
            (module, name)
            for module in self.model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._is_sharded = bool(self.ddp.ddp_config.use_distributed_optimizer)
        self.workload = self._measure(args)
        self.unrepeatable_taps: Mapping[str, str] = self._known_noise()

    def state(self) -> Tree:
        buffers = [module.get_buffer(name).detach().clone() for module, name in self._module_buffers]
        return rng.full_state(), buffers

    def set_state(self, state: Tree) -> None:
        rng.set_full_state(state[0])
        for (module, name), saved in zip(self._module_buffers, state[1], strict=True):
            if module.get_buffer(name).shape == saved.shape:
                module.get_buffer(name).data.copy_(saved)
            else:
                setattr(module, name, saved.clone())

    @contextlib.contextmanager
    def replaying(self, state: Tree) -> Iterator[None]:
        """Inside, passes start from `state` and communicate nothing. Afterwards the own state is back."""
        own = self.state()
        try:
            self.set_state(state)
            with self.ddp.no_sync(), contextlib.ExitStack() as stack:
                # Left to fire, a gather hook would mark the weights as gathered for the next real step.
                for group in self._bucket_groups:
                    stack.enter_context(overridden(group, param_gather_dispatched=True))
                yield
        finally:
            self.set_state(own)

    @contextlib.contextmanager
    def replaying_layer(self, layer: nn.Module, state: Tree) -> Iterator[None]:
        with self.replaying(state), contextlib.ExitStack() as stack:
            for parameter in layer.parameters():
                if hasattr(parameter, "main_grad"):
                    scratch = torch.zeros_like(parameter.main_grad)
                    stack.enter_context(
                        overridden(parameter, main_grad=scratch, grad_added_to_main_grad=False)
                    )
                    # A replay that fails halfway must not leave a gradient for the next step to pick up.
                    stack.callback(setattr, parameter, "grad", None)
            yield

    def gather_weights(self) -> None:
        """Complete an overlapped gather now, for a replay that runs before the step's first forward."""
        if self.ddp.remove_forward_pre_hook_handles:
            with torch.no_grad():
                for group in reversed(self._bucket_groups):
                    group.finish_param_sync(skip_next_bucket_dispatch=True)

    def keep_gathered_weights(self) -> None:
        """For a recompute. Gathering again would spread damage in one rank's shard to every replica."""
        for group in self._bucket_groups:
            group.param_gather_dispatched = True

    def clear_gradients(self) -> None:
        self.ddp.zero_grad_buffer()
        for parameter in self.ddp.params_with_grad:
            parameter.grad = None

    @contextlib.contextmanager
    def watching_reduction(self, observers: Sequence[Callable[[Tensor], None]]) -> Iterator[None]:
        pending = set(self._bucket_groups) if observers else set()

        def start(group: Any, start_grad_sync: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if group in pending:
                pending.remove(group)
                for bucket in group.buckets:
                    kept_apart = [parameter.main_grad for parameter in bucket.params_with_extra_main_grads]
                    for gradient in (bucket.grad_data, *kept_apart):
                        for observer in observers:
                            observer(gradient)
            start_grad_sync(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            for group in pending:
                watched = functools.partial(start, group, group.start_grad_sync)
                stack.enter_context(overridden(group, start_grad_sync=watched))
            yield

    def tapped_modules(self, root: nn.Module) -> Mapping[str, nn.Module]:
        return {name: m for name, m in root.named_modules() if name.rpartition(".")[2].startswith(_TAPPED)}

    def produced_gradients(self, parameter: nn.Parameter, incoming: Tensor) -> Sequence[Tensor]:
        if not getattr(parameter, "grad_added_to_main_grad", False):
            return [incoming]
        # The fused kernel wrote main_grad. `incoming` is uninitialized memory, unless the weight is tied.
        fused: Tensor = vars(parameter)["main_grad"]
        return [fused, incoming] if getattr(parameter, "zero_out_wgrad", False) else [fused]

    def weights(self) -> Mapping[str, Tensor]:
        parameters = dict(self.model.named_parameters())
        weights = {name: parameter.data for name, parameter in parameters.items()}
        if not self._is_sharded:
            masters = {name: getattr(parameter, "main_param", None) for name, parameter in parameters.items()}
            weights |= {name + _MASTER: master.data for name, master in masters.items() if master is not None}
        return weights

    def outlives_update(self, weight_name: str) -> bool:
        if weight_name.endswith(_MASTER):
            return True
        parameter = self.model.get_parameter(weight_name)
        return not parameter.requires_grad or (parameter.dtype == torch.float32 and not self._is_sharded)

    def replicated_optimizer_state(self) -> Sequence[Tensor]:
        if self._is_sharded:
            return []
        inner = [part.optimizer for part in self._optimizers]
        states = [o.state.get(p, {}) for o in inner for group in o.param_groups for p in group["params"]]
        return [state[key] for state in states for key in sorted(state) if isinstance(state[key], Tensor)]

    def gradients(self) -> Mapping[str, Tensor]:
        return {name: p.main_grad for name, p in self.model.named_parameters() if hasattr(p, "main_grad")}

    def reduced_gradients(self) -> Sequence[Tensor]:
        stretches = []
        for group in self._bucket_groups:
            shards, own = 1, 0
            if self._is_sharded:
                shards = group.intra_distributed_optimizer_instance_size
                own = group.intra_distributed_optimizer_instance_rank
            stretches += [bucket.grad_data.view(shards, -1)[own] for bucket in group.buckets]
        return stretches

    @contextlib.contextmanager
    def parked_gradients(self) -> Iterator[None]:
        gradients = [g for buffer in self._buffers for g in (buffer.grad_data, *buffer.extra_main_grads)]
        parked = [gradient.to("cpu", copy=True) for gradient in gradients]
        try:
            yield
        finally:
            for gradient, saved in zip(gradients, parked, strict=True):
                gradient.copy_(saved)

    def _known_noise(self) -> dict[str, str]:
        """Noise that shows only now and then cannot be learned, and would look like a faulty device."""
        config, kernels = self.ddp.config, {}
        attention = [m for name, m in self.model.named_modules() if name.endswith(".core_attention")]
        is_fused = any(type(module) is not DotProductAttention for module in attention)
        is_held_steady = (
            config.deterministic_mode or os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"
        )
        if is_fused and not is_held_steady:
            kernels["core_attention.input"] = "fused attention's backward"
        if config.cross_entropy_loss_fusion:
            kernels["loss"] = "the fused cross-entropy"
        if self.device.type == "cuda" and not config.deterministic_mode:
            kernels["embeddings.weight"] = "the embedding's backward"
        return kernels

    def _measure(self, args: Any) -> Workload:
        hidden, sequence = self.ddp.config.hidden_size, args.seq_length
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        in_layers = sum(p.numel() for layer in self.layers.values() for p in layer.parameters())
        # Multiplications per token. Causal attention adds about one per position and channel.
        per_layer = in_layers / len(self.layers) + sequence * hidden
        gradients = [buffer.grad_data for buffer in self._buffers] + list(self.reduced_gradients())
        return Workload(
            microbatches=get_num_microbatches(),
            tokens=get_num_microbatches() * args.micro_batch_size * sequence,
            layers=len(self.layers),
            head_in_layers=vars(self.model)["vocab_size"] * hidden / per_layer,
            weight_bytes=sum(weight.nbytes for weight in self.weights().values()) / parameters,
            gradient_bytes=sum(gradient.nbytes for gradient in gradients) / parameters,
        )
