"""Bugs that do no harm on a CPU, and would on a GPU. Each function plants one in the plugin.

The strict stand-in takes the code in this file for the plugin's own.
"""

import functools

import torch
import torch.distributed as dist

from megatron_sdc.comm import ring
from megatron_sdc.comm.group import Group
from megatron_sdc.state.snapshots import SnapshotPool


def host_tensor_in_a_collective():
    def reduce_in_place(group, values):
        result = values.clone()
        dist.all_reduce(result, op=dist.ReduceOp.MAX, group=group.handle)
        return result.to(group.device)

    Group.all_reduce_max = reduce_in_place


def numpy_of_device_data():
    def through_numpy(group, values):
        return torch.from_numpy(group.all_reduce_sum(values).numpy())

    Group.all_reduce_sum_to_cpu = through_numpy


def early_read_of_a_copy():
    Group.all_reduce_sum_to_cpu = lambda group, values: group.all_reduce_sum(values).to(
        "cpu", non_blocking=True
    )


def forgotten_upload():
    ring.upload = lambda values, device, dtype: torch.tensor(values, dtype=dtype)


def reused_staging_buffer():
    @functools.cache
    def staging(length, dtype):
        return torch.empty(length, dtype=dtype, pin_memory=True)

    def upload_by_halves(values, device, dtype):
        buffer = staging(1, dtype)
        return torch.cat([buffer.fill_(value).to(device, non_blocking=True) for value in values])

    ring.upload = upload_by_halves


def nothing_is_pinned():
    torch.Tensor.pin_memory = lambda tensor: tensor


def no_wait_for_the_snapshot():
    SnapshotPool.wait = lambda pool: None


def no_wait_for_a_transfer():
    transfer = dist.batch_isend_irecv

    def wait_on_another_stream(operations):
        requests = transfer(operations)
        with torch.cuda.stream(torch.cuda.Stream()):
            for request in requests:
                request.wait()
        return []

    dist.batch_isend_irecv = wait_on_another_stream
