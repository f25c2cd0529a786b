"""A training script that arms and disarms faults on its model's attention, and notes what each changes."""

import json
from pathlib import Path

import torch
from megatron.core.utils import unwrap_model
from train import adapt_to_flags

from megatron_sdc import SDCError
from megatron_sdc.lab.demo import train_gpt
from megatron_sdc.lab.faults.callback import InjectionCallback
from megatron_sdc.mcore.compat.state import steps_done

NAMES = ("output", "query", "key", "value")
KERNELS = [
    f"module=attention_{kernel},phase={phase}"
    for kernel in ("scores", "context")
    for phase in ("forward", "input_grad")
]
REFUSED = ["phase=fp8_input,pattern=zero", "pattern=flip:mantissa:7", "module=attention_score,pattern=zero"]


def both_passes(attention):
    *inputs, gradient = torch.randn(4, 32, 2, 4, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    output = attention(*inputs, None)
    return output, *torch.autograd.grad(output, inputs, gradient.flatten(2))


class Rearming:
    def on_train_start(self, context):
        attention = unwrap_model(context.model[0]).decoder.layers[1].self_attention.core_attention.eval()
        healthy, found = both_passes(attention), {}

        def changed():
            results = zip(NAMES, both_passes(attention), healthy, strict=True)
            return {name: int((a != b).sum()) for name, a, b in results if not torch.equal(a, b)}

        for kernel in KERNELS:
            callback = InjectionCallback(
                [f"rank=0,layer=1,{kernel},pattern=flip:sign,index=1120"], None, steps_done
            )
            for _ in range(2):
                callback.arm(context.model, context.optimizer)
                callback.injector.begin_step(1)
                found.setdefault(kernel, []).append([changed(), callback.injector.strike_log()])
                callback.injector.begin_step(1)
                callback.disarm()
                assert changed() == {}
        for spec in REFUSED:
            try:
                InjectionCallback([f"rank=0,{spec}"], None, steps_done).arm(context.model, context.optimizer)
            except SDCError as error:
                found[spec] = str(error)
        attention.train()
        Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    adapt_to_flags()
    train_gpt.main([Rearming()])
