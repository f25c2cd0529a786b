import functools

import jobs
import pytest
import torch


@pytest.fixture
def train(tmp_path):
    """Runs a job in this test's folder."""
    return functools.partial(jobs.launch, tmp_path)


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """The fault-free run, without the plugin, for given Megatron flags. Each is run only once."""

    @functools.cache
    def clean_run(flags, *, steps=8, ranks=3, quirks=""):
        folder = tmp_path_factory.mktemp("clean")
        job = jobs.launch(folder, flags, steps=steps, ranks=ranks, quirks=quirks, with_plugin=False)
        job.assert_exit(0)
        return job

    return clean_run


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
