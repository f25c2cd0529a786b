"""Damage to what FP8 matmuls read of a weight besides its data, in another part and rank at each step."""

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model

from megatron_sdc.mcore.compat.state import steps_done

PARTS = (
    *("_scale_inv", "_transpose"),
    *("_rowwise_scale_inv", "_columnwise_data", "_columnwise_scale_inv"),
)


def _linear(context):
    mlp = unwrap_model(context.model[0]).decoder.layers[1].mlp
    return (mlp.experts.linear_fc1, "weight0") if hasattr(mlp, "experts") else (mlp.linear_fc1, "weight")


def _is_my_turn():
    return (steps_done() + 1) % dist.get_world_size() == dist.get_rank()


def _damage(tensor):
    flat = tensor.data.view(-1)
    flat[0] = flat[0] ^ 1 if flat.dtype == torch.uint8 else flat[0] * 1.5
    print(f"STRUCK rank {dist.get_rank()} at step {steps_done() + 1}")


def _from_step_2(linear, find, call=1):
    """Damages the next tensor that `find` returns, once a step, after this real forward of `linear`."""
    calls = []

    def hook(*_):
        # A replay has casts of its own.
        if linear._fp8_workspaces is casts and _is_my_turn():
            calls.append(step := steps_done() + 1)
            if calls.count(step) == call and 0 <= step - 2 < len(tensors := find()):
                _damage(tensors[step - 2])

    casts = linear._fp8_workspaces
    linear.register_forward_hook(hook)


def _parts(weight):
    return [part for name in PARTS if (part := getattr(weight, name, None)) is not None]


def fp8_parameter_damaged(context):
    linear, name = _linear(context)
    _from_step_2(linear, lambda: _parts(getattr(linear, name)))


def fp8_cast_damaged(context):
    """After the first microbatch, which is the one that audits replay."""
    linear, name = _linear(context)
    _from_step_2(linear, lambda: _parts(linear._fp8_workspaces[name]), call=2)


def fp8_scales_damaged(context):
    """A scale before step 2, and the history before step 3 and within step 4."""
    linear, _ = _linear(context)

    def state(direction):
        return linear.fp8_meta[f"scaling_{direction}"]

    zero_grad = context.optimizer.zero_grad
    before = {2: lambda: state("fwd").scale, 3: lambda: state("bwd").amax_history[-1]}

    def zero_grad_and_damage(*args, **kwargs):
        if _is_my_turn() and (find := before.pop(steps_done() + 1, None)):
            _damage(find())
        return zero_grad(*args, **kwargs)

    def within(*_):
        if _is_my_turn() and steps_done() + 1 == 4 and linear._fp8_workspaces is casts and pending:
            pending.pop()
            _damage(state("fwd").amax_history[-1])

    casts, pending = linear._fp8_workspaces, [None]
    context.optimizer.zero_grad = zero_grad_and_damage
    linear.register_forward_hook(within)
