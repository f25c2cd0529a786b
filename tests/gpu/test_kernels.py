"""The Triton kernels on a GPU."""

import sys

import pytest
import torch

from helpers import SCRIPTS
from helpers.processes import run_command
from helpers.scripts.kernel_cases import PARTS
from megatron_sdc.kernels.verification import verify_kernels

KERNEL_CASES = SCRIPTS / "kernel_cases.py"


@pytest.mark.parametrize("part", PARTS)
def test_kernel_on_a_gpu_gives_the_cpu_bits(part):
    verify_kernels(torch.device("cuda"))
    code, output = run_command([sys.executable, KERNEL_CASES, part, "cuda"])
    assert (code, output.splitlines()[-1]) == (0, "equal"), output
