"""Each cell of the support table on GPUs. The soak does the same on CPU."""

import functools

import pytest

from helpers.matrix import GPU_KERNELS, cells

# FP8's blocks need larger matrices than the other tests have.
LARGER = "--hidden-size 512 --seq-length 256 --max-position-embeddings 256"


@pytest.mark.parametrize("cell", cells(GPU_KERNELS), ids=str)
def test_a_cell_is_clean_until_a_rank_fails(train, cell):
    # A cell chooses its own kernels.
    job = cell.run(functools.partial(train, repeating=False), 8, flags=LARGER)
    cell.assert_passed(job, 8)
    assert job.verdict["devices"][0].startswith("GPU-")
