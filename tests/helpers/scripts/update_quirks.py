"""What real data, scripts and machines do to updates and checkpoints. `quirks` has the rest."""

import itertools
import math
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.training import training

from megatron_sdc.formats.checkpoints import catalog
from megatron_sdc.mcore.compat.state import steps_done


def step():
    return steps_done() + 1


def _spike(context, steps, factor):
    def steepen(_, inputs, output):
        if step() in steps and output.requires_grad:
            output.register_hook(lambda gradient: gradient * factor)

    context.model[0].module.register_forward_hook(steepen)


def spike_of_30_steps(context):
    """On every device, in replays too."""
    _spike(context, range(14, 44), 40)


def spike_at_step_14(context):
    _spike(context, [14], 40)


def after_step(context, action):
    """Between steps: after the step that the plugin wraps, and before any save."""
    log = training.training_log

    def log_and_act(*args, **kwargs):
        action(step() - 1)
        return log(*args, **kwargs)

    training.training_log = log_and_act


def _flip(tensor):
    tensor.data.view(-1).view(torch.uint8)[0] ^= 1
    print("flipped a bit")


def _inner(context):
    return context.optimizer.chained_optimizers[0].optimizer


def _first_moment(context):
    return next(iter(_inner(context).state.values()))["exp_avg_sq"]


def weight_flipped_before_save(context):
    weight = context.model[0].module.module.decoder.layers[1].mlp.linear_fc1.weight
    after_step(context, lambda done: (dist.get_rank(), done) == (0, 4) and _flip(weight))


def moment_flipped_before_save(context):
    after_step(context, lambda done: (dist.get_rank(), done) == (1, 4) and _flip(_first_moment(context)))


def moment_and_snapshot_flipped(context):
    """As when the bit flips before the copy is made."""

    def flip(done):
        if (dist.get_rank(), done) == (1, 4):
            _flip(_first_moment(context))
            rollback = training.train_step.__self__.hooks.manager.rollback
            _flip(next(iter(rollback._latest.tensors.values())))

    after_step(context, flip)


def script_decays_moments(context):
    after_step(context, lambda done: done >= 2 and _first_moment(context).mul_(0.5))


def script_clamps_masters(context):
    """Inside the optimizer's step, so that it no longer follows Adam's formula."""

    def clamp(optimizer, *_):
        for master in (p for group in optimizer.param_groups for p in group["params"]):
            master.data.clamp_(-0.03, 0.03)

    _inner(context).register_step_post_hook(clamp)


def norms_updated_on_tensor_rank_0_only(context):
    model = context.model[0].module.module
    frozen = [p.main_param for name, p in model.named_parameters() if "layernorm.weight" in name]

    def drop_gradients(*_):
        for master in frozen if model.pg_collection.tp.rank() else ():
            master.grad.zero_()

    _inner(context).register_step_pre_hook(drop_gradients)


def tied_embedding_not_summed(context):
    module = sys.modules["megatron.core.distributed.finalize_model_grads"]
    module._allreduce_word_embedding_grads = lambda *args: None


