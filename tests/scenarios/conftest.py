"""Scenarios run on ranks that stay alive, and are compared with real launches."""

import contextlib
import functools

import pytest

from helpers.jobs import SHARDED
from helpers.layouts import COMBINED, LAYOUTS
from helpers.pool import Pools


@pytest.fixture(scope="session")
def pools():
    with contextlib.closing(Pools()) as pools:
        yield pools


@pytest.fixture
def train(train, pools, device, tmp_path):
    """Runs a job in this test's folder. On GPUs it is a real launch."""
    return train if device == "gpu" else functools.partial(pools.train, tmp_path)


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
