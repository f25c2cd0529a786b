"""Faults in the links between a step's kernels, and ranks that are set up differently."""

import math
import random

import torch
import torch.distributed as dist
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as BucketGroup
from megatron.core.optimizer import clip_grads, optimizer
from megatron.core.pipeline_parallel import p2p_communication as p2p
from megatron.core.tensor_parallel import layers
from megatron.core.utils import unwrap_model
from megatron.training import get_args
from update_quirks import change_samples, step


def _strikes(rank, times, since=3):
    """Returns a function that says whether the fault strikes this call."""
    left = [times]

    def strikes():
        if dist.get_rank() != rank or step() < since or not left[0]:
            return False
        left[0] -= 1
        print("the fault struck")
        return True

    return strikes


def _damage_sends(rank, name, times, factor):
    """The sender's own tensor stays right."""
    strikes = _strikes(rank, times)

    def damaging(exchange):
        def damaged(**given):
            if given[name] is not None and strikes():
                given[name] = given[name].detach().clone()
                given[name].view(-1)[5] *= factor
            return exchange(**given)

        return damaged

    p2p._p2p_ops, p2p._batched_p2p_ops = damaging(p2p._p2p_ops), damaging(p2p._batched_p2p_ops)


def activation_damaged_once(context):
    _damage_sends(1, "tensor_send_next", 1, math.nan)


def gradient_damaged_once(context):
    _damage_sends(3, "tensor_send_prev", 1, 1.5)


def activations_always_damaged(context):
    _damage_sends(1, "tensor_send_next", math.inf, 1.5)


def rank_0_always_gathers_a_wrong_bit(context):
    """What rank 1 has sent is wrong on rank 0 alone, as soon as it has arrived."""
    strikes = _strikes(0, math.inf)

    def damaging(gather):
        def damaged(group, *args, **kwargs):
            was_pending = group.param_gather_handle is not None or not group.param_gather_dispatched
            gather(group, *args, **kwargs)
            is_start = gather.__name__ == "start_param_sync"
            if group.param_gather_handle is None and (is_start or was_pending) and strikes():
                rows = group.buckets[0].param_data.data.view(dist.get_world_size(), -1)
                rows.view(torch.int16)[1, 5] = 0x3C01

        return damaged

    BucketGroup.start_param_sync = damaging(BucketGroup.start_param_sync)
    BucketGroup.finish_param_sync = damaging(BucketGroup.finish_param_sync)


def _after(owner, name, strikes, damage):
    original = getattr(owner, name)

    def wrong(*args, **kwargs):
        result = original(*args, **kwargs)
        if strikes():
            damage(result, *args)
        return result

    setattr(owner, name, wrong)


def _largest(tensors):
    return max(tensors, key=torch.numel).data.view(-1)


def _part(context):
    return context.optimizer.chained_optimizers[0]


def _master_gradients(context):
    return [master.grad for master in _part(context).get_parameters()]


def own_norm_too_high_once(context):
    _after(clip_grads, "l2_norm_impl", _strikes(1, 1), lambda result, *_: result[0].mul_(3))


def own_norm_always_too_high(context):
    _after(clip_grads, "l2_norm_impl", _strikes(1, math.inf), lambda result, *_: result[0].mul_(1000))


def norm_damaged_in_its_sum_once(context):
    take_norm, left = optimizer.get_grad_norm_fp32, [3]
    optimizer.get_grad_norm_fp32 = lambda *a, **k: (
        take_norm(*a, **k) * (2 if step() in left and left.pop() else 1)
    )


def clip_flips_a_sign_once(context):
    def flip(*_):
        values = _largest(_master_gradients(context))
        values[values.abs().argmax()] *= -1

    _after(optimizer, "clip_grad_by_total_norm_fp32", _strikes(1, 1), flip)


def unscale_always_wrong(context):
    part, strikes = _part(context), _strikes(1, math.inf)
    _after(part, "prepare_grads", strikes, lambda *_: _largest(_master_gradients(context))[:64].mul_(2))