def varying_reduction_order(context):
    """Each all-reduce of gradients adds its parts in another order, in their own precision."""
    all_reduce, orders = dist.all_reduce, torch.Generator().manual_seed(0)
    buckets = [bucket.grad_data for bucket in context.model[0].buffers[0].buckets]

    def shuffled(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if not any(tensor is bucket for bucket in buckets):
            return all_reduce(tensor, op, group, async_op)
        parts = [torch.empty_like(tensor) for _ in range(group.size())]
        group.allgather([parts], [tensor]).wait()
        order = torch.randperm(len(parts), generator=orders).tolist()
        print("summed in the order", order)
        tensor.copy_(sum(parts[index] for index in order))

    dist.all_reduce = shuffled


def _damage_gather(context, ranks):
    ddp, pending = context.model[0], [None]
    start = param_and_grad_buffer._ParamAndGradBucketGroup.start_param_sync

    def start_and_damage(group, **options):
        start(group, **options)
        if step() == 3 and pending and dist.get_rank() in ranks:
            pending.pop()
            _flip(ddp.buffers[0].buckets[0].param_data)

    param_and_grad_buffer._ParamAndGradBucketGroup.start_param_sync = start_and_damage


def gather_damaged_for_all(context):
    _damage_gather(context, (0, 1, 2))


def gather_damaged_for_receivers(context):
    _damage_gather(context, (1, 2))


def tracked_logits(context):
    """As Transformer Engine's attention keeps them. Rank 1's are far too large once, and nothing else is."""
    pending = [None]

    def track(attention, inputs):
        is_wrong = (dist.get_rank(), step()) == (1, 14) and pending and not pending.pop()
        largest, before = torch.tensor([900.0 if is_wrong else 3.0]), attention.current_max_attn_logits
        attention.current_max_attn_logits = largest if before is None else largest.maximum(before)

    context.model[0].config.log_max_attention_logit = True
    for layer in context.model[0].module.module.decoder.layers:
        layer.self_attention.core_attention.current_max_attn_logits = None
        layer.self_attention.core_attention.register_forward_pre_hook(track)


def saves_finish_two_steps_late(context):
    """As asynchronous saves do: the state has moved on when Megatron says that they are durable."""
    saves, waiting = training.train_step.__self__._trainer.storage, []
    save = saves._save
    saves._save = lambda *args, on_saved, **kwargs: (
        save(*args, **kwargs),
        waiting.append((step(), on_saved)),
    )

    def finalize(blocking=False, terminate=False):
        while waiting and (blocking or step() >= waiting[0][0] + 2):
            waiting.pop(0)[1]()

    training.maybe_finalize_async_save = finalize


def killed_at_a_write(context):
    """The rank is killed as it starts its KILL_AT-th change to the save folder, in a save or after a stop."""
    changes, stopping = [], training.train_step.__self__.hooks._stopping

    def on_event(event, arguments):
        if len(changes) >= int(os.environ["KILL_AT"]):
            return
        is_write = event == "open" and isinstance(arguments[1], str) and arguments[1][0] in "wxa"
        if (is_write or event == "os.rename") and "saved" in str(arguments[0]):
            if stopping.incident or os.environ["KILL_IN"] == "save":
                changes.append(event)
            if len(changes) == int(os.environ["KILL_AT"]):
                if is_write:
                    # The worst moment: the file has been emptied and nothing is written yet.
                    os.close(os.open(arguments[0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
                print("killed at", event, Path(arguments[0]).name, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_event)


def full_disk_for_records(context):
    def fail(*args):
        raise OSError(28, "No space left on device")

    catalog.CheckpointRecord.write = fail


def _wrong_norm(context, times):
    get_norm, pending = context.optimizer.get_grad_norm, [None] * times

    def sometimes_wrong():
        is_wrong = (dist.get_rank(), step()) == (1, 4) and pending and not pending.pop()
        return get_norm() * (1024 if is_wrong else 1)

    context.optimizer.get_grad_norm = sometimes_wrong


def norm_wrong_once(context):
    _wrong_norm(context, 1)


def norm_wrong_for_good(context):
    _wrong_norm(context, 9)


def change_samples(rank, at_step, change, times=math.inf):
    """Changes the first sample of each of a rank's microbatches in one step, as the dataset gives it."""
    read, count = GPTDataset.__getitem__, itertools.count()

    def changed(dataset, index):
        sample = read(dataset, index)
        if (dist.get_rank(), step(), index % 2) == (rank, at_step, 0) and next(count) < times:
            sample = {name: value.clone() for name, value in sample.items()}
            change(sample)
            print("sample changed")
        return sample

    GPTDataset.__getitem__ = changed


def mark_sample(sample):
    sample["tokens"][:6] = 7


def sample_with_a_spike_that_varies(context):
    """It spikes wherever it runs, by 5% more or less each time, as on kernels that do not repeat."""
    factors = itertools.cycle([100, 100, 105, 105])

    def steepen(_, inputs, output):
        if output.requires_grad and bool((inputs[0][0, :6] == 7).all()):
            factor = next(factors)
            output.register_hook(lambda gradient: gradient * factor)

    change_samples(2, 14, mark_sample)
    context.model[0].module.register_forward_hook(steepen)


def script_counts_updates(context):
    _inner(context).register_step_post_hook(lambda *_: print("the script's hook ran"))


def _move_state(context):
    """Gives masters and moments new memory with the same values, and spoils the old."""
    inner = _inner(context)
    old = [master.data for group in inner.param_groups for master in group["params"]]
    old += [value.data for state in inner.state.values() for value in state.values() if value.ndim]
    inner.param_groups = [dict(group) for group in inner.param_groups]
    for master, state in reversed(list(inner.state.items())):
        master.data = master.data.clone()
        del inner.state[master]
        inner.state[master] = {key: value.clone() for key, value in reversed(state.items())}
    for tensor in old:
        tensor.fill_(torch.nan)
    print("moved the state")


def moved_moment_flipped(context):
    def act(done):
        _move_state(context)
        if (dist.get_rank(), done) == (1, 3):
            _flip(_first_moment(context))

    after_step(context, act)


def script_changes_masks_in_place(context):
    """Each call hides one more key, so a replay that got the changed mask would hide two."""

    def hide_a_key(_, inputs):
        mask = inputs[2]
        mask[..., -1, int(mask[0, 0, -1].sum())] = True

    context.model[0].module.module.register_forward_pre_hook(hide_a_key)


def one_mask_differs_at_step_3(context):
    load = RerunDataIterator.__next__

    def changed(iterator):
        batch = load(iterator)
        if (dist.get_rank(), step()) == (1, 3):
            batch["attention_mask"][..., 4:, 0] = True
        return batch

    RerunDataIterator.__next__ = changed
