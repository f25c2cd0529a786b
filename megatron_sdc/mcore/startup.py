"""Set-up that must succeed on all ranks or end on all ranks."""

import contextlib
from collections.abc import Iterator

import torch

from megatron_sdc.comm.group import Group
from megatron_sdc.errors import SDCError, exit_with


def world_group() -> Group:
    # Wherever Megatron's own tensors land: this rank's GPU, or in CPU mode the CPU.
    return Group(None, torch.empty(0, device="cuda").device)


@contextlib.contextmanager
def on_all_ranks_or_none(world: Group) -> Iterator[None]:
    """If the block raises SDCError on any rank, every rank prints that error and exits."""
    message = None
    try:
        yield
    except SDCError as error:
        message = str(error)
    messages = {rank: text for rank, text in world.gather(message).items() if text}
    if messages:
        try:
            exit_with(next(iter(messages.values())))
        finally:
            # The launcher kills the other ranks as soon as one exits, perhaps before they have printed.
            world.gather(None)
