"""Things that real scripts, kernels and machines do, which the injector does not cover."""

import os
import random
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.utils import unwrap_model
from megatron.training import get_train_state
from megatron.training.callbacks import Callback

from megatron_sdc.demo import train_gpt

after_loss = []


def forward_step(batches, model, **options):
    losses, loss_function = train_gpt.forward_step(batches, model, **options)

    def loss_with_quirks(output):
        results = loss_function(output)
        for quirk in after_loss:
            quirk(results[0])
        return results

    return losses, loss_with_quirks


class Quirks(Callback):
    def __init__(self, names):
        self.names = names

    def on_train_start(self, context):
        for name in self.names:
            globals()[name](unwrap_model(context.model[0]), context.model[0])


def step():
    return get_train_state().iteration + 1


def _change_batches(change):
    load = RerunDataIterator.__next__

    def changed(iterator):
        batch = load(iterator)
        if not iterator.replaying:
            change(batch)
        return batch

    RerunDataIterator.__next__ = changed


def _jitter_backward(module, rate=1.0):
    """Rounding noise in a module's backward on every rank, as from atomic additions."""
    noise = torch.Generator().manual_seed(dist.get_rank())

    def add_noise(gradient):
        if torch.rand((), generator=noise) >= rate:
            return gradient
        return gradient * (1 + 0.01 * torch.randn(gradient.shape, generator=noise)).to(gradient.dtype)

    def on_query(_, inputs):
        query = inputs[0].clone()
        query.register_hook(add_noise)
        return query, *inputs[1:]

    module.register_forward_pre_hook(on_query)


def noisy_attention_backward(model, ddp):
    for layer in model.decoder.layers:
        _jitter_backward(layer.self_attention.core_attention)


def fused_attention(model, ddp):
    """Another attention class than Megatron's own, whose backward now and then fails to repeat."""
    for layer in model.decoder.layers:
        attention = layer.self_attention.core_attention
        attention.__class__ = type("FusedAttention", (type(attention),), {})
        _jitter_backward(attention, rate=0.05)


def growing_buffers(model, ddp):
    """A cache and a saved buffer that the first forward replaces by larger ones."""
    mlp = model.decoder.layers[0].mlp

    def register(size):
        mlp.register_buffer("cache", torch.zeros(size), persistent=False)
        mlp.register_buffer("table", torch.zeros(size))

    register(2)
    mlp.register_forward_pre_hook(lambda *_: register(5))


def unfaithful_replay(model, ddp):
    """Layers compute something else in a step's first call than in all later ones."""
    seen = set()

    def first_call_differs(module, inputs):
        is_first = (module, step(), len(passes)) not in seen
        seen.add((module, step(), len(passes)))
        return inputs[0] * (2 if is_first else 1)

    passes, finish = [], ddp.zero_grad_buffer
    ddp.zero_grad_buffer = lambda: (passes.append(None), finish())
    for layer in model.decoder.layers:
        layer.mlp.register_forward_pre_hook(first_call_differs)


def hidden_state(model, ddp):
    """Each layer's result depends on a counter that nothing can save or restore."""
    calls = []

    def drift(_, inputs):
        calls.append(None)
        return inputs[0] * (1 + len(calls) % 16 / 16)

    for layer in model.decoder.layers:
        layer.input_layernorm.register_forward_pre_hook(drift)


def running_buffer(model, ddp):
    """A module buffer that every forward reads and updates, like a running mean."""
    mlp = model.decoder.layers[0].mlp
    mlp.register_buffer("running", torch.zeros((), dtype=torch.bfloat16))

    def update(module, inputs):
        module.running += inputs[0].detach().abs().mean() / 8
        return inputs[0] + module.running.clone()

    mlp.register_forward_pre_hook(update)


def random_loader(model, ddp):
    """Loading a batch draws from the global generators, as augmentation does with no loader workers."""

    def augment(batch):
        batch["tokens"][0, :3] = torch.tensor([random.randrange(99), np.random.randint(99), 0])
        batch["tokens"][0, 2] = torch.randint(99, ())

    _change_batches(augment)


def batch_changed_in_place(model, ddp):
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].add_(1).remainder_(255).sum() and None)


def object_in_batch(model, ddp):
    _change_batches(lambda batch: batch.update(source=Path("shard-7")))


def object_in_one_batch(model, ddp):
    _change_batches(lambda batch: (dist.get_rank(), step()) == (1, 3) and batch.update(source=Path("x")))


def collective_in_loss(model, ddp):
    after_loss.append(lambda loss: dist.all_reduce(loss.detach().clone()))


def poisoned_sample(model, ddp):
    """At step 4, one of the last rank's samples gives NaN wherever it runs."""

    def poison(batch):
        if (dist.get_rank(), step()) == (dist.get_world_size() - 1, 4):
            batch["loss_mask"][0, 0] = torch.nan

    _change_batches(poison)


def _damage_reduction(ddp, times, value=torch.inf):
    finish = ddp.finish_grad_sync
    remaining = [None] * times

    def finish_with_damage(**options):
        finish(**options)
        if (dist.get_rank(), step()) == (0, 4) and remaining:
            remaining.pop()
            ddp.buffers[0].grad_data[0] = value
            print("reduction damaged")

    ddp.finish_grad_sync = finish_with_damage


def reduction_damaged_once(model, ddp):
    _damage_reduction(ddp, 1)


def reduction_slightly_damaged(model, ddp):
    _damage_reduction(ddp, 1, value=0.01)


def reduction_always_damaged(model, ddp):
    _damage_reduction(ddp, 99)


def _once_at(rank, at_step, model, action):
    pending = [action]

    def hook(*_):
        if (dist.get_rank(), step()) == (rank, at_step) and pending:
            pending.pop()()

    model.register_forward_pre_hook(hook)


def master_flipped(model, ddp):
    """Too low a bit to show in the 16-bit weight."""

    def flip():
        model.decoder.layers[1].mlp.linear_fc2.weight.main_param.data.view(torch.int32)[0, 0] ^= 1
        print("master flipped")

    _once_at(2, 3, model, flip)


def disk_fills_up(model, ddp):
    def fill():
        Path("sdc/events.jsonl").unlink()
        Path("sdc/events.jsonl").symlink_to("/dev/full")

    _once_at(0, 2, model, fill)


def _no_memory(model, is_short):
    """In step 3, some of rank 1's calls of a layer fail. Replays count as calls."""
    calls = []

    def fail(*_):
        calls.append(step())
        if (dist.get_rank(), step()) == (1, 3) and is_short(calls.count(3)):
            raise torch.OutOfMemoryError("no memory left")

    model.decoder.layers[0].mlp.register_forward_pre_hook(fail)


def no_memory_for_replay(model, ddp):
    _no_memory(model, lambda call: call == 3)


def no_memory_for_microbatch_replay(model, ddp):
    _no_memory(model, lambda call: call == 1)


def no_memory_for_hearing(model, ddp):
    _no_memory(model, lambda call: call > 3)


def rank_dies(model, ddp):
    _once_at(1, 3, model, lambda: os._exit(9))
