"""Things that real scripts, kernels and machines do, which the injector does not cover."""

import importlib
import os
import random
import signal
import sys
import types
from pathlib import Path

import counting
import fp8_quirks
import link_quirks
import monitoring_quirks
import numpy as np
import rare_quirks
import state_quirks
import torch
import torch.distributed as dist
import update_quirks
from megatron.core.fusions import fused_bias_swiglu
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.tensor_parallel import layers
from megatron.core.utils import unwrap_model

from megatron_sdc.lab.demo import train_gpt
from megatron_sdc.mcore import launch, replay_state, workload
from megatron_sdc.mcore.compat.state import steps_done

after_loss = []


def forward_step(batches, model, **options):
    losses, loss_function = train_gpt.forward_step(batches, model, **options)

    def loss_with_quirks(output):
        results = loss_function(output)
        for quirk in after_loss:
            quirk(results[0])
        return results

    return losses, loss_with_quirks


class Quirks:
    def __init__(self, names):
        self.names = names
        if "gpus_have_uuids" in names:
            names.remove("gpus_have_uuids")
            monitoring_quirks.gpus_have_uuids()

    def on_train_start(self, context):
        for name in filter(globals().get, self.names):
            for chunk in context.model:
                globals()[name](unwrap_model(chunk), chunk)

    def on_train_step_start(self, context):
        """Not before, since the plugin's own callback comes after the script's."""
        while self.names:
            if (name := self.names.pop()) not in globals():
                others = (
                    counting,
                    fp8_quirks,
                    link_quirks,
                    monitoring_quirks,
                    rare_quirks,
                    state_quirks,
                    update_quirks,
                )
                next(vars(module)[name] for module in others if name in vars(module))(context)


def step():
    return steps_done() + 1


def announcing_graphs(model, chunk):
    replay = torch.cuda.CUDAGraph.replay

    def announce(graph):
        print("a graph is replayed", flush=True)
        torch.cuda.CUDAGraph.replay = replay
        replay(graph)

    torch.cuda.CUDAGraph.replay = announce


def _change_batches(change):
    load = RerunDataIterator.__next__

    def changed(iterator):
        batch = load(iterator)
        if not iterator.replaying:
            change(batch)
        return batch

    RerunDataIterator.__next__ = changed


def _jitter(rate=1.0, since=1):
    """Rounding noise on every rank, as from atomic additions."""
    noise = torch.Generator().manual_seed(dist.get_rank())

    def add_noise(values):
        if step() < since or torch.rand((), generator=noise) >= rate:
            return values
        unit = torch.finfo(values.dtype).eps * torch.randn(values.shape, generator=noise).to(values.device)
        return (values.float() * (1 + unit)).to(values.dtype)

    return add_noise


def _jitter_backward(attention, **options):
    add_noise = _jitter(**options)

    def on_inputs(_, inputs):
        jittering = [value.clone() for value in inputs[:3]]
        for value in jittering:
            if value.requires_grad:
                value.register_hook(add_noise)
        return *jittering, *inputs[3:]

    attention.register_forward_pre_hook(on_inputs)


def noisy_attention_backward(model, ddp):
    for layer in model.decoder.layers:
        _jitter_backward(layer.self_attention.core_attention)


def noisy_from_step_4(model, ddp):
    for layer in model.decoder.layers:
        _jitter_backward(layer.self_attention.core_attention, since=4)


def rarely_noisy_attention_backward(model, ddp):
    for layer in model.decoder.layers:
        _jitter_backward(layer.self_attention.core_attention, rate=0.08, since=2)


def noisy_attention_until_step_2(model, ddp):
    add_noise = _jitter()
    for layer in model.decoder.layers:
        attention = layer.self_attention.core_attention
        attention.register_forward_hook(lambda _, inputs, output: add_noise(output) if step() <= 2 else None)


def noisy_mlp_forward(model, ddp):
    """As where experts' results are added up with atomics."""
    add_noise = _jitter()
    for layer in model.decoder.layers:
        layer.mlp.register_forward_hook(lambda _, inputs, outputs: (add_noise(outputs[0]), outputs[1]))


def _split_matmuls(since):
    """Rank 1 adds up two halves of each forward matmul, as another autotuned kernel would."""
    whole = layers._linear_forward

    def in_halves(inputs, weight, bias, output_dtype):
        if (dist.get_rank(), step() >= since) != (1, True):
            return whole(inputs, weight, bias, output_dtype)
        print("summed in another order")
        (first, second), halves = inputs.chunk(2, -1), weight.chunk(2, -1)
        return whole(first, halves[0], bias, output_dtype) + whole(second, halves[1], None, output_dtype)

    layers._linear_forward = in_halves


