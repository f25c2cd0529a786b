"""The tests' training script, which also uses the engine adapter on the first layer in every step."""

import functools
import runpy
from pathlib import Path

import torch
from megatron.core.models.gpt import GPTModel

from megatron_sdc.mcore import replay_state, te


def replay_first_layer(model):
    """Before the step's first forward pass: it must give what the real one then gives."""
    layer, config = model.decoder.layers[0], model.config

    def run_in_backward(linear, module, args, output):
        def run(gradient):
            print(f"ran a linear on {tuple(linear.run(linear.operands(args, gradient))['output'].shape)}")

        if output[0].requires_grad:
            output[0].register_hook(run)

    def replay(module, args, kwargs):
        if not layer.mlp.linear_fc1.is_first_microbatch:
            return
        saved, generators = te.scales(layer), replay_state.rng_state()
        with te.replaying(layer), torch.enable_grad(), te.autocast(config, 1):
            outputs.append(layer.forward(*args, **kwargs)[0])
        te.set_scales(layer, saved)
        replay_state.set_rng_state(generators)

    def compare(module, args, output):
        if outputs:
            assert torch.equal(outputs.pop(), output[0])
            print("the replay matched")

    outputs = []
    layer.register_forward_pre_hook(replay, with_kwargs=True)
    layer.register_forward_hook(compare)
    for linear in filter(None, (te.linear_of(module, config, 1) for module in layer.modules())):
        linear.module.register_forward_hook(functools.partial(run_in_backward, linear))


if __name__ == "__main__":

    def build_and_watch(model, *args, **kwargs):
        build_model(model, *args, **kwargs)
        replay_first_layer(model)

    build_model, GPTModel.__init__ = GPTModel.__init__, build_and_watch
    runpy.run_path(str(Path(__file__).with_name("train.py")), run_name="__main__")
