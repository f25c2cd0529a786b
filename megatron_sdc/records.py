"""JSON files that carry their format's version."""

import json
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatron_sdc.files import write_atomically

_MOST_BYTES = 256 << 20


class UnreadableError(Exception):
    """The message names the file and what is wrong with it."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def is_a(value: Any, kind: type, *contents: type) -> bool:
    """Whether a JSON value has this type, and holds only values of the other types."""
    items = value.values() if isinstance(value, dict) else value
    return type(value) is kind and (not contents or all(type(item) in contents for item in items))


def printable(text: str) -> str:
    """Text from a file must not drive the terminal, nor be more than its encoding can hold."""
    safe = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return safe.encode(encoding, "backslashreplace").decode(encoding)


def write_record(path: Path, schema: int, fields: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps({"schema": schema, "time": now(), **fields}, indent=1).encode() + b"\n")


def read_record(
    path: Path, schema: int, types: Mapping[str, tuple[type, ...]] | None = None
) -> dict[str, Any]:
    """`types` holds the arguments of `is_a` for each field that must be there."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except FileNotFoundError:
        raise UnreadableError(f"it has no {path.name}") from None
    except OSError as error:
        raise UnreadableError(f"{path.name} cannot be read: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise UnreadableError(f"{path.name} is larger than {_MOST_BYTES >> 20} MiB")
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        raise UnreadableError(f"{path.name} is cut short or is not JSON") from None
    if not isinstance(found, dict) or "schema" not in found:
        raise UnreadableError(f"{path.name} has no 'schema'")
    if found["schema"] != schema:
        raise UnreadableError(f"{path.name} has schema {found['schema']!r}, and this release reads {schema}")
    for name, kind in (types or {}).items():
        if not is_a(found.get(name), *kind):
            raise UnreadableError(f"{path.name} has no valid {name!r}")
    return found
