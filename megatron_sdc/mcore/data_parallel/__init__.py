"""One file for each kind of data parallelism."""

from collections.abc import Sequence
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.mcore.data_parallel.base import DataParallel
from megatron_sdc.mcore.data_parallel.ddp import DDP
from megatron_sdc.mcore.data_parallel.fsdp import FSDP, AnyFSDP

KINDS: list[type[DataParallel]] = [DDP, FSDP, AnyFSDP]


def data_parallel_of(chunks: Sequence[Any]) -> DataParallel:
    """Returns the adapter for the wrappers around these model chunks, or raises SDCError."""
    for kind in KINDS:
        if all(isinstance(chunk, kind.wrapper_class) for chunk in chunks):
            return kind(chunks)
    raise SDCError("--sdc needs the model wrapped in Megatron's DistributedDataParallel or in Megatron-FSDP")
