"""Emulated FP8 linears, and passes through them."""

import torch
from megatron.core.transformer import TransformerConfig
from torch import nn

from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.lab.cpu.emulation.linear import EmulatedLayerNormLinear, EmulatedLinear
from megatron_sdc.lab.cpu.emulation.linear_grouped import EmulatedGroupedLinear
from megatron_sdc.mcore import te

RECIPES = ["delayed", "tensorwise", "blockwise", "mxfp8"]
KINDS = ["plain", "with_norm", "grouped"]
INPUTS, OUTPUTS, TOKENS = 160, 96, 48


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
    weights = [nn.Parameter(random(OUTPUTS, INPUTS)) for _ in range(2)]
    biases = [nn.Parameter(random(OUTPUTS)) for _ in range(2)]
    for weight in weights:
        weight.main_grad = torch.ones(weight.shape)
    if kind == "grouped":
        return EmulatedGroupedLinear(weights, biases, fuse_wgrad_accumulation=fused)
    linear = EmulatedLinear if kind == "plain" else EmulatedLayerNormLinear
    return linear(weights[0], biases[0], fuse_wgrad_accumulation=fused)


def arguments(module):
    inputs = random(TOKENS, INPUTS).requires_grad_()
    return (inputs, [16, TOKENS - 16]) if isinstance(module, EmulatedGroupedLinear) else (inputs,)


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
