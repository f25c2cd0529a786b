"""Stands in for the Hugging Face hub, from which Bridge's recipes take their models' configs.

Bridge's own conversion still runs, on the default config of the model's class in `transformers`. So Bridge
decides what is hybrid and which attention is used. Sizes are not the real models', and do not affect a tier.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import transformers
from megatron.bridge import AutoBridge


class Model(NamedTuple):
    """What stands in for the config of each model whose name on the hub begins alike."""

    prefix: str
    model_type: str
    architecture: str
    traits: dict[str, Any] = {}  # noqa: RUF012
    """The fields that differ from the defaults of `transformers`."""


_MTP = {"num_nextn_predict_layers": 1}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
_V4 = _MTP | {"rope_parameters": _YARN}
_GLM5 = {"indexer_rope_interleave": True}
_NEMOTRON = _MTP | {"mtp_layers_block_type": ["attention", "moe"]}
# Its recipes deal this many layers out to the pipeline's stages.
_ULTRA = _NEMOTRON | {"layers_block_type": ["mamba", "moe", "attention"] * 36}

# The traits are model-labelled, from the source of Bridge's recipes and conversions, and not from the hub.
# The first that matches is taken.
MODELS = [
    Model("deepseek-ai/DeepSeek-V3", "deepseek_v3", "DeepseekV3ForCausalLM", _MTP),
    Model("deepseek-ai/DeepSeek-V4-Flash", "deepseek_v4", "DeepseekV4ForCausalLM", _V4),
    Model(
        "deepseek-ai/DeepSeek-V4-Pro", "deepseek_v4", "DeepseekV4ForCausalLM", _V4 | {"num_hidden_layers": 61}
    ),
    Model("meta-llama/", "llama", "LlamaForCausalLM"),
    Model("moonshotai/Kimi-K2", "deepseek_v3", "KimiK2ForCausalLM", {"num_nextn_predict_layers": 0}),
    Model("nvidia/NVIDIA-Nemotron-3-Nano", "nemotron_h", "NemotronHForCausalLM"),
    Model("nvidia/NVIDIA-Nemotron-3-Ultra", "nemotron_h", "NemotronHForCausalLM", _ULTRA),
    Model("nvidia/NVIDIA-Nemotron-3", "nemotron_h", "NemotronHForCausalLM", _NEMOTRON),
    Model("openai/gpt-oss", "gpt_oss", "GptOssForCausalLM"),
    Model("Qwen/Qwen2", "qwen2", "Qwen2ForCausalLM"),
    Model("Qwen/Qwen3-30B-A3B", "qwen3_moe", "Qwen3MoeForCausalLM"),
    Model("Qwen/Qwen3-235B-A22B", "qwen3_moe", "Qwen3MoeForCausalLM"),
    Model("Qwen/Qwen3-Next", "qwen3_next", "Qwen3NextForCausalLM"),
    Model("Qwen/Qwen3-", "qwen3", "Qwen3ForCausalLM"),
    Model("Qwen/Qwen3.5-9B", "qwen3_5", "Qwen3_5ForConditionalGeneration"),
    Model("Qwen/Qwen3.5-35B", "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
    Model("Qwen/Qwen3.8", "qwen4_exp_text", "Qwen4ExpForCausalLM"),
    Model("zai-org/GLM-4.5", "glm4_moe", "Glm4MoeForCausalLM", _MTP),
    Model("zai-org/GLM-5.2", "glm_moe_dsa", "GlmMoeDsaForCausalLM", _GLM5 | {"index_topk_freq": 2}),
    Model("zai-org/GLM-5", "glm_moe_dsa", "GlmMoeDsaForCausalLM", _GLM5),
]


@contextlib.contextmanager
def offline(**sizes: Any) -> Iterator[None]:
    """Answers the recipes that run inside from `MODELS`. `sizes` are further fields of each config."""

    def config_of(name: str, **options: Any) -> Any:
        for model in MODELS:
            if name.startswith(model.prefix):
                fields = {"architectures": [model.architecture], **copy.deepcopy(model.traits), **sizes}
                return transformers.AutoConfig.for_model(model.model_type, **fields)
        raise LookupError(f"nothing stands in for {name}")

    def bridge_of(name: str, **options: Any) -> Any:
        return AutoBridge.from_hf_config(config_of(name))

    with (
        mock.patch.object(AutoBridge, "from_hf_pretrained", bridge_of),
        mock.patch.object(transformers.AutoConfig, "from_pretrained", config_of),
    ):
        yield