def other_matmul_order(model, ddp):
    _split_matmuls(since=1)


def other_matmul_order_from_step_4(model, ddp):
    _split_matmuls(since=4)


def other_gelu(model, ddp):
    """Rank 1's activation rounds once more, as another fusion would."""
    for layer in model.decoder.layers if dist.get_rank() == 1 else ():
        layer.mlp.activation_func = lambda x: x * (0.5 + 0.5 * torch.erf(x.float() / 2**0.5)).to(x.dtype)


def other_experts_sum(model, ddp):
    """Rank 1 adds up the probabilities' gradient in two halves, as a kernel that is tuned otherwise would."""
    whole = fused_bias_swiglu.weighted_swiglu_back

    def in_halves(gradient, inputs, weights):
        print("summed in another order")
        terms = fused_bias_swiglu.swiglu(inputs) * gradient.to(weights.dtype)
        total = sum(half.sum(-1, keepdim=True) for half in terms.chunk(2, -1))
        return whole(gradient, inputs, weights)[0], total.to(weights.dtype)

    if dist.get_rank() == 1:
        fused_bias_swiglu.weighted_swiglu_back = in_halves


def one_token_rerouted(model, ddp):
    """From step 3 on, rank 1's routers send one token elsewhere, as rounding can where two experts tie."""

    def tipped(gating):
        def other_gating(hidden):
            logits = gating(hidden)
            if step() < 3:
                return logits
            print("token rerouted")
            # The last choice and the runner-up of the first token trade places.
            shift = torch.zeros_like(logits)
            values, experts = logits[0, 0].detach().topk(3)
            shift[0, 0, experts[1:]] = values[1:].flip(0) - values[1:]
            return logits + shift

        return other_gating

    for layer in model.decoder.layers if dist.get_rank() == 1 else ():
        layer.mlp.router.gating = tipped(layer.mlp.router.gating)


def other_norm(model, ddp):
    """Rank 1's fused norms round some results the other way, before the engine casts them."""
    for module in model.modules() if dist.get_rank() == 1 else ():
        if hasattr(module, "layer_norm_weight"):
            module.eps *= 1.05


def _spoil(values):
    """Changes a few elements by a third to a half."""
    print("values spoilt")
    values.data.view(-1).view(torch.int16)[5:517:32] ^= 1 << 6


def bad_norm_backward(model, ddp):
    """From step 3 on, rank 1's kernel errs inside the engine's linears, after their FP8 matmul."""
    linears = sys.modules["transformer_engine.pytorch.module.layernorm_linear"]
    extension = linears.tex

    def layernorm_bwd(*args):
        results = extension.layernorm_bwd(*args)
        if dist.get_rank() == 1 and step() >= 3:
            _spoil(results[0])
        return results

    linears.tex = types.SimpleNamespace(**vars(extension) | {"layernorm_bwd": layernorm_bwd})


def bad_gelu(model, ddp):
    """From step 3 on, rank 1's activation errs, just before a cast."""

    def activation(values):
        results = torch.nn.functional.gelu(values)
        if dist.get_rank() == 1 and step() >= 3:
            _spoil(results)
        return results

    for layer in model.decoder.layers:
        layer.mlp.activation_func = activation


def bad_first_linear(model, ddp):
    """From step 3 on, rank 1 errs in the first layer's first linear, which has a norm fused in."""

    def spoil(_, inputs, outputs):
        if dist.get_rank() == 1 and step() >= 3:
            _spoil(outputs[0])

    model.decoder.layers[0].self_attention.linear_qkv.register_forward_hook(spoil)


def no_compiler(model, ddp):
    """Selective recomputation would build a C++ extension for this, which takes a minute."""
    from megatron.core.activation_policy.recompute import checkpointing

    def refill(freed, source):
        freed.untyped_storage().resize_(source.untyped_storage().nbytes()).copy_(source.untyped_storage())

    checkpointing._get_share_storage = lambda: refill


