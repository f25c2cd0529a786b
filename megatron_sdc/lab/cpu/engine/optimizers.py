"""The extension's kernels for the optimizer: unscaling, norms, Adam and SGD. They compute in FP32."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_sdc.lab.cpu.engine.memory import raw

type Lists = Sequence[Sequence[Tensor]]


def _flat_rows(lists: Lists) -> Iterator[list[Tensor]]:
    return ([raw(tensor).view(-1) for tensor in row] for row in zip(*lists, strict=True))


def multi_tensor_scale(chunk: int, flag: Tensor, lists: Lists, scale: float) -> None:
    for source, target in _flat_rows(lists):
        if not source.isfinite().all():
            raw(flag).fill_(1)
        target.copy_(source.float() * float(scale))


def multi_tensor_scale_tensor(chunk: int, flag: Tensor, lists: Lists, scale: Tensor) -> None:
    multi_tensor_scale(chunk, flag, lists, scale.item())


def multi_tensor_l2norm(
    chunk: int, flag: Tensor, lists: Lists, per_tensor: bool = False
) -> tuple[Tensor, Tensor]:
    squares = torch.stack([raw(tensor).float().square().sum() for tensor in lists[0]])
    if not squares.isfinite().all():
        raw(flag).fill_(1)
    return squares.sum().sqrt().reshape(1), squares.sqrt() if per_tensor else torch.empty(0)


def _adam(
    weight: Tensor, gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, lr: float, beta1: float,
    beta2: float, eps: float, step: int, is_decoupled: bool, corrects_bias: bool, decay: float,
) -> Tensor:  # fmt: skip
    """Updates the moments in place, and returns the new FP32 weight."""
    gradient = gradient.float() if is_decoupled else gradient.float() + decay * weight
    m = beta1 * exp_avg.float() + (1 - beta1) * gradient
    v = beta2 * exp_avg_sq.float() + (1 - beta2) * gradient * gradient
    exp_avg.copy_(m)
    exp_avg_sq.copy_(v)
    m_bias, v_bias = (1 - beta**step if corrects_bias else 1.0 for beta in (beta1, beta2))
    update = m / m_bias / ((v / v_bias).sqrt() + eps)
    return weight - float(lr) * (update + decay * weight if is_decoupled else update)


def multi_tensor_adam(chunk: int, flag: Tensor, lists: Lists, *settings: Any) -> None:
    for gradient, weight, exp_avg, exp_avg_sq, *master in _flat_rows(lists):
        new = _adam((master[0] if master else weight).float(), gradient, exp_avg, exp_avg_sq, *settings)
        for target in (weight, *master):
            target.copy_(new)


def multi_tensor_adam_param_remainder(chunk: int, flag: Tensor, lists: Lists, *settings: Any) -> None:
    """Runs Adam on masters whose bits are the BF16 weight's, shifted up, plus a signed 16-bit remainder."""
    for gradient, weight, exp_avg, exp_avg_sq, remainder in _flat_rows(lists):
        master = ((weight.view(torch.int16).int() << 16) + remainder).view(torch.float32)
        bits = _adam(master, gradient, exp_avg, exp_avg_sq, *settings).view(torch.int32)
        remainder.copy_(bits << 16 >> 16)
        weight.view(torch.int16).copy_((bits - remainder) >> 16)


def multi_tensor_sgd(
    chunk: int, flag: Tensor, lists: Lists, decay: float, momentum: float, dampening: float, lr: float,
    nesterov: bool, is_first_run: bool, decays_after_momentum: bool, scale: float,
) -> None:  # fmt: skip
    for gradient, weight, buffer, *copy in _flat_rows(lists):
        update = gradient.float() * scale + (0 if decays_after_momentum else decay * weight.float())
        if momentum:
            buffer.copy_(update if is_first_run else momentum * buffer.float() + (1 - dampening) * update)
            update = update + momentum * buffer if nesterov else buffer.float()
        new = weight.float() - lr * (update + decay * weight.float() if decays_after_momentum else update)
        for target in (weight, *copy):
            target.copy_(new)


KERNELS = (
    *(multi_tensor_scale, multi_tensor_scale_tensor, multi_tensor_l2norm),
    *(multi_tensor_adam, multi_tensor_adam_param_remainder, multi_tensor_sgd),
)
