"""A layer's core attention, Megatron's own or Transformer Engine's, as an `Attention`."""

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
    """Yields, by layer, each causal attention whose exact answers the known-answer test can work out."""
    for name, layer in layers.items():
        self_attention = getattr(layer, "self_attention", None)
        module = getattr(self_attention, "core_attention", None)
        if module is None or getattr(self_attention, "attn_mask_type", None) != AttnMaskType.causal:
            continue
        config = layer.config
        if config.softmax_type != "vanilla" or any(getattr(config, o, None) for o in _OTHER_ARITHMETIC):
            continue
        if config.context_parallel_size == 1 or _is_emulated(module) or hasattr(module, "cp_group"):
            yield name, CoreAttention(module, config, layer.layer_number, replaying)


def _is_emulated(module: nn.Module) -> bool:
    """Returns whether this is CPU mode's attention, which gathers keys and values and calls Megatron's."""
    return getattr(module, "emulates_context_parallelism", False)


class CoreAttention:
    """Implements `Attention`."""

    def __init__(self, module: nn.Module, config: Any, layer_number: int, replaying: Replaying) -> None:
        self._module = module
        self._replaying = replaying
        self.dtype: torch.dtype = config.params_dtype
        self.heads: int = config.num_attention_heads // config.tensor_model_parallel_size
        self.groups: int = max(1, config.num_query_groups // config.tensor_model_parallel_size)
        self.features: int = config.kv_channels
        self.scale: float = config.softmax_scale or self.features**-0.5
        self.scales_once = not config.apply_query_key_layer_scaling
        self.reach = sys.maxsize
        has_window = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        if has_window and config.window_size[0] >= 0:
            self.reach = config.window_size[0] + 1

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context_gradient: Tensor) -> Sequence[Tensor]:
        module = self._module
        inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        mask = None
        if isinstance(module, DotProductAttention):
            seen = torch.ones(1, 1, len(query), len(key), dtype=torch.bool, device=query.device).tril_()
            mask = seen.triu_(1 - min(self.reach, len(key))).logical_not_()
        # Through the class: no hook fires, and the emulation gathers nothing.
        kind: Any = DotProductAttention if _is_emulated(module) else type(module)
        # Without its group, the engine's attention takes this rank's tokens for a whole sequence.
        alone = patched(module, cp_group=None) if hasattr(module, "cp_group") else contextlib.nullcontext()
        with self._replaying(module), _without_dropout(module), alone:
            context = kind.forward(module, *inputs, mask, attn_mask_type=AttnMaskType.causal)
            gradients = torch.autograd.grad(context, inputs, context_gradient.view(context.shape))
        return context.detach().reshape(query.shape), *gradients


@contextlib.contextmanager
def _without_dropout(root: nn.Module) -> Iterator[None]:
    """Turns dropout off without calling `eval`, which may select kernels that have no backward."""
    with contextlib.ExitStack() as stack:
        for module in root.modules():
            if isinstance(module, nn.Dropout):
                stack.enter_context(patched(module, p=0.0))
            elif isinstance(vars(module).get("attention_dropout"), float):
                stack.enter_context(patched(module, attention_dropout=0.0))
        yield
