"""The kernel switches can be read however a script has set them."""

import sys

import pytest

from helpers.processes import run_command


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["allow_tf32 = True", "fp32_precision = 'tf32'"])
def test_tf32_is_seen_through_both_of_torchs_switches(setting):
    program = (
        f"import torch; torch.backends.cuda.matmul.{setting}\n"
        "from megatron_sdc.kernels.switches import kernel_switches\n"
        "assert kernel_switches()['matmul']['allow_tf32'] is True"
    )
    code, output = run_command([sys.executable, "-c", program])
    assert code == 0, output
