"""Reads users' signatures: a TOML file of named profiles."""

import os
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError, suggest
from megatron_sdc.formats.io import printable
from megatron_sdc.lab.faults.formats import FORMATS
from megatron_sdc.lab.faults.profiles import (
    OPERATIONS,
    Profile,
    errors_about,
    read_bit,
    read_choice,
    read_count,
    read_field,
    read_fraction,
    read_integer,
    read_number,
    read_shape,
)
from megatron_sdc.lab.toml_file import read_toml

SCHEMA = 1
_KEYS = ("operation", "field", "bit", "count", "masks", "shape", "density", "weight")
_MOST_WEIGHT = 1e18


def load_signature(path: Path, name: str) -> tuple[Profile, ...]:
    """Returns the variants of one signature. A mistake anywhere in the file is an error."""
    try:
        # Opening a pipe could wait forever.
        if os.access(path, os.F_OK) and not path.is_file():
            raise SDCError("it is not a regular file")
        signatures = read_toml(path, "signature", _signatures)
        if name not in signatures:
            raise SDCError(f"no signature is called {name!r}; {suggest(name, signatures)}")
    except SDCError as error:
        raise SDCError(printable(f"{path}: {error}")) from None
    return signatures[name]


def _table(value: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        raise SDCError(f"it must be a table with some of {', '.join(keys)}")
    for key in value:
        if key not in keys:
            raise SDCError(f"unknown key {key!r}; {suggest(key, keys)}")
    return value


def _signatures(document: dict[str, Any]) -> dict[str, tuple[Profile, ...]]:
    if "schema" not in document:
        raise SDCError(f"schema is missing; start the file with `schema = {SCHEMA}`")
    if type(document["schema"]) is not int or document["schema"] != SCHEMA:
        raise SDCError(f"it has schema {document['schema']!r:.40}, and this release reads {SCHEMA}")
    tables = _table(document, ("schema", "signatures")).get("signatures")
    if not isinstance(tables, dict) or not tables:
        raise SDCError("it has no [signatures.NAME] table")
    return {name: _variants(f"signatures.{name}", value) for name, value in tables.items()}


def _variants(key: str, value: Any) -> tuple[Profile, ...]:
    tables = value if isinstance(value, list) and value else [value]
    profiles = []
    for position, table in enumerate(tables, 1):
        with errors_about(f"{key}, variant {position}" if len(tables) > 1 else key):
            profiles.append(_profile(_table(table, _KEYS)))
    return tuple(profiles)


def _profile(table: dict[str, Any]) -> Profile:
    if "field" not in table and "masks" not in table:
        raise SDCError("give a field, masks or both")
    if "bit" in table and "count" in table:
        raise SDCError("give a bit or a count, not both")
    if "field" not in table and ("bit" in table or "count" in table):
        raise SDCError("bit and count go only with a field")
    values: dict[str, Any] = {}
    readers = {
        "operation": lambda text: read_choice(text, OPERATIONS),
        "field": read_field,
        "bit": lambda text: read_bit(text, values["field"]),
        "count": lambda text: read_count(text, values["field"]),
        "shape": read_shape,
        "density": read_fraction,
        "weight": _weight,
    }
    # The order of `_KEYS` puts the field before the bit and the count, which depend on it.
    for key in _KEYS:
        if key not in table:
            continue
        with errors_about(key):
            values[key] = _masks(table[key]) if key == "masks" else readers[key](_text(table[key]))
    return Profile(**values)


def _text(value: Any) -> str:
    """Returns a TOML value as text. Values are read as in a spec, so a number may be in quotes."""
    if isinstance(value, int) and value.bit_length() > 64:
        raise SDCError("the number is too large")
    if isinstance(value, list | dict):
        raise SDCError("it takes a single value")
    return str(value)


def _weight(text: str) -> float:
    if not 0 < read_number(text) <= _MOST_WEIGHT:
        raise SDCError(f"{text} is not above 0 and at most {_MOST_WEIGHT:g}")
    return float(text)


def _masks(value: Any) -> tuple[tuple[str, int], ...]:
    masks = []
    for name, given in _table(value, tuple(FORMATS)).items():
        with errors_about(name):
            if (mask := read_integer(_text(given), 1)) >> FORMATS[name].width:
                raise SDCError(f"{mask:#x} does not fit in {FORMATS[name].width} bits")
        masks.append((name, mask))
    return tuple(masks)
