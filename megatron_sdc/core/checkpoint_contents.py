"""A fingerprint of all items in a distributed checkpoint, taken as they are saved and again from the files.

It is a sum over the items, so it needs neither the model nor the layout that saved them.
"""

import contextlib
import io
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

from megatron_sdc.formats.checkpoints.records import Contents
from megatron_sdc.formats.io import UnreadableError
from megatron_sdc.kernels.fingerprint import derive_key, fingerprint


class Items:
    """Collects the fingerprints of the items that one rank writes or reads."""

    def __init__(self, key: int) -> None:
        self._key = key
        self._fingerprints: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        self._objects: set[str] = set()

    def add(self, index: MetadataIndex, data: Tensor | io.BytesIO) -> None:
        if isinstance(data, io.BytesIO):
            self._objects.add(index.fqn)
            data = torch.from_numpy(np.frombuffer(data.getvalue(), np.uint8).copy())
        # A writer may convert other kinds of tensor. They are left out, which the count then shows.
        if type(data) in (Tensor, torch.nn.Parameter):
            self._fingerprints[index.fqn, tuple(index.offset or ())] = fingerprint(data, self._key)

    def contents(self, *, only_objects: bool = False) -> Contents:
        """Returns the count and sum of the items so far. Objects are the items that are not tensors."""
        places = (place for place in self._fingerprints if place[0] in self._objects or not only_objects)
        return total(Contents(1, derive_key(repr(place), int(self._fingerprints[place]))) for place in places)


def total(parts: Iterable[Contents]) -> Contents:
    """Returns the contents of several disjoint sets of items together."""
    count = 0
    value = 0
    for part in parts:
        count += part.items
        value = (value + part.fingerprint) % 2**64
    return Contents(count, value)


class BrokenFileError(Exception):
    """The storage has answered, but with something that torch cannot read."""


class StoredItem(NamedTuple):
    """Says where in its file one item lies."""

    name: MetadataIndex
    offset: int
    length: int
    is_object: bool


class DataFile(NamedTuple):
    """Names one of a checkpoint's files, with its items in the order in which they lie."""

    name: str
    items: list[StoredItem]


def read_contents(checkpoint: Path, key: int, *, on_read: Callable[[int], object] = int) -> Contents:
    """Returns the contents of all of a checkpoint's files. Raises what `read_files` does."""
    return read_files(checkpoint, list_files(checkpoint), key, on_read=on_read)


def list_files(checkpoint: Path, *, only_objects: bool = False) -> list[DataFile]:
    """Returns the files that the checkpoint's `.metadata` names, sorted. Raises what `read_files` does."""
    files = defaultdict(list)
    with _reading():
        metadata = _metadata(checkpoint)
        for index, place in metadata.storage_data.items():
            is_object = isinstance(metadata.state_dict_metadata.get(index.fqn), BytesStorageMetadata)
            if is_object or not only_objects:
                files[place.relative_path].append(StoredItem(index, place.offset, place.length, is_object))
        return [DataFile(name, sorted(files[name], key=lambda item: item.offset)) for name in sorted(files)]


def read_files(
    checkpoint: Path, files: Iterable[DataFile], key: int, *, on_read: Callable[[int], object] = int
) -> Contents:
    """Returns the contents of these files. It reads one item at a time, and gives `on_read` its size.

    Raises BrokenFileError if a file is surely damaged, and UnreadableError if the cause may be here.
    """
    items = Items(key)
    with _reading():
        for file in files:
            with (checkpoint / file.name).open("rb") as stream:
                for item in file.items:
                    stream.seek(item.offset)
                    data = io.BytesIO(stream.read(item.length))
                    items.add(item.name, data if item.is_object else _tensor(data, file.name))
                    on_read(item.length)
    return items.contents()


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Turns every error inside, other than BrokenFileError, into UnreadableError."""
    try:
        yield
    except BrokenFileError:
        raise
    except Exception as error:
        message = f"it cannot be read ({type(error).__name__}: {error})"
        raise UnreadableError(message.splitlines()[0]) from error


def _metadata(checkpoint: Path) -> Any:
    try:
        with (checkpoint / ".metadata").open("rb") as file:
            return pickle.load(file)
    except (pickle.UnpicklingError, EOFError) as error:
        raise BrokenFileError(".metadata is broken") from error


def _tensor(data: io.BytesIO, file: str) -> Any:
    try:
        return torch.load(data, "cpu", weights_only=True)
    except Exception as error:
        # Memory may be short, or the item be of a kind that this torch does not know.
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(data) as archive:
            if archive.testzip() is None:
                raise
        raise BrokenFileError(f"{file} is broken") from error
