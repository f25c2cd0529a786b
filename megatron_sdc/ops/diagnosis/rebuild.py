"""One layer of a job's model, or its output layer, made again on one device with no training script."""

import contextlib
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import build_module
from megatron.training.models.gpt import GPTModelConfig, default_layer_spec
from torch import Tensor, nn

from megatron_sdc.interfaces import Tree
from megatron_sdc.mcore import eager
from megatron_sdc.mcore.collective_hooks import CollectiveHooks
from megatron_sdc.mcore.data_parallel.base import DataParallel
from megatron_sdc.mcore.features import describe_kernels, has_fused
from megatron_sdc.mcore.models.attention import attentions_of
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.models.gpt import GPT
from megatron_sdc.mcore.models.other import Other
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.replay_state import ModuleState, scratch_gradients
from megatron_sdc.ops.diagnosis import linears
from megatron_sdc.ops.diagnosis.layer_spec import LayerSpec, classes_in, config_of, decoded
from megatron_sdc.workload import Capability

_ATTENTION = "self_attention.core_attention"
# These settings replace the job's, since the part runs on one device and its weights are loaded.
_ON_ONE_DEVICE = {
    **dict.fromkeys(
        ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"), 1
    ),
    **dict.fromkeys(("expert_model_parallel_size", "expert_tensor_parallel_size"), 1),
    **dict.fromkeys(("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"), None),
    **dict.fromkeys(("virtual_pipeline_model_parallel_size", "pipeline_model_parallel_layout"), None),
    **dict.fromkeys(("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"), False),
    **eager.PLAIN,
    **dict.fromkeys(("delay_wgrad_compute", "enable_cuda_graph", "external_cuda_graph"), False),
    **dict.fromkeys(("sequence_parallel", "tp_comm_overlap", "fp8_param"), False),
    **dict.fromkeys(
        ("perform_initialization", "use_cpu_initialization", "init_model_with_meta_device"), False
    ),
}


def form_groups() -> None:
    """Forms Megatron's process groups, with each rank as a replica of its own. All ranks call this, once."""
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    # This creates the streams of random numbers, into which a recording is loaded.
    tensor_parallel.model_parallel_cuda_manual_seed(0)


class RebuiltModel(MegatronModel):
    """As much of a `ModelAdapter` as the replays of one part need. Weights have the job's shard shapes."""

    def __init__(self, spec: LayerSpec, part: str, device: torch.device) -> None:
        self.device = device
        self.family = GPT()
        self.unseen = Capability(0)
        self.data_parallel = cast(DataParallel, types.SimpleNamespace(scratch_gradients=scratch_gradients))
        self.token_shape = tuple(spec["token_shape"])
        self.config = config = config_of(spec)
        if (
            config.num_moe_experts
            and config.expert_model_parallel_size * config.expert_tensor_parallel_size > 1
        ):
            # Only this rank's experts' linears are run, so the dispatcher need not be the job's.
            config.num_moe_experts //= config.expert_model_parallel_size
            config.moe_token_dispatcher_type = "alltoall"
            config.moe_shared_expert_overlap = False
        vars(config).update(_ON_ONE_DEVICE)
        if config.fp8 and device.type == "cpu":
            # Evidence that 0.1.0 saved in CPU mode has FP8 under the name of the local layers.
            config.transformer_impl = "transformer_engine"
        self.groups = ProcessGroupCollection.use_mpu_process_groups()
        # Layers count from 1, and the output layer has 0.
        number = spec["layer_number"]
        if only_linears := spec.get("only_linears"):
            self.family = Other()
            root = linears.rebuild(only_linears, config).to(device)
        else:
            root = self._layer(spec, number) if number else self._output_layer(spec)
        self._part = root
        for name, parameter in root.named_parameters():
            if saved := spec["parameters"].get(name):
                _reshape(parameter, saved, device)

        classes = classes_in(root)
        self.substituted = [name for name, kind in spec["classes"].items() if classes.get(name) != kind]
        """The names of the modules that are of another class here than they were in the job."""
        self.layers = {part: root} if number else {}
        self.linears = {
            f"{part}.{name}".rstrip("."): linear
            for name, module in root.named_modules()
            if name in spec["classes"]
            and (linear := self.family.linear_of(module, types.SimpleNamespace(config=config), number))
        }
        self.attentions = dict(attentions_of(self.layers, self.replaying))
        attention = [module for name, module in root.named_modules() if name == _ATTENTION]
        self.kernels = describe_kernels(config, device, is_fused=has_fused(attention), linears=self.linears)
        self._traced_modules = self._find_traced_modules
        self._traceable_parameters = self._find_traceable_parameters
        self._modules = {}
        self._parameters = {}
        self.parameters = {}
        self._states = functools.cache(ModuleState)
        self._collectives = CollectiveHooks([])
        self._delays_scaling = bool(config.fp8) and config.fp8_recipe == "delayed"

    def watching_accumulation(self, root: nn.Module, observer: object) -> contextlib.nullcontext[None]:
        """Watches nothing, since there is no DDP here to accumulate gradients."""
        return contextlib.nullcontext()

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, values in weights.items():
            self._part.get_parameter(name).data.copy_(values)

    def warm_up(self, recording: Tree) -> None:
        """Runs a first pass. FP8's scales can be loaded only after one, and compilers tune kernels in it."""
        generators, buffers, _, logits = recording["state"]
        self.replay_layer(
            self._part, recording | {"state": (generators, buffers, None, logits), "scales": {}}
        )

    @contextlib.contextmanager
    def replaying(self, root: nn.Module) -> Iterator[None]:
        """Enables gradients and nothing else: unlike in a job, there is no training state to protect."""
        with torch.enable_grad():
            yield

    def _layer(self, spec: LayerSpec, number: int) -> nn.Module:
        attention = _plain_attention(spec["classes"].get(_ATTENTION))
        # CPU mode would ask the training script which attention to take.
        with patched(LocalSpecProvider, core_attention=lambda _: attention or DotProductAttention):
            module_spec = default_layer_spec(GPTModelConfig(transformer=self.config), None)
        if hasattr(module_spec, "layer_specs"):
            module_spec = module_spec.layer_specs[number - 1]
        if attention:
            module_spec.submodules.self_attention.submodules.core_attention = attention
        layer: nn.Module = build_module(
            module_spec, config=self.config, layer_number=number, pg_collection=self.groups
        )
        return layer.to(self.device)

    def _output_layer(self, spec: LayerSpec) -> nn.Module:
        outputs, inputs = spec["parameters"]["weight"]["shape"]
        linear: nn.Module = tensor_parallel.ColumnParallelLinear(
            inputs, outputs, config=self.config, init_method=self.config.init_method, bias=False
        )
        return linear


def _plain_attention(class_name: str | None) -> type[nn.Module] | None:
    """Returns the attention class of this name, or None if it is for Megatron's default spec to choose."""
    if class_name == "GatheringAttention":
        from megatron_sdc.lab.cpu.emulation.attention import GatheringAttention

        return GatheringAttention
    return DotProductAttention if class_name == "DotProductAttention" else None


def _reshape(parameter: nn.Parameter, saved: Mapping[str, Any], device: torch.device) -> None:
    """Gives a parameter the shape, dtype and gradient buffer that it had in the job."""
    parameter.data = torch.zeros(saved["shape"], dtype=decoded(saved["dtype"]), device=device)
    parameter.requires_grad_(saved["requires_grad"])
    if dtype := decoded(saved["main_grad"]):
        vars(parameter).update(
            main_grad=torch.zeros_like(parameter, dtype=dtype), grad_added_to_main_grad=False
        )