def script_clips_each_value(context):
    def clip(parameters, *args, **kwargs):
        for parameter in parameters if step() >= 3 else ():
            parameter.grad.clamp_(-1e-3, 1e-3)

    optimizer.clip_grad_by_total_norm_fp32 = clip


def _damage_cast(context, times):
    part = _part(context)

    def flip(*_):
        weights = part.shard_float16_groups if hasattr(part, "shard_float16_groups") else part.float16_groups
        _largest(weight for group in weights for weight in group).view(torch.int16)[5] ^= 1

    _after(part, "_copy_main_params_to_model_params", _strikes(dist.get_world_size() - 1, times), flip)


def cast_wrong_once(context):
    _damage_cast(context, 1)


def cast_always_wrong(context):
    _damage_cast(context, math.inf)


def _router(context):
    return unwrap_model(context.model[0]).decoder.layers[1].mlp.router


def expert_bias_flipped(context):
    """It changes in memory, after step 2 has ended."""
    strikes, zero_grad = _strikes(dist.get_world_size() - 1, 1), context.optimizer.zero_grad
    _after(
        context.optimizer, zero_grad.__name__, strikes, lambda *_: _router(context).expert_bias[1].fill_(9)
    )


def expert_bias_updated_wrongly_once(context):
    config, bias = unwrap_model(context.model[0]).config, lambda: _router(context).expert_bias
    _after(config, "finalize_model_grads_func", _strikes(1, 1), lambda *_: bias()[1].add_(1))


def batch_gives_nan_in_one_reading(context):
    change_samples(1, 3, lambda sample: sample["loss_mask"][:1].fill_(math.nan), times=1)


def batch_spikes_in_one_reading(context):
    change_samples(1, 14, lambda sample: sample["loss_mask"][:2].copy_(torch.tensor([1e4, -1e4])), times=1)


def upload_always_wrong(context):
    """The forward gets another token than the host's batch holds."""
    strikes = _strikes(1, math.inf)

    def damage(_, inputs):
        return (inputs[0].index_fill(1, torch.tensor([5]), 7), *inputs[1:]) if strikes() else None

    context.model[0].register_forward_pre_hook(damage)


def _other_rotary_table(context, factor):
    rope = unwrap_model(context.model[0]).rotary_pos_emb
    if dist.get_rank() > 0:
        rope.inv_freq = rope.inv_freq.flip(0) * factor


def most_ranks_have_another_rotary_table(context):
    _other_rotary_table(context, 1)


def most_ranks_have_a_rotary_table_of_nan(context):
    _other_rotary_table(context, math.nan)


def other_learning_rate_at_step_3(context):
    def change(*_):
        context.optimizer.param_groups[0]["lr"] *= 1.5

    _after(context.optimizer, "zero_grad", _strikes(1, 1), change)


def script_notes_its_shard(context):
    get_args().shard_number = dist.get_rank()


def _bug_on_all_ranks(damage, rate):
    """Each first linear of an MLP is wrong with this chance, on whichever rank it runs."""
    chance, forward = random.Random(f"{get_args().seed} {dist.get_rank()}"), layers._linear_forward

    def wrong(inputs, weight, *rest):
        output = forward(inputs, weight, *rest)
        if len(weight) == get_args().ffn_hidden_size and step() > 1 and chance.random() < rate:
            print("the bug struck")
            output.view(-1)[5] = damage
        return output

    layers._linear_forward = wrong


def library_bug_gives_nan(context):
    _bug_on_all_ranks(math.nan, 0.04)


def library_bug_gives_a_wrong_value(context):
    _bug_on_all_ranks(3, 0.15)


def rank_1_multiplies_in_tf32(context):
    forward = layers._linear_forward

    def rounded(tensor):
        return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    def in_tf32(inputs, weight, *rest):
        print("multiplied in TF32")
        return forward(rounded(inputs), rounded(weight), *rest)

    if dist.get_rank() == 1:
        layers._linear_forward = in_tf32
