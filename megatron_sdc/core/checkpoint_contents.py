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
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

from megatron_sdc.formats.checkpoints.records import Contents
from megatron_sdc.formats.io import UnreadableError
from megatron_sdc.kernels.fingerprint import derive_key, fingerprint


class Items:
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
        places = (place for place in self._fingerprints if place[0] in self._objects or not only_objects)
        return total(Contents(1, derive_key(repr(place), int(self._fingerprints[place]))) for place in places)


def total(parts: Iterable[Contents]) -> Contents:
    count = value = 0
    for part in parts:
        count, value = count + part.items, (value + part.fingerprint) % 2**64
    return Contents(count, value)


class BrokenFileError(Exception):
    """The storage has answered, but with something that torch cannot read."""


def read_contents(
    checkpoint: Path,
    key: int,
    *,
    part: int = 0,
    parts: int = 1,
    only_objects: bool = False,
    on_read: Callable[[int], Any] = int,
) -> Contents:
    """Of every `parts`-th file, one item at a time. `on_read` gets their sizes.

    Raises BrokenFileError if a file is surely damaged, and UnreadableError if the cause may be here.
    """
    items = Items(key)
    try:
        metadata = _metadata(checkpoint)
        kinds = metadata.state_dict_metadata
        objects = {name for name, kind in kinds.items() if isinstance(kind, BytesStorageMetadata)}
        wanted = {
            i: place for i, place in metadata.storage_data.items() if i.fqn in objects or not only_objects
        }
        for name, places in list(_by_file(wanted))[part::parts]:
            with (checkpoint / name).open("rb") as file:
                for index, place in places:
                    file.seek(place.offset)
                    data = io.BytesIO(file.read(place.length))
                    items.add(index, data if index.fqn in objects else _tensor(data, name))
                    on_read(place.length)
    except BrokenFileError:
        raise
    except Exception as error:
        raise UnreadableError(
            f"it cannot be read ({type(error).__name__}: {error})".splitlines()[0]
        ) from error
    return items.contents()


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


def _by_file(places: dict[MetadataIndex, Any]) -> Iterator[tuple[str, list[tuple[MetadataIndex, Any]]]]:
    files = defaultdict(list)
    for index, place in places.items():
        files[place.relative_path].append((index, place))
    for name in sorted(files):
        yield name, sorted(files[name], key=lambda pair: pair[1].offset)
