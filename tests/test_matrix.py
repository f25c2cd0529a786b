"""Each cell of the support table on GPUs. conftest.py prints the table. The soak does the same on CPU."""

import sys
from pathlib import Path

import pytest
from jobs import run_command
from matrix import GPU_KERNELS, cells

# FP8's blocks need larger matrices than the other tests have.
LARGER = "--hidden-size 512 --seq-length 256 --max-position-embeddings 256"


@pytest.mark.parametrize("device", [pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("cell", cells(GPU_KERNELS), ids=str)
def test_a_cell_is_clean_until_a_rank_fails(train, cell):
    job = cell.run(train, 8, flags=LARGER)
    cell.assert_passed(job, 8)
    assert job.verdict["devices"][0].startswith("GPU-")


def test_the_soak_prints_its_table_and_counts():
    soak = Path(__file__).with_name("soak.py")
    code, output = run_command([sys.executable, soak, "--steps", "5", "--only", "TP4 / jittering / FP16"])
    assert code == 0, output
    assert "| TP4 | jittering | not run | not run | CPU | not run |" in output
    assert "healthy steps with jittering kernels: 5\nincidents in them: 0\n" in output
