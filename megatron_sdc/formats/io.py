"""File writes that leave either the old content or the new."""

import json
import os
import shutil
import sys
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file that `path` leads to, keeping its permissions."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def append_line(path: Path, line: bytes) -> None:
    """Append a whole line or nothing. A line that a killed writer left open is closed first."""
    with path.open("a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        rest = b"\n" * is_torn + line + b"\n"
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            if file.seek(0, os.SEEK_END) > size:
                file.truncate(size)
            raise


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
