"""Faults between the reduction and the next forward, and around saves, of which the plugin knows nothing."""

import errno
import io
import itertools
import math
import os
import sys
import traceback

import torch
import torch.distributed as dist
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as BucketGroup
from torch.distributed.checkpoint import filesystem
from update_quirks import after_step, change_samples, mark_sample, step

from megatron_sdc.checks.replay.trace_hooks import TraceHooks


def _after(owner, name, damage, *, ranks=(1,), times=1):
    """From step 4 on, `damage` follows so many calls of a method on these ranks."""
    original, left = getattr(owner, name), [times]

    def wrong(*args, **kwargs):
        result = original(*args, **kwargs)
        if dist.get_rank() in ranks and step() >= 4 and left[0]:
            left[0] -= 1
            damage()
            print("the fault struck")
        return result

    setattr(owner, name, wrong)


def _part(context):
    return context.optimizer.chained_optimizers[0]


def _master(context):
    return max((p for g in _part(context).optimizer.param_groups for p in g["params"]), key=torch.numel)


def _weight(context):
    return context.model[0].module.module.decoder.layers[-1].mlp.linear_fc1.weight


def _set(tensor, value):
    tensor.data.view(-1)[5] = value


def _nan_after_the_reduction(context, times):
    def damage():
        _set(_master(context).grad, math.nan)

    _after(_part(context), "_copy_model_grads_to_main_grads", damage, times=times)


def nan_after_the_reduction_once(context):
    _nan_after_the_reduction(context, 1)


def nan_after_the_reduction_for_good(context):
    _nan_after_the_reduction(context, math.inf)


def nan_from_step_5(context):
    context.model[0].module.register_forward_hook(lambda *call: call[2] * (math.nan if step() >= 5 else 1))


def dies_in_step_4(context):
    context.model[0].module.register_forward_pre_hook(lambda *_: os._exit(9) if step() == 4 else None)


def second_moment_overflows_once(context):
    def damage():
        _set(_part(context).optimizer.state[_master(context)]["exp_avg_sq"], math.inf)

    _after(_part(context), "step_with_ready_grads", damage)


def moment_overflows_before_the_save_of_step_4(context):
    def damage(done):
        if done == 4:
            _set(_part(context).optimizer.state[_master(context)]["exp_avg_sq"], math.inf)

    after_step(context, damage)


def _every_other_call_is_infinite(context, is_struck):
    calls = itertools.count()

    def corrupt(_, inputs, outputs):
        if step() >= 3 and is_struck() and next(calls) % 2:
            print("the fault struck")
            return outputs[0] * math.inf, outputs[1]

    for layer in context.model[0].module.module.decoder.layers:
        layer.mlp.linear_fc2.register_forward_hook(corrupt)


def _is_replay():
    return any(frame.f_code.co_name == "replay_layer" for frame, _ in traceback.walk_stack(None))


def half_of_all_replays_are_infinite(context):
    _every_other_call_is_infinite(context, _is_replay)


def rank_1_cannot_read_its_own_pass(context):
    readings = TraceHooks.get_trace

    def failing(points):
        if dist.get_rank() == 1 and step() >= 3 and sys._getframe(1).f_code.co_name == "keep_original":
            raise torch.OutOfMemoryError("no memory left")
        return readings(points)

    TraceHooks.get_trace = failing


def rank_3_can_never_replay(context):
    def fail(*_):
        if dist.get_rank() == 3 and _is_replay():
            raise torch.OutOfMemoryError("no memory left")

    for layer in context.model[0].module.module.decoder.layers:
        layer.mlp.register_forward_pre_hook(fail)


def half_of_all_recomputations_are_infinite(context):
    _every_other_call_is_infinite(context, torch.is_grad_enabled)


def _scale_sums(context, error):
    """The gradient reduction is off by a few times its tolerance, wherever `error()` holds."""
    ddp = context.model[0]
    finish = ddp.finish_grad_sync

    def slightly_wrong(**options):
        finish(**options)
        if error():
            print("the fault struck")
            ddp.buffers[0].grad_data.mul_(1 + 2e-5)

    ddp.finish_grad_sync = slightly_wrong


def one_group_rounds_more_and_the_other_errs_once(context):
    pending = [None]

    def error():
        if dist.get_rank() % 2 == 0:
            return step() >= 2
        return step() == 4 and pending and not pending.pop()

    _scale_sums(context, error)


