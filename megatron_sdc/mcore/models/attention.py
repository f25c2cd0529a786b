"""A layer's core attention, Megatron's own or the engine's, as an `Attention`."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn

from megatron_sdc.interfaces import Attention
from megatron_sdc.lab.cpu.emulation.attention import GatheringAttention
from megatron_sdc.mcore.patch import patched

type Replaying = Callable[[nn.Module], AbstractContextManager[None]]

# These change the softmax, the number format or the heads' shapes, so that the answers are not known.
_OTHER_ARITHMETIC = (
    "attn_logit_softcapping",
    "fp8_dot_product_attention",
    "fp8_multi_head_attention",
    "multi_latent_attention",
)


def attentions_of(layers: Mapping[str, Any], replaying: Replaying) -> Iterator[tuple[str, Attention]]:
    for name, layer in layers.items():
        owner = getattr(layer, "self_attention", None)
        module, config = getattr(owner, "core_attention", None), layer.config
        if module is None or getattr(owner, "attn_mask_type", None) != AttnMaskType.causal:
            continue
        is_plain = config.softmax_type == "vanilla" and not any(
            getattr(config, o, None) for o in _OTHER_ARITHMETIC
        )
        if is_plain and (config.context_parallel_size == 1 or isinstance(module, GatheringAttention)):
            yield name, CoreAttention(module, config, layer.layer_number, replaying)


class CoreAttention:
    def __init__(self, module: nn.Module, config: Any, layer_number: int, replaying: Replaying) -> None:
        self._module, self._replaying = module, replaying
        self.dtype: torch.dtype = config.params_dtype
        self.heads: int = config.num_attention_heads // config.tensor_model_parallel_size
        self.groups: int = max(1, config.num_query_groups // config.tensor_model_parallel_size)
        self.features: int = config.kv_channels
        self.scale: float = config.softmax_scale or self.features**-0.5
        self.scales_once = not config.apply_query_key_layer_scaling
        has_window = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.reach: int = (
            config.window_size[0] + 1 if has_window and config.window_size[0] >= 0 else sys.maxsize
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context_gradient: Tensor) -> Sequence[Tensor]:
        module, mask = self._module, None
        inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        if isinstance(module, DotProductAttention):
            seen = torch.ones(1, 1, len(query), len(key), dtype=torch.bool, device=query.device).tril_()
            mask = seen.triu_(1 - min(self.reach, len(key))).logical_not_()
        # Through the class: no hook fires, and the emulation gathers nothing.
        kind: Any = DotProductAttention if isinstance(module, GatheringAttention) else type(module)
        with self._replaying(module), _without_dropout(module):
            context = kind.forward(module, *inputs, mask, attn_mask_type=AttnMaskType.causal)
            gradients = torch.autograd.grad(context, inputs, context_gradient.view(context.shape))
        return context.detach().reshape(query.shape), *gradients


@contextlib.contextmanager
def _without_dropout(root: nn.Module) -> Iterator[None]:
    """Not by `eval`, which may select kernels that have no backward."""
    with contextlib.ExitStack() as stack:
        for module in root.modules():
            if isinstance(module, nn.Dropout):
                stack.enter_context(patched(module, p=0.0))
            elif isinstance(vars(module).get("attention_dropout"), float):
                stack.enter_context(patched(module, attention_dropout=0.0))
        yield
