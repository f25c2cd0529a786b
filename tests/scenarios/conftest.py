"""Scenarios run on ranks that stay alive, and are compared with real launches.

On CPU they run on Transformer Engine, with kernels that repeat. `PLAIN` and `LOCAL` choose local layers.
"""

import contextlib

import pytest

from helpers.jobs import ENGINE, PLAIN, SHARDED
from helpers.layouts import COMBINED, LAYOUTS
from helpers.pool import Pools


@pytest.fixture(scope="session")
def pools():
    with contextlib.closing(Pools()) as pools:
        yield pools


def on_the_engine(flags):
    words = flags.split() if isinstance(flags, str) else list(flags)
    has_chosen = "--transformer-impl" in words or PLAIN in " ".join(words)
    return words if has_chosen else [*ENGINE.split(), "--deterministic-mode", *words]


@pytest.fixture
def train(train, pools, device, tmp_path):
    """Runs a job in this test's folder. On GPUs it is a real launch."""
    if device == "gpu":
        return train
    return lambda flags, **options: pools.train(tmp_path, on_the_engine(flags), **options)


@pytest.fixture
def clean(clean, device):
    return clean if device == "gpu" else lambda flags, **options: clean(on_the_engine(flags), **options)


@pytest.fixture
def run(train):
    """Like `train`, in a layout that is given by its name."""

    def run_layout(name, flags, faults=(), **options):
        layout = (LAYOUTS | COMBINED)[name]
        return train(f"{SHARDED} {layout.flags} {flags}", ranks=layout.ranks, faults=faults, **options)

    return run_layout


@pytest.fixture
def twin(clean):
    """The clean run in a layout that is given by its name."""

    def clean_run(name, steps=4):
        layout = (LAYOUTS | COMBINED)[name]
        return clean(f"{SHARDED} {layout.flags}", steps=steps, ranks=layout.ranks)

    return clean_run
