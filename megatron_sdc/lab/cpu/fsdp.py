"""What Megatron-FSDP needs on CPU: device meshes without a GPU, and the collectives that only NCCL has."""

import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_FOR_FSDP = "32"


class _ScaledSum(NamedTuple):
    """A stand-in for NCCL's PREMUL_SUM, which scales each term on its way into the sum."""

    factor: float


def set_connections(*, uses_fsdp: bool) -> None:
    """Sets a variable that means nothing here. FSDP refuses the value that tensor parallelism demands."""
    if os.environ.get(_CONNECTIONS) in ("1", _FOR_FSDP):
        os.environ[_CONNECTIONS] = _FOR_FSDP if uses_fsdp else "1"


def enable() -> None:
    make_mesh = DeviceMesh.__init__
    reduce_scatter, all_reduce = dist.reduce_scatter_tensor, dist.all_reduce
    all_gather = dist.all_gather_into_tensor

    def on_cpu(mesh: DeviceMesh, device_type: str, *args: Any, **kwargs: Any) -> None:
        make_mesh(mesh, "cpu", *args, **kwargs)

    def scatter_sum(output: Tensor, input: Tensor, op: Any = dist.ReduceOp.SUM, *args: Any, **kw: Any) -> Any:
        if isinstance(op, _ScaledSum):
            input, op = input * op.factor, dist.ReduceOp.SUM
        return reduce_scatter(output, input, op, *args, **kw)

    def whole_sum(tensor: Tensor, op: Any = dist.ReduceOp.SUM, *args: Any, **kwargs: Any) -> Any:
        if isinstance(op, _ScaledSum):
            tensor, op = tensor.mul_(op.factor), dist.ReduceOp.SUM
        return all_reduce(tensor, op, *args, **kwargs)

    def gather(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
        # Gloo garbles a coalesced gather of several types, as of FP8 and BF16 buckets.
        if group in dist.distributed_c10d._world.pg_coalesce_state:
            output_tensor, input_tensor = output_tensor.view(torch.uint8), input_tensor.view(torch.uint8)
        return all_gather(output_tensor, input_tensor, group, async_op)

    setattr(DeviceMesh, "__init__", on_cpu)  # noqa: B010
    vars(dist).update(
        _make_nccl_premul_sum=_ScaledSum,
        reduce_scatter_tensor=scatter_sum,
        all_reduce=whole_sum,
        all_gather_into_tensor=gather,
    )
