"""What the tests' fork server does once, so that no rank has to."""

import argparse
import contextlib
import functools
import gc
import importlib
import inspect

import megatron_sdc.lab.cpu.preload  # noqa: F401

# Every job would import these as it runs.
_LIBRARIES = ("numpy.ma", "megatron.core.datasets.helpers", "megatron.core.tokenizers.text", "helpers.pool")
# The package itself imports most of these only once a flag asks for them.
_OURS = (
    "cli",
    "lab.cpu.mode",
    "lab.faults.callback",
    "mcore.callbacks",
    "mcore.flags",
    "mcore.install",
    "ops.diagnosis.save",
)
for name in (*_LIBRARIES, *(f"megatron_sdc.{own}" for own in _OURS)):
    importlib.import_module(name)

# Before 0.21, a rank's first save spawns a process for this queue, which imports everything again.
with contextlib.suppress(ImportError, AttributeError):
    writer = importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async")
    inspect.unwrap(writer.get_write_results_queue).__defaults__ = ("fork",)


def _parse_help_texts_once():
    from megatron.training.argument_utils import ArgumentGroupFactory
    from megatron.training.arguments import add_megatron_arguments

    parse = ArgumentGroupFactory._get_field_docstrings
    factory = object.__new__(ArgumentGroupFactory)
    parsed = functools.cache(lambda config: parse(factory, config))
    ArgumentGroupFactory._get_field_docstrings = lambda self, config: parsed(config)
    add_megatron_arguments(argparse.ArgumentParser())


_parse_help_texts_once()
gc.freeze()
