"""One layer of a job's model, or its output layer, made again on one device with no training script."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import build_module
from megatron.training.models.gpt import GPTModelConfig, default_layer_spec
from torch import Tensor, nn

from megatron_sdc.interfaces import Tree
from megatron_sdc.lab.cpu.emulation.attention import GatheringAttention
from megatron_sdc.mcore.collective_hooks import Exchanges
from megatron_sdc.mcore.features import describe_kernels, has_fused
from megatron_sdc.mcore.models.attention import attentions_of
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.models.linears import linear_of
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.replay_state import ModuleState, mark_statistics
from megatron_sdc.ops.diagnosis.layer_spec import classes_in, config_of, decoded

_ATTENTION = "self_attention.core_attention"
_PLAIN_ATTENTION = {kind.__name__: kind for kind in (DotProductAttention, GatheringAttention)}
_ALONE = {
    **dict.fromkeys(
        ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"), 1
    ),
    **dict.fromkeys(("expert_model_parallel_size", "expert_tensor_parallel_size"), 1),
    **dict.fromkeys(("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"), None),
    **dict.fromkeys(("virtual_pipeline_model_parallel_size", "pipeline_model_parallel_layout"), None),
    **dict.fromkeys(("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"), False),
    **dict.fromkeys(("sequence_parallel", "tp_comm_overlap", "fp8_param"), False),
    **dict.fromkeys(
        ("perform_initialization", "use_cpu_initialization", "init_model_with_meta_device"), False
    ),
}


def form_groups() -> None:
    """All ranks call it together. Each is a replica of its own."""
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    # This creates the streams of random numbers, into which a recording is loaded.
    tensor_parallel.model_parallel_cuda_manual_seed(0)


class RebuiltJob(MegatronModel):
    """As much of a `Job` as replays of layers and linears need. Its weights have the job's shards' shapes."""

    def __init__(self, blueprint: Mapping[str, Any], part: str, device: torch.device) -> None:
        self.device, self.token_shape = device, tuple(blueprint["token_shape"])
        self.config = config = config_of(blueprint)
        if (
            config.num_moe_experts
            and config.expert_model_parallel_size * config.expert_tensor_parallel_size > 1
        ):
            # Only this rank's experts' linears are run, so the dispatcher need not be the job's.
            config.num_moe_experts //= config.expert_model_parallel_size
            config.moe_token_dispatcher_type, config.moe_shared_expert_overlap = "alltoall", False
        vars(config).update(_ALONE)
        self.groups = ProcessGroupCollection.use_mpu_process_groups()
        number = blueprint["layer_number"]
        self._part = root = self._layer(blueprint, number) if number else self._output_layer(blueprint)
        for name, parameter in root.named_parameters():
            if saved := blueprint["parameters"].get(name):
                _reshape(parameter, saved, device)

        classes = classes_in(root)
        self.strangers = [name for name, kind in blueprint["classes"].items() if classes.get(name) != kind]
        """The modules that the job had of other classes."""
        self.layers = {part: root} if number else {}
        self.linears = {
            f"{part}.{name}".rstrip("."): linear
            for name, module in root.named_modules()
            if name in blueprint["classes"]
            and (linear := linear_of(module, types.SimpleNamespace(config=config), number))
        }
        self.attentions = dict(attentions_of(self.layers, self.replaying))
        attention = [module for name, module in root.named_modules() if name == _ATTENTION]
        self.kernels = describe_kernels(config, device, is_fused=has_fused(attention))
        self._modules, self._parameters, self.parameters = {}, {}, {}
        self._states, self._collectives = functools.cache(ModuleState), Exchanges([])
        self._delays_scaling = bool(config.fp8) and config.fp8_recipe == "delayed"

    def mark_statistics(self) -> Callable[[], None]:
        return mark_statistics(self, ())

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, values in weights.items():
            self._part.get_parameter(name).data.copy_(values)

    def warm_up(self, recording: Tree) -> None:
        """FP8's scales can be loaded only after a first pass, and compilers tune their kernels in it."""
        generators, buffers, _, logits = recording["state"]
        self.replay_layer(
            self._part, recording | {"state": (generators, buffers, None, logits), "scales": {}}
        )

    @contextlib.contextmanager
    def replaying(self, root: nn.Module) -> Iterator[None]:
        """There is no training to leave untouched."""
        with torch.enable_grad():
            yield

    def _layer(self, blueprint: Mapping[str, Any], number: int) -> nn.Module:
        attention = _PLAIN_ATTENTION.get(blueprint["classes"].get(_ATTENTION))
        # CPU mode would ask the training script which attention to take.
        with patched(LocalSpecProvider, core_attention=lambda _: attention or DotProductAttention):
            spec = default_layer_spec(GPTModelConfig(transformer=self.config), None)
        if hasattr(spec, "layer_specs"):
            spec = spec.layer_specs[number - 1]
        if attention:
            spec.submodules.self_attention.submodules.core_attention = attention
        layer: nn.Module = build_module(
            spec, config=self.config, layer_number=number, pg_collection=self.groups
        )
        return layer.to(self.device)

    def _output_layer(self, blueprint: Mapping[str, Any]) -> nn.Module:
        outputs, inputs = blueprint["parameters"]["weight"]["shape"]
        linear: nn.Module = tensor_parallel.ColumnParallelLinear(
            inputs, outputs, config=self.config, init_method=self.config.init_method, bias=False
        )
        return linear


def _reshape(parameter: nn.Parameter, saved: Mapping[str, Any], device: torch.device) -> None:
    parameter.data = torch.zeros(saved["shape"], dtype=decoded(saved["dtype"]), device=device)
    parameter.requires_grad_(saved["requires_grad"])
    if dtype := decoded(saved["main_grad"]):
        vars(parameter).update(
            main_grad=torch.zeros_like(parameter, dtype=dtype), grad_added_to_main_grad=False
        )
