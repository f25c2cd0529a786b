"""CPU mode's kernels for Mamba and the gated delta net compute what the recurrences define."""

import torch
from megatron.core.ssm.gated_delta_net.gdn import torch_chunk_gated_delta_rule
from torch.nn import functional

from megatron_sdc.lab.cpu.emulation import mixers


def draws():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


def test_the_scan_is_mambas_recurrence():
    draw = draws()
    projected, weight, bias = draw(9, 8 + 20 + 4), draw(20, 4), draw(20)
    step_bias, rates, skip = draw(4), -draw(4).exp(), draw(4)
    gates, mixed, steps = projected.split([8, 20, 4], -1)
    mixed = functional.silu(functional.conv1d(mixed.T, weight[:, None], bias, padding=3, groups=20)).T[:9]
    state, expected = torch.zeros(4, 2, 3), []
    for gate, row, step in zip(gates, mixed, functional.softplus(steps + step_bias), strict=True):
        x = row[:8].view(4, 2)
        write, read = row[8:].view(2, 2, 1, 3).repeat_interleave(2, 1)
        state = state * (step * rates).exp().view(4, 1, 1) + (step[:, None] * x)[..., None] * write
        expected.append(((state * read).sum(-1) + skip[:, None] * x).flatten() * functional.silu(gate))
    found = mixers.split_conv1d_scan(
        projected[None], weight, bias, step_bias, rates, D=skip, headdim=2, ngroups=2
    )
    torch.testing.assert_close(found[0], torch.stack(expected), rtol=1e-4, atol=1e-4)


def test_the_delta_rule_is_that_of_megatrons_reference():
    draw = draws()
    queries, keys = mixers.l2norm(draw(2, 2, 9, 3, 4))
    operands = queries, keys, draw(2, 9, 3, 5), -draw(2, 9, 3).exp(), draw(2, 9, 3).sigmoid()
    torch.testing.assert_close(
        mixers.gated_delta_rule(*operands)[0], torch_chunk_gated_delta_rule(*operands)[0]
    )
