"""Packages and programs that a test may lack, and those that are downloaded for it."""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

from helpers import ROOT
from helpers.processes import run_command

DOWNLOADS = ROOT / ".pytest_cache" / "downloads"
# The release that Megatron asks for. What the tests use of it is plain Python, and needs no newer C library.
RESILIENCY = ("--platform=manylinux_2_39_x86_64", "--only-binary=:all:", "nvidia-resiliency-ext==0.7.1")


def give_up(reason):
    """Skips the test. With CI set, everything must be there, so the test fails."""
    __tracebackhide__ = True
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def require(*modules):
    """Call it in a test, in a fixture, or in a file before that imports them."""
    __tracebackhide__ = True
    for name in modules:
        if importlib.util.find_spec(name) is None:
            give_up(f"needs the package {name}")


def python_3_10():
    """Returns the path of the Python that a stock DGX or HyperPod node has, or skips the test."""
    of_pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob("versions/3.10.*/bin/python")
    return str(next(of_pyenv, None) or shutil.which("python3.10") or pytest.skip("needs Python 3.10"))


def pip(action, *arguments, with_dependencies=False):
    options = ["--retries=1", *["--no-deps"] * (not with_dependencies)]
    code, output = run_command([sys.executable, "-m", "pip", action, *options, *arguments])
    if code:
        give_up(f"could not {action} {arguments[-1]}: {output.strip()[-300:]}")


def made_once(parent, key, make):
    """A folder for `key`, which `make` fills unless this or another of pytest's processes has done so."""
    folder = parent / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.with_suffix(".done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            folder.with_suffix(".done").touch()
    return folder


def installed(*requirements, with_dependencies=()):
    """A folder with these packages, kept between runs. Megatron behaves differently if it can import them."""

    def install(folder):
        if requirements:
            pip("install", "--no-compile", "--target", folder, *requirements)
        if with_dependencies:
            pip("install", "--no-compile", "--target", folder, *with_dependencies, with_dependencies=True)
        # The folder may come first on the path, and torch must keep the NumPy that it was built for.
        for path in folder.glob("numpy*"):
            shutil.rmtree(path)

    return made_once(DOWNLOADS, (requirements, with_dependencies, sys.implementation.cache_tag), install)


def downloaded(requirement, *key):
    """The wheel that meets the requirement. It is fetched again only for another `key`."""

    def download(folder):
        pip("download", "--only-binary=:all:", "--dest", folder, requirement)

    (wheel,) = made_once(DOWNLOADS, (requirement, *key), download).glob("*.whl")
    return wheel
