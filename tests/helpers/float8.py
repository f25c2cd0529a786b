"""Transformer Engine's linears, and passes through them. They need `helpers.engine.on_engine`."""

import functools

import torch
from megatron.core.transformer import TransformerConfig

from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.mcore import te

RECIPES = ["delayed", "tensorwise", "blockwise", "mxfp8"]
KINDS = ["plain", "with_norm", "grouped"]
INPUTS, OUTPUTS, TOKENS = 160, 96, 96
SPLITS = [32, 64]


def config_with(**options):
    """Set afterwards, because Megatron refuses many of them without a GPU's libraries."""
    config = TransformerConfig(num_layers=2, hidden_size=64, num_attention_heads=4)
    vars(config).update(options)
    return config


def fp8_config(recipe="delayed", **options):
    return config_with(fp8=recipe and "hybrid", fp8_recipe=recipe, fp8_amax_history_len=4, **options)


def random(*shape):
    return torch.randn(shape).bfloat16()


def build(kind="plain", fused=True):
    import transformer_engine.pytorch as engine

    make = {
        "plain": engine.Linear,
        "with_norm": engine.LayerNormLinear,
        "with_rms_norm": functools.partial(engine.LayerNormLinear, normalization="RMSNorm"),
        "grouped": functools.partial(engine.GroupedLinear, len(SPLITS)),
    }[kind]
    module = make(INPUTS, OUTPUTS, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=fused)
    for parameter in module.parameters():
        parameter.data.normal_()
        if parameter.dim() == 2:
            parameter.main_grad = torch.ones(parameter.shape)
    return module


def arguments(module):
    inputs = random(TOKENS, INPUTS).requires_grad_()
    return (inputs, SPLITS) if hasattr(module, "num_gemms") else (inputs,)


def both_passes(module, config, args, gradient, is_first=True):
    with te.autocast(config, 1):
        output = module(*args, is_first_microbatch=is_first)
    return output.detach(), torch.autograd.grad(output, args[0], gradient)[0]


def train_once(module, config, is_first=True):
    return both_passes(module, config, arguments(module), random(TOKENS, OUTPUTS), is_first)


def bits(tree):
    return pack(tree, torch.device("cpu")).numpy().tobytes()


def travelled(tree):
    return unpack(pack(tree, torch.device("cpu")))
