"""What the tests' fork server does once, so that no rank has to."""

import argparse
import functools
import gc
import importlib

import megatron_sdc.adapters.preload  # noqa: F401

# Every job would import these as it runs.
for name in ("numpy.ma", "megatron.core.datasets.helpers", "megatron.core.tokenizers.text"):
    importlib.import_module(name)


def _parse_help_texts_once():
    from megatron.training.argument_utils import ArgumentGroupFactory
    from megatron.training.arguments import add_megatron_arguments

    parse, factory = ArgumentGroupFactory._get_field_docstrings, object.__new__(ArgumentGroupFactory)
    parsed = functools.cache(lambda config: parse(factory, config))
    ArgumentGroupFactory._get_field_docstrings = lambda self, config: parsed(config)
    add_megatron_arguments(argparse.ArgumentParser())


_parse_help_texts_once()
gc.freeze()
# A step makes thousands of short-lived objects, and a job is too short to need them collected often.
gc.set_threshold(50_000)