def rank_1_receives_slightly_wrong_sums(context):
    _scale_sums(context, lambda: dist.get_rank() == 1 and step() >= 4)


def norm_is_infinite_on_all_ranks(context):
    get_norm = context.optimizer.get_grad_norm
    context.optimizer.get_grad_norm = lambda: get_norm() * (math.inf if step() >= 4 else 1)


def norm_wrong_from_the_start(context):
    get_norm = context.optimizer.get_grad_norm
    context.optimizer.get_grad_norm = lambda: get_norm() * (1024 if dist.get_rank() == 1 else 1)


def cast_gives_nan_on_all_ranks_once(context):
    everyone = range(dist.get_world_size())
    cast = "_copy_main_params_to_model_params"
    _after(_part(context), cast, lambda: _set(_weight(context), math.nan), ranks=everyone)


def gather_out_of_order(context):
    """From step 3 on, every rank gets the right shards in the wrong places."""
    start = BucketGroup.start_param_sync

    def start_and_swap(group, *args, **kwargs):
        start(group, *args, **kwargs)
        if step() >= 3:
            if group.param_gather_handle is not None:
                group.param_gather_handle.wait()
            rows = group.buckets[0].param_data.data.view(group.intra_distributed_optimizer_instance_size, -1)
            rows.copy_(rows.roll(1, 0))
            print("the fault struck")

    BucketGroup.start_param_sync = start_and_swap


def script_shrinks_weights(context):
    def shrink(done):
        for parameter in context.model[0].parameters() if done >= 2 else ():
            parameter.data.mul_(0.9)

    after_step(context, shrink)


def script_shrinks_weights_before_a_save(context):
    def shrink(done):
        for parameter in context.model[0].parameters() if done == 4 else ():
            parameter.data.mul_(0.9)

    after_step(context, shrink)


def script_clamps_one_ranks_masters(context):
    def clamp(*_):
        if dist.get_rank() == 1:
            _master(context).data.clamp_(-0.03, 0.03)

    _part(context).optimizer.register_step_post_hook(clamp)


def sample_with_an_infinite_loss(context):
    def overflow(_, inputs, losses):
        return losses * (math.inf if bool((inputs[0][0, :6] == 7).all()) else 1)

    change_samples(dist.get_world_size() - 1, 4, mark_sample)
    context.model[0].module.register_forward_hook(overflow)


def _rank_1_is_wrong(context, since):
    def corrupt(_, inputs, outputs):
        if dist.get_rank() == 1 and step() >= since:
            print("the fault struck")
            return outputs[0] * 1.5, outputs[1]

    context.model[0].module.module.decoder.layers[0].mlp.linear_fc1.register_forward_hook(corrupt)


def rank_1_is_wrong_from_step_7(context):
    _rank_1_is_wrong(context, 7)


def rank_1_is_wrong_from_step_2(context):
    _rank_1_is_wrong(context, 2)


def _refuse_from_step_10(events):
    def refuse(event, details):
        is_refused = event in events and (event != "open" or details[2] & os.O_CREAT)
        if is_refused and "saved/" in str(details[0]) and step() >= 10:
            print("the fault struck")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(refuse)


def save_folder_full_from_step_10(context):
    _refuse_from_step_10({"open"})


def save_folder_read_only_from_step_10(context):
    _refuse_from_step_10({"open", "os.rename"})


def _damage_in_the_writer(name, damaged):
    """What reaches the file is not what the device holds."""
    write = filesystem._write_item

    def wrong(transforms, stream, data, item, *args, **kwargs):
        if item.index.fqn.startswith(name):
            data = damaged(data)
            print("the fault struck")
        return write(transforms, stream, data, item, *args, **kwargs)

    filesystem._write_item = wrong


def writer_damages_the_embedding(context):
    def damaged(data):
        (data := data.clone()).view(torch.uint8).view(-1)[0] ^= 1
        return data

    _damage_in_the_writer("embedding.word_embeddings.weight", damaged)


def writer_damages_the_rng(context):
    def damaged(data):
        content, state = bytearray(data.getvalue()), torch.get_rng_state().numpy().tobytes()
        content[content.index(state) + 100] ^= 1
        return io.BytesIO(content)

    _damage_in_the_writer("rng_state", damaged)
