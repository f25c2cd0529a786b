"""Tells from the call stack whether the plugin is at work, and where."""

import functools
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch
import triton

import megatron_sdc

_PACKAGE = f"{Path(megatron_sdc.__file__).parent}/"
_HERE = Path(__file__).parent
_PLUGIN = (_PACKAGE, *(f"{_HERE.parent}/scripts/{name}.py" for name in ("planted_bugs", "strict_programs")))
# These stand for Megatron's side of a job.
_NOT_PLUGIN = tuple(_PACKAGE + part for part in ("lab/cpu/", "lab/demo/", "cli.py"))
_TORCH = f"{Path(torch.__file__).parent}/"
# These only pass on what their caller asks for.
_GO_BETWEENS = (_TORCH, f"{Path(triton.__file__).parent}/", f"{_HERE}/", f"{_PACKAGE}lab/cpu/mode.py", "<")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Place(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def is_plugin(self):
        return _is_plugin(self.file)

    @property
    def is_kernel(self):
        """Whether the code here stands for a GPU's kernel, and so has no part on the host."""
        return self.file.startswith(f"{_PACKAGE}lab/cpu/engine/")

    def __str__(self):
        return (
            f"{self.file.removeprefix(_PACKAGE).rpartition('site-packages/')[2]}:{self.line} {self.function}"
        )


@functools.cache
def _is_plugin(file):
    return file.startswith(_PLUGIN) and not file.startswith(_NOT_PLUGIN)


@functools.cache
def _is_go_between(file):
    is_standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    return is_standard or (file.startswith(_GO_BETWEENS) and not file.startswith(f"{_TORCH}optim/"))


def is_called_by_plugin(*, or_engine=False):
    """Returns whether the function that asks was called by the plugin itself, with no code between.

    CPU mode tells Transformer Engine of a GPU too, and `or_engine` is for those answers.
    """
    file = sys._getframe(2).f_code.co_filename
    return _is_plugin(file) or (or_engine and "/transformer_engine/" in file)


def here():
    """Returns the place whose call has led to the stand-in."""
    frame = sys._getframe(1)
    while frame.f_back and _is_go_between(frame.f_code.co_filename):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def answer_plugin(owner, name, answer):
    """Makes the plugin's calls of a function go to `answer`. Other callers still get the function."""
    function = getattr(owner, name)

    def call(*args, **kwargs):
        return (answer if is_called_by_plugin() else function)(*args, **kwargs)

    setattr(owner, name, call)
