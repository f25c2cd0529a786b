"""The devices that torchrun or srun has started a command on."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_sdc.comm.group import Group
from megatron_sdc.comm.identity import identify
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.errors import SDCError
from megatron_sdc.formats.identity import Identity
from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.verification import private_triton_cache
from megatron_sdc.mcore.startup import on_all_ranks_or_none
from megatron_sdc.ops.slurm import host_names

_TIMEOUT = timedelta(minutes=10)
_FROM_SRUN = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS", "LOCAL_RANK": "SLURM_LOCALID"}
# The default under srun is the same as under torchrun.
_PORT = "29500"


class DeviceSet:
    """The devices of all ranks, grouped by kind. All ranks construct it together."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.world = Group(None, device)
        self.rank = self.world.rank
        # Random numbers and the order of sums depend on the SM count, and MIG slices may share a model name.
        sms = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 0
        by_rank = self.world.gather([dataclasses.astuple(identify(device)), sms])
        self.identities = [Identity(*identity) for identity, _ in by_rank.values()]
        alike: dict[tuple[str, int], list[int]] = {}
        for rank, (_, sms) in by_rank.items():
            alike.setdefault((self.identities[rank].kind, sms), []).append(rank)
        self.kinds = list(alike.values())
        """The ranks of each kind of device. Only ranks of the same kind can be compared."""
        self.own_kind = next(ranks for ranks in self.kinds if self.rank in ranks)

    def name(self, rank: int) -> str:
        return f"rank {rank}, node {self.identities[rank].node}, device {self.identities[rank].device}"

    @contextlib.contextmanager
    def all_or_none(self, task: str) -> Iterator[None]:
        """Wraps work that holds no collective. All ranks enter, and all exit the process if it fails on any.

        `task` completes the message "rank N cannot ...".
        """
        with on_all_ranks_or_none(self.world):
            try:
                yield
            except SDCError as error:
                raise SDCError(f"{error} (on {self.identities[self.rank].node})") from error
            except Exception as error:
                raise SDCError(f"{self.name(self.rank)} cannot {task}: {error!r}"[:600]) from error

    def broadcast(self, source: int, tree: Tree) -> Tree:
        """Returns the tree of the rank `source`, in host memory. All ranks call this together.

        Damage on the way ends all ranks, since it would make the receiver look wrong.
        """
        buffer = torch.empty(0, dtype=torch.uint8)
        if self.rank == source:
            buffer = pack(tree, torch.device("cpu"))
        size = int(self.world.all_reduce_max(torch.tensor([len(buffer)])))
        if self.rank != source:
            buffer = torch.empty(size, dtype=torch.uint8)
        self.world.broadcast_tensor(source, buffer)
        digests = self.world.gather(hashlib.sha256(buffer.numpy()).hexdigest()[:16])
        with on_all_ranks_or_none(self.world):
            if digests[self.rank] != digests[source]:
                raise SDCError(f"results were damaged between {self.name(source)} and {self.name(self.rank)}")
        return unpack(buffer)


@contextlib.contextmanager
def open_device_set(*, on_cpu: bool) -> Iterator[DeviceSet]:
    """Starts torch.distributed for a command, and shuts it down when all ranks have finished."""
    find_ranks()
    if on_cpu:
        device = torch.device("cpu")
        dist.init_process_group("gloo", timeout=_TIMEOUT)
    else:
        device = _own_gpu()
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=_TIMEOUT, device_id=device)
    devices = DeviceSet(device)
    with private_triton_cache():
        yield devices
    # The launcher kills the other ranks as soon as one exits, perhaps before the verdict is written.
    devices.world.gather(None)
    dist.destroy_process_group()


def find_ranks() -> None:
    """Sets torchrun's environment variables from srun's. Raises SDCError if neither started this process."""
    environment = os.environ
    if "RANK" not in environment and all(name in environment for name in _FROM_SRUN.values()):
        environment.update({name: environment[theirs] for name, theirs in _FROM_SRUN.items()})
        environment.setdefault("MASTER_PORT", _PORT)
        if "MASTER_ADDR" not in environment:
            try:
                environment["MASTER_ADDR"] = host_names(environment["SLURM_STEP_NODELIST"])[0]
            except (SDCError, KeyError, IndexError) as error:
                raise SDCError(f"set MASTER_ADDR to the first node's name: {error}") from error
    if not all(name in environment for name in (*_FROM_SRUN, "MASTER_ADDR", "MASTER_PORT")):
        raise SDCError("start this command under torchrun or srun, with one process for each device")


def _own_gpu() -> torch.device:
    count, index = torch.cuda.device_count(), int(os.environ["LOCAL_RANK"])
    if not count:
        raise SDCError("there is no GPU here; --cpu compares CPUs")
    # Slurm may show each task only its own GPU.
    if count > 1 and index >= count:
        raise SDCError(f"this node has {count} GPUs and more processes; start one for each GPU")
    return torch.device("cuda", index % count)
