import math
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron_sdc.peers.offsets import ring_offsets
from megatron_sdc.peers.parcel import pack, unpack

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
    parcel = pack(torch.ones(3), CPU)
    unpack(parcel).zero_()
    assert unpack(parcel).tolist() == [1, 1, 1]


def test_a_tensor_that_appears_twice_is_stored_once():
    mask = torch.ones(100_000, dtype=torch.bool)
    parcel = pack([mask] * 8, CPU)
    assert len(parcel) < 110_000
    assert all(torch.equal(copy, mask) for copy in unpack(parcel))


def test_objects_do_not_travel():
    with pytest.raises(TypeError, match="PosixPath cannot be sent"):
        pack({"source": Path("x")}, CPU)
