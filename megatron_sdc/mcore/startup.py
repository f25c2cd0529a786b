"""Set-up that must succeed on all ranks or end on all ranks."""

import contextlib
from collections.abc import Iterator

import torch

from megatron_sdc.comm.group import Group
from megatron_sdc.errors import SDCError, exit_with


def world_group() -> Group:
    """Returns the group of all ranks, on the device of Megatron's tensors: a GPU, or in CPU mode the CPU."""
    return Group(None, torch.empty(0, device="cuda").device)


@contextlib.contextmanager
def on_all_ranks_or_none(world: Group) -> Iterator[None]:
    """Makes every rank print the error and exit if the block raises SDCError on any. All ranks enter it."""
    message = None
    try:
        yield
    except SDCError as error:
        message = str(error)
    messages = [text for text in world.gather(message).values() if text]
    if messages:
        try:
            exit_with(messages[0])
        finally:
            # The launcher kills the other ranks as soon as one exits, perhaps before they have printed.
            world.gather(None)
