"""The injector strikes a GPU's tensors as it does the CPU's."""

import pytest
import torch

from helpers.faults import DTYPES, struck
from megatron_sdc.lab.faults.patterns import bit_patterns


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("shape", ["element", "lane:7", "tile:4x8"])
@pytest.mark.parametrize("pattern", ["flip:any", "stuck:sign:0:1", "zero", "nan", "scale:3", "noise:0.1"])
def test_a_gpu_gets_the_same_strikes(name, shape, pattern):
    values = torch.randn(24, 16, generator=torch.Generator().manual_seed(0)).to(DTYPES[name]).t()
    spec = f"pattern={pattern},shape={shape},density=0.3"
    (on_gpu, gpu_log), (on_cpu, cpu_log) = struck(spec, values.cuda()), struck(spec, values)
    assert torch.equal(bit_patterns(on_gpu).cpu(), bit_patterns(on_cpu))
    assert gpu_log == cpu_log != []
