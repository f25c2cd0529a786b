"""What all stored formats share: safe writes, and JSON that is checked against a dataclass.

A format's schema is a dataclass. `to_json` turns an instance into JSON values, and `parse` turns those back
and checks each against its field's annotation. Jobs and the supervisor use this, so it needs only the
standard library.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import types
import typing
import uuid
from collections.abc import Container, Mapping
from dataclasses import MISSING, dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

from megatron_sdc.python310 import UTC, StrEnum

JsonObject = dict[str, Any]
T = TypeVar("T")

_MOST_BYTES = 256 << 20
# Standard JSON has no such numbers, so a format may store them as text.
_NON_FINITE = ("nan", "inf", "-inf")


class UnreadableError(Exception):
    """A stored file cannot be used. The message names the file and what is wrong with it."""


class FieldError(UnreadableError):
    """A field is missing, or its value does not fit its annotation."""

    def __init__(self, file: str, path: tuple[str, ...], value: object) -> None:
        super().__init__(f"{file} has no valid {'.'.join(path)!r}")
        self.path = path
        """The keys that lead to the field, outermost first."""
        self.value = value
        """The value that was found, or `dataclasses.MISSING`."""


@dataclass(frozen=True)
class OneOf:
    """Limits a field to these values, as in `Annotated[str, OneOf(STATES)]`."""

    values: Container[object]


@dataclass(frozen=True)
class Lenient:
    """Makes an invalid value count as the field's default. With a default, the field is never required."""


@dataclass(frozen=True, kw_only=True)
class Timestamp:
    """The field that `write_record` adds to every record."""

    time: str


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def printable(text: str) -> str:
    """Escapes control characters, with which text from a file could drive a terminal or hide other text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces the file that `path` leads to, and keeps its permissions. A failure leaves the old content."""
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
    """Appends a whole line or nothing. A line that a killed writer left open is closed first."""
    with path.open("a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        rest = line + b"\n"
        if size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n":
            rest = b"\n" + rest
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            if file.seek(0, os.SEEK_END) > size:
                file.truncate(size)
            raise


def write_record(path: Path, schema: int, fields: Mapping[str, Any], indent: int | None = 1) -> None:
    """Writes a JSON file atomically, with the format's version and the time before the fields."""
    text = json.dumps({"schema": schema, "time": now(), **fields}, indent=indent)
    write_atomically(path, text.encode() + b"\n")


def read_json(path: Path, schema: int) -> JsonObject:
    """Returns the unchecked fields of a JSON file of this version, or raises UnreadableError."""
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
    return found


def read_record(path: Path, schema: int, cls: type[T], *, require_all: bool = False) -> T:
    """Reads a JSON file of this version into the dataclass `cls`, or raises UnreadableError."""
    return parse(cls, read_json(path, schema), path.name, require_all=require_all)


def to_json(record: Any) -> JsonObject:
    """Returns a dataclass's fields as values that `json.dumps` takes."""
    return {_key(field): _dump(getattr(record, field.name)) for field in dataclasses.fields(record)}


def parse(cls: type[T], fields: object, file: str, *, require_all: bool = False) -> T:
    """Builds a `cls` from JSON values, or raises a FieldError that names `file` and the field.

    Unknown keys are ignored, since a later release may add some. A field that has a default may be
    missing, unless `require_all` is set.
    """
    return typing.cast(T, _Loader(file, require_all=require_all).load(cls, fields, ()))


def parse_leniently(cls: type[T], fields: JsonObject) -> T:
    """Builds the dataclass `cls` for display. A missing or invalid field gets its default, or is empty."""
    return typing.cast(T, _Loader("", is_lenient=True).load(cls, fields, ()))


def is_valid(annotation: Any, value: object) -> bool:
    """Returns whether a JSON value fits an annotation."""
    try:
        _Loader("").load(annotation, value, ())
    except FieldError:
        return False
    return True


def _key(field: dataclasses.Field[Any]) -> str:
    """Returns a field's key in JSON. The field `from_` has the key `from`, which Python reserves."""
    return field.name.removesuffix("_")


def _dump(value: object) -> object:
    if isinstance(value, dict):
        return {key: _dump(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_dump(item) for item in value]
    if isinstance(value, datetime):
        return value.isoformat()
    if dataclasses.is_dataclass(value):
        return to_json(value)
    return value


@dataclass(frozen=True)
class _Loader:
    """Checks JSON values against annotations, and converts them.

    It knows `str`, `int`, `float`, `bool`, `Any`, `X | None`, `list[X]`, `dict[str, X]`, `dict[int, X]`,
    a `datetime` with its time zone, a `StrEnum`, a dataclass, and `Annotated` with `OneOf` or `Lenient`.
    """

    file: str
    require_all: bool = False
    is_lenient: bool = False

    def load(self, annotation: Any, value: Any, path: tuple[str, ...]) -> Any:
        # The type is compared exactly, so that `true` is no integer.
        if type(value) is annotation or annotation is Any:
            return value
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        # A conversion that fails ends in the error below.
        with contextlib.suppress(ValueError, OverflowError):
            if origin is Annotated:
                loaded = self.load(arguments[0], value, path)
                if all(loaded in rule.values for rule in arguments if isinstance(rule, OneOf)):
                    return loaded
            elif origin in (types.UnionType, typing.Union):
                return None if value is None else self.load(arguments[0], value, path)
            elif origin is list and isinstance(value, list):
                return [self.load(arguments[0], item, path) for item in value]
            elif origin is dict and isinstance(value, dict):
                key_type, item_type = arguments
                return {key_type(key): self.load(item_type, item, path) for key, item in value.items()}
            elif annotation is float and (type(value) is int or value in _NON_FINITE):
                return float(value)
            elif annotation is datetime and isinstance(value, str):
                if (time := datetime.fromisoformat(value)).tzinfo:
                    return time
            elif origin is None and isinstance(annotation, type) and issubclass(annotation, StrEnum):
                return annotation(value)
            elif dataclasses.is_dataclass(annotation) and isinstance(value, dict):
                return self._load_dataclass(annotation, value, path)
        raise FieldError(self.file, path, value)

    def _load_dataclass(self, cls: Any, found: JsonObject, path: tuple[str, ...]) -> Any:
        values = {}
        for field in dataclasses.fields(cls):
            key = _key(field)
            has_default = field.default is not MISSING or field.default_factory is not MISSING
            is_lenient = self.is_lenient or Lenient() in typing.get_args(field.type)
            if key in found:
                try:
                    values[field.name] = self.load(field.type, found[key], (*path, key))
                except FieldError:
                    if not is_lenient:
                        raise
            elif not self.is_lenient and ((self.require_all and not is_lenient) or not has_default):
                raise FieldError(self.file, (*path, key), MISSING)
            if field.name not in values and not has_default:
                # Calling a type gives its empty value, such as "", 0 or [].
                values[field.name] = typing.cast(Any, field.type)()
        return cls(**values)
