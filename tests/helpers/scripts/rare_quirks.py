"""Faults and models that show only in later microbatches or now and then, and limits that fit a tiny job."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model
from update_quirks import step

from megatron_sdc.checks import costs, layer_audit
from megatron_sdc.checks.shard_audit import ShardAudit
from megatron_sdc.core import plan
from megatron_sdc.state.rollback import StateRollback
from megatron_sdc.verdict import watch


def _layers(context):
    return unwrap_model(context.model[0]).decoder.layers


def small_windows(context):
    """As in a large model, a peer gets only a part of the accumulated gradients."""
    layer_audit.MOST_ACCUMULATED = 2048


def snapshots_follow_the_batch_size(context):
    """On a GPU, the interval changes with the length of a step."""
    plan_snapshots = plan._plan_snapshots
    plan._plan_snapshots = lambda planning, *args, **options: plan_snapshots(
        planning, *args, **options
    )._replace(interval=100 if planning.workload.microbatches == 2 else 1)


def damaged_before_the_new_plan(context):
    """Rank 1's first moments change between the commit and the change of the snapshots' interval."""
    set_interval = StateRollback.set_interval

    def damaged(rollback, interval):
        if dist.get_rank() == interval == 1:
            tensors = rollback._model.optimizer.tensors()
            next(tensor for name, tensor in tensors.items() if name.endswith("exp_avg")).add_(1)
        set_interval(rollback, interval)

    StateRollback.set_interval = damaged


def free_replays(context):
    """By the cost model, a GPU's tiny steps would pay for no follow-up."""
    costs._REPLAY_WITHOUT_TRANSFERS = costs.HostTime()


def short_watch(context):
    watch.WATCH_STEPS = 3


def no_memory_for_a_lone_linear(context):
    def fail(*_):
        raise torch.OutOfMemoryError("no memory left")

    if dist.get_rank() == 1:
        ShardAudit.run = fail


def bad_accumulating_kernel(context):
    """On rank 1, only the GEMM that adds to a weight gradient is wrong."""
    home = sys.modules["transformer_engine.pytorch.module.linear"]
    gemm = home.general_gemm

    def wrong(*args, **kwargs):
        results = gemm(*args, **kwargs)
        if dist.get_rank() == 1 and step() >= 2 and kwargs.get("layout") == "NT" and kwargs["accumulate"]:
            results[0].view(-1)[7] += 0.5
            print("the accumulating kernel is wrong")
        return results

    home.general_gemm = wrong


def counting_layers(context):
    """Each layer's output depends on how many microbatches it has seen."""

    def count(mlp, args, outputs):
        mlp.calls += 1
        return outputs[0] * (1 + mlp.calls % 2), *outputs[1:]

    for layer in _layers(context):
        layer.mlp.calls = 0
        layer.mlp.register_forward_hook(count)


def norms_that_do_not_repeat(context):
    """As if the compiler had made another kernel for the pass that needs no gradient."""

    def rounded(norm, args, output):
        return output if torch.is_grad_enabled() else output * (1 + 2**-7)

    for layer in _layers(context):
        layer.input_layernorm.register_forward_hook(rounded)


def killed_in_step_4(context):
    def kill(*_):
        if step() == 4:
            # A real step takes longer than the write of the status.
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)

    _layers(context)[0].register_forward_hook(kill)
