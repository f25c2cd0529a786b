"""The injector, armed on plain tensors."""

import torch

from megatron_sdc.lab.faults import strike_log
from megatron_sdc.lab.faults.injector import Injector
from megatron_sdc.lab.faults.spec import parse_fault

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}


def armed(*specs, path=None):
    injector = Injector(log=strike_log.StrikeLog(path))
    for number, spec in enumerate(specs):
        injector.add(parse_fault(f"rank=0,{spec}"), f"site {number}")
    injector.begin_step(1)
    return injector


def struck(spec, tensor):
    injector = armed(spec)
    injector.sites[0].visit(tensor)
    return tensor, injector.strike_log()


def site_of(spec):
    injector = Injector()
    site = injector.add(parse_fault(f"rank=0,{spec}"), "a test")
    injector.begin_step(1)
    return injector, site
