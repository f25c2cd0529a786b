"""Rings of peers, and the packed buffers that they send."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.comm.ring import Ring
from megatron_sdc.comm.topology import Layout, ring_offsets

CPU = torch.device("cpu")


@pytest.mark.parametrize("per_node", [1, 2, 4, 8])
@pytest.mark.parametrize("nodes", [1, 2, 3, 4, 5, 16])
def test_offsets_connect_the_ring_and_leave_the_node(nodes, per_node):
    size = nodes * per_node
    offsets = ring_offsets([f"n{rank // per_node}" for rank in range(size)])
    assert len(set(offsets)) == min(3, size - 1)
    assert all(0 < offset < size for offset in offsets)
    assert math.gcd(size, *offsets) == 1
    if nodes > 2:
        assert all(
            i // per_node != (i + offset) % size // per_node for i in range(size) for offset in offsets
        )


def megatrons_layout(tensor, replicas, stages):
    ranks = range(tensor * replicas * stages)
    return Layout.of([rank // (tensor * replicas) for rank in ranks], [[r - r % tensor] for r in ranks])


def test_model_parallel_groups_are_the_ranks_that_any_chain_of_groups_joins():
    tensor_and_expert = [[rank - rank % 2, rank - rank % 4 + rank % 2] for rank in range(8)]
    assert Layout.of([0] * 8, tensor_and_expert).stages == (((0, 1, 2, 3), (4, 5, 6, 7)),)
    layout = megatrons_layout(2, 2, 2)
    assert layout.stages == (((0, 1), (2, 3)), ((4, 5), (6, 7)))
    assert layout.counterpart(5, 2) == 7


def test_shards_too_few_to_vote_borrow_the_other_replicas():
    assert megatrons_layout(2, 2, 1).shard_rings() == (((0,), (1,), (2,), (3,)),)
    assert megatrons_layout(3, 2, 1).shard_rings() == (((0,), (1,), (2,)), ((3,), (4,), (5,)))


@pytest.mark.parametrize(
    "shape", [(1, 16, 1), (2, 8, 2), (4, 6, 2), (8, 3, 4), (2, 64, 1), (16, 2, 1)], ids=str
)
def test_every_audit_peer_is_on_another_node(shape):
    layout = megatrons_layout(*shape)
    nodes = [f"n{rank // 8}" for rank in sorted(layout.stage_and_replica)]
    for rank, node in enumerate(nodes):
        ring = Ring(layout.stages, SimpleNamespace(rank=rank), nodes)
        assert node not in {nodes[ring.peer_at(offset)] for offset in ring.audit_offsets}


def test_plain_values_travel():
    tree = {"a": (1, 2.5, None, True, "ü"), 3: [b"", b"\0\1", -(2**70)], "dict": {"tensor": [0, 1]}}
    assert unpack(pack(tree, CPU)) == tree


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1).bfloat16().requires_grad_(),
        torch.tensor([True, False, True]),
        torch.tensor(7),
        torch.zeros(0, 3),
        torch.arange(5.0).to(torch.float8_e4m3fn),
    ],
    ids=lambda tensor: str(tensor.dtype),
)
def test_tensors_keep_values_layout_and_gradient_flag(tensor):
    _, copy = unpack(pack([b"odd", tensor], CPU))
    assert torch.equal(copy.float(), tensor.float())
    assert (copy.dtype, copy.stride(), copy.requires_grad) == (
        tensor.dtype,
        tensor.stride(),
        tensor.requires_grad,
    )


def test_numpy_values_travel():
    array, scalar = unpack(pack([np.arange(6).reshape(2, 3), np.float32(1.5)], CPU))
    assert (array.tolist(), scalar, type(scalar)) == ([[0, 1, 2], [3, 4, 5]], 1.5, np.float32)


def test_each_unpacking_is_a_fresh_copy():
    buffer = pack(torch.ones(3), CPU)
    unpack(buffer).zero_()
    assert unpack(buffer).tolist() == [1, 1, 1]


def test_a_tensor_that_appears_twice_is_stored_once():
    mask = torch.ones(100_000, dtype=torch.bool)
    buffer = pack([mask] * 8, CPU)
    assert len(buffer) < 110_000
    assert all(torch.equal(copy, mask) for copy in unpack(buffer))


def test_objects_do_not_travel():
    with pytest.raises(TypeError, match="PosixPath cannot be sent"):
        pack({"source": Path("x")}, CPU)
