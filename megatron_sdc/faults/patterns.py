"""What a fault does to a tensor's values."""

import math

import torch
from torch import Tensor

from megatron_sdc.faults.spec import Pattern

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bit_patterns(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


def corrupted(tensor: Tensor, pattern: Pattern, index: int, generator: torch.Generator) -> Tensor:
    """A changed copy. `index` picks the element or the column, and wraps around."""
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    values = result.view(-1)
    bits = bit_patterns(values)
    first, second = index % len(values), (index + 1) % len(values)
    sign_bit = 1 << 8 * tensor.element_size() - 1
    operand = (pattern.bits ^ sign_bit) - sign_bit
    match pattern.kind:
        case "bits":
            bits[first] ^= operand
        case "stride":
            stride = min(pattern.stride, len(values))
            bits[first % stride :: stride] ^= operand
        case "swap":
            bits[[first, second]] = bits[[second, first]]
        case "pair":
            bits[first] += operand
            bits[second] -= operand
        case "nan":
            values[first] = math.nan
        case "scale":
            values[first] *= pattern.factor
        case "column":
            result[..., index % result.shape[-1]] *= pattern.factor
        case "noise":
            noise = torch.randn(len(values), generator=generator).to(values.device)
            values.copy_(values.float() * (1 + pattern.factor * noise))
    return result
