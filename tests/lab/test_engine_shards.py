"""CPU mode's casts of a master's shards, and the parts of FP8 weights that replicas compare."""

import pytest
import torch
import torch.distributed as dist

from helpers.engine import on_engine
from megatron_sdc.lab.cpu.engine import scaling

pytestmark = pytest.mark.slow


def quantizer_of(recipe):
    import transformer_engine.pytorch as te
    import transformer_engine_torch as tex

    dtype = tex.DType.kFloat8E4M3
    if recipe == "mxfp8":
        return te.MXFP8Quantizer(dtype)
    return te.Float8BlockQuantizer(dtype, rowwise=True, columnwise=True, block_scaling_dim=int(recipe[0]))


@pytest.mark.parametrize("recipe", ["2D blocks", "mxfp8"])
@on_engine
def test_shards_that_end_inside_blocks_give_the_bytes_of_the_whole(recipe):
    from unittest import mock

    from transformer_engine.pytorch.tensor import utils

    from megatron_sdc.mcore.te.weights import quantized_parts

    master = (torch.randn(160, 288) * torch.rand(160, 1) ** 8).bfloat16()
    weight = quantizer_of(recipe)(torch.zeros_like(master))
    seen = []

    def reduce(amaxes, **options):
        seen.append(amaxes.clone())
        amaxes.copy_(torch.stack(seen).amax(0))

    # The first round collects each shard's amaxes, and the second casts with those of all.
    with mock.patch.object(dist, "all_reduce", reduce):
        for start, end in [(0, 1000), (1000, 40007), (40007, master.numel())] * 2:
            utils.cast_master_weights_to_fp8([weight], [master.view(-1)[start:end].float()], [start], None)
    utils.post_all_gather_processing(weight)
    assert not torch.equal(seen[0], seen[1])
    found, expected = quantized_parts(weight), quantized_parts(quantizer_of(recipe)(master))
    assert len(found) == 4
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "shapes"),
    [("1D blocks", [(3, 160), (2, 288)]), ("2D blocks", [(2, 3), (3, 2)]), ("mxfp8", [(160, 9), (5, 288)])],
)
@on_engine
def test_every_scale_is_compared_and_no_padding(recipe, shapes):
    from megatron_sdc.mcore.te.weights import quantized_parts

    parts = quantized_parts(quantizer_of(recipe)(torch.randn(160, 288)))
    assert [parts[f"{side}_scale_inv"].shape for side in ("rowwise", "columnwise")] == shapes


def test_mxfp8s_scales_at_the_ends_of_their_range():
    ratios = [0, 2.0**-130, 2.0**-127, 1.5 * 2.0**-127, 2.0**-126, 1, 1.01, 1.5 * 2.0**127, torch.inf]
    assert scaling.mx_exponents(torch.tensor(ratios), 1).tolist() == [0, 0, 0, 1, 1, 127, 128, 254, 254]
    exponents = torch.tensor([[0], [254], [255]], dtype=torch.uint8)
    factors = scaling.mx_factors(exponents, (3, 1), columnwise=False).view(-1)
    assert factors[:2].tolist() == [2.0**-127, 2.0**127] and factors[2].isnan()
