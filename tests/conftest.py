"""The tiers, and the fixtures that several of them use. docs/contributing.md describes both."""

import functools
import gc
import os

import pytest
import torch

pytest.register_assert_rewrite("helpers")

from helpers import bridge, jobs, outside, processes
from helpers.controller_site import site_fixture  # noqa: F401
from helpers.matrix import support_table
from megatron_sdc.lab.launcher import held_port

_MARKS_OF_FOLDERS = {"external": "slow", "gpu": "gpu"}
_CELL_MARKS = pytest.StashKey[dict]()


@pytest.fixture
def device(request):
    return "gpu" if request.node.get_closest_marker("gpu") else "cpu"


@pytest.fixture
def port():
    with held_port() as number:
        yield number


@pytest.fixture
def train(tmp_path, device):
    """Launches a job in this test's folder."""
    return functools.partial(jobs.launch, tmp_path, on_gpu=device == "gpu")


@pytest.fixture
def clean(tmp_path_factory, device):
    """A real launch with these Megatron flags, no fault and no plugin. Each is run only once."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def clean_run(flags, *, steps=8, ranks=3, quirks=""):
        options = {"steps": steps, "ranks": ranks, "quirks": quirks, "on_gpu": device == "gpu"}

        def launch(folder):
            jobs.launch(folder, flags, with_plugin=False, **options).assert_exit(0)

        return jobs.finished(outside.made_once(shared / "clean", (flags, options), launch), [0] * ranks)

    return clean_run


@pytest.fixture(scope="session")
def bridge_site():
    """A folder with Megatron-Bridge, without its GPU libraries."""
    return bridge.site()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests outside the quick tier")
    parser.addoption("--slow", action="store_true", help="run the rest of what CI runs after the quick tier")


def pytest_configure():
    processes.schedule_in_long_slices()
    # Each full collection walks all of torch's and Megatron's objects.
    gc.set_threshold(50_000)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Jobs on GPUs take turns. On CPU, a worker keeps several ranks busy, unless it waits for Slurm."""
    if torch.cuda.is_available() or config.option.markexpr == "gpu":
        return 0
    return min(max(len(os.sched_getaffinity(0)) // 2, 3), 8)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("also_on_gpu"):
        metafunc.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


def pytest_itemcollected(item):
    if mark := _MARKS_OF_FOLDERS.get(item.path.parent.name):
        item.add_marker(mark)


def pytest_collection_modifyitems(config, items):
    is_wanted = {item: _is_wanted(item, config) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted[item]])
    items[:] = filter(is_wanted.get, items)


def _is_wanted(item, config):
    """Tests that are chosen by a path or by `-m` run whatever their tier."""
    if config.option.markexpr:
        return True
    marks = {mark.name for mark in item.iter_markers()}
    if "gpu" in marks and not torch.cuda.is_available():
        return False
    cases = getattr(item.get_closest_marker("thorough"), "args", None)
    is_thorough = cases is not None and (not cases or item.callspec.id.removeprefix("cpu-") in cases)
    is_quick = not is_thorough and "gpu" not in marks and ("quick" in marks or "slow" not in marks)
    if config.option.slow:
        return not (is_quick or is_thorough)
    return is_quick or config.option.all or config.args_source is config.ArgsSource.ARGS


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_runtest_makereport(item, call):
    cell = item.callspec.params.get("cell") if hasattr(item, "callspec") else None
    if cell and (call.excinfo or call.when == "call"):
        is_skipped = call.excinfo and call.excinfo.errisinstance(pytest.skip.Exception)
        mark = "not run" if is_skipped else "FAILED" if call.excinfo else "GPU"
        item.config.stash.setdefault(_CELL_MARKS, {})[cell] = mark


def pytest_terminal_summary(terminalreporter, config):
    if marks := config.stash.get(_CELL_MARKS, None):
        terminalreporter.section("support table")
        terminalreporter.line(support_table(marks))
