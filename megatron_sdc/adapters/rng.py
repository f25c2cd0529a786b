"""Every random generator that a Megatron step draws from, as plain values that compare and travel."""

import array
import random

import numpy as np
import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor

from megatron_sdc.job import Tree


def _frozen(state: Tensor) -> bytes:
    return state.numpy().tobytes()


def _thawed(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def host_state() -> Tree:
    """The generators that loading a batch can draw from."""
    version, words, gauss = random.getstate()
    name, keys, *rest = np.random.get_state()
    return (
        (version, array.array("I", words).tobytes(), gauss),
        (name, np.asarray(keys).tobytes(), *rest),
        _frozen(torch.get_rng_state()),
    )


def set_host_state(state: Tree) -> None:
    (version, words, gauss), (name, keys, position, has_gauss, cached), torch_state = state
    random.setstate((version, tuple(array.array("I", words)), gauss))
    np.random.set_state((name, np.frombuffer(keys, dtype=np.uint32), position, has_gauss, cached))
    torch.set_rng_state(_thawed(torch_state))


def full_state() -> Tree:
    streams = {
        name: _frozen(stream.get_state() if isinstance(stream, torch.Generator) else stream)
        for name, stream in get_cuda_rng_tracker().get_states().items()
    }
    return host_state(), _frozen(torch.cuda.get_rng_state()), streams


def set_full_state(state: Tree) -> None:
    host, device, saved_streams = state
    set_host_state(host)
    torch.cuda.set_rng_state(_thawed(device))
    tracker = get_cuda_rng_tracker()
    streams = dict(tracker.get_states())
    for name, saved in saved_streams.items():
        # Transformer Engine's tracker holds live generators, which others refer to.
        if isinstance(streams[name], torch.Generator):
            streams[name].set_state(_thawed(saved))
        else:
            streams[name] = _thawed(saved)
    tracker.set_states(streams)