def _reverse_all_reduce(model, since):
    """The tensor-parallel group of rank 0 adds its ranks' parts from the last to the first."""
    all_reduce, tensor_group = dist.all_reduce, model.pg_collection.tp

    def reversed_sum(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if group is not tensor_group or op != dist.ReduceOp.SUM or step() < since:
            return all_reduce(tensor, op, group, async_op)
        print("summed in another order")
        parts = [torch.empty_like(tensor) for _ in range(group.size())]
        done = group.allgather([parts], [tensor.detach().contiguous()])
        done.wait()
        tensor.data.copy_(sum(reversed(parts)))
        return done

    if 0 in dist.get_process_group_ranks(tensor_group):
        dist.all_reduce = reversed_sum


def other_all_reduce_order(model, ddp):
    _reverse_all_reduce(model, since=1)


def other_all_reduce_order_from_step_4(model, ddp):
    _reverse_all_reduce(model, since=4)


def bad_attention_on_rank_3(model, ddp):
    """A permanent fault outside the linears."""

    def corrupt(_, inputs, output):
        if dist.get_rank() == 3 and step() >= 3:
            print("attention corrupted")
            return output * 1.5

    for layer in model.decoder.layers:
        layer.self_attention.core_attention.register_forward_hook(corrupt)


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
        return inputs[0].roll(len(calls), -1)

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


def unknown_state(model, ddp):
    """A feature keeps a counter, a list, a generator and a tensor that its first pass makes."""
    mlp = model.decoder.layers[0].mlp
    mlp.calls = 0
    mlp.helper = types.SimpleNamespace(sizes=[], noise=torch.Generator().manual_seed(1), total=None)

    def use(module, inputs):
        helper = module.helper
        if helper.total is None:
            helper.total = torch.zeros(())
        module.calls += 1
        helper.sizes.append(len(inputs[0]))
        helper.total += torch.rand((), generator=helper.noise)
        return inputs[0] + (module.calls + len(helper.sizes) + float(helper.total)) / 64

    mlp.register_forward_pre_hook(use)


def large_unknown_state(model, ddp):
    """Each pass changes a tensor that is too large to be copied."""
    mlp = model.decoder.layers[0].mlp
    mlp.visits = torch.zeros(1 << 17)

    def count(module, inputs):
        module.visits.add_(1)

    mlp.register_forward_pre_hook(count)


def no_known_family(model, ddp):
    """The model's class is none that the plugin knows."""
    importlib.import_module("megatron_sdc.mcore.models").FAMILIES = []


def linears_without_hooks(model, ddp):
    """The linears are called past their hooks, as a fused layer does."""
    for name, module in model.decoder.named_modules():
        if name.rpartition(".")[2].startswith("linear_"):

            def call(*args, module=module, **kwargs):
                if ddp.remove_forward_pre_hook_handles:
                    ddp._make_forward_pre_hook()(module)
                return module.forward(*args, **kwargs)

            module._call_impl = call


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


def objects_in_one_ranks_batches(model, ddp):
    _change_batches(lambda batch: dist.get_rank() == 1 and step() >= 3 and batch.update(source=Path("x")))


def collective_in_loss(model, ddp):
    after_loss.append(lambda loss: dist.all_reduce(loss.detach().clone()))


def poisoned_sample(model, ddp):
    """At step 4, one of the last rank's samples gives NaN wherever it runs."""
    update_quirks.change_samples(dist.get_world_size() - 1, 4, lambda s: s["loss_mask"][:1].fill_(torch.nan))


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


def _no_memory(model, is_short, ranks=(1,)):
    """In step 3, some of these ranks' calls of a layer fail. Replays count as calls."""
    calls = []

    def fail(*_):
        calls.append(step())
        if dist.get_rank() in ranks and step() == 3 and is_short(calls.count(3)):
            raise torch.OutOfMemoryError("no memory left")

    model.decoder.layers[0].mlp.register_forward_pre_hook(fail)


def no_memory_for_replay(model, ddp):
    _no_memory(model, lambda call: call == 3)


def no_memory_for_microbatch_replay(model, ddp):
    _no_memory(model, lambda call: call == 1)


def no_memory_for_hearing(model, ddp):
    _no_memory(model, lambda call: call > 3)


def no_memory_on_all_ranks(model, ddp):
    """In step 3, the layer audit's replay fails at the same place everywhere."""
    _no_memory(model, lambda call: call == 3, ranks=range(dist.get_world_size()))


def no_memory_for_recording(model, ddp):
    portable = replay_state.portable

    def failing(argument):
        if (dist.get_rank(), step()) == (1, 6):
            raise torch.OutOfMemoryError("no memory left")
        return portable(argument)

    replay_state.portable = failing


def large_gradients_on_the_last_stage(model, ddp):
    for parameter in model.decoder.layers.parameters() if model.post_process else ():
        parameter.register_hook(lambda gradient: gradient * 1e5)


def little_host_memory(model, ddp):
    launch.free_host_bytes = lambda: 2**20


def host_memory_for_one_snapshot(model, ddp):
    workload.free_host_bytes = lambda: 3 * 2**20


def rank_hangs(model, ddp):
    _once_at(0, 1, model, signal.pause)


def rank_dies(model, ddp):
    _once_at(1, 3, model, lambda: os._exit(9))
