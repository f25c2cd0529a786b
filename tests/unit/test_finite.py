"""One NaN or Inf is found wherever it is in a tensor."""

import math

import pytest
import torch

from megatron_sdc.state.finite import are_finite, first_non_finite


@pytest.mark.also_on_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_value_that_is_not_finite_is_found_at_any_place(device, dtype):
    place = torch.device("cuda" if device == "gpu" else "cpu")
    largest = torch.full((200_003,), torch.finfo(dtype).max, dtype=dtype, device=place)
    assert first_non_finite({"largest": largest}) is None
    for index in (0, 1, 65_536, 200_002):
        for value in (math.nan, math.inf, -math.inf):
            damaged = largest.clone()
            damaged[index] = value
            tensors = {"largest": largest, "damaged": damaged}
            assert (first_non_finite(tensors), bool(are_finite(tensors, place))) == ("damaged", False)
