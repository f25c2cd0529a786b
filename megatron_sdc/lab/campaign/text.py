"""A study's data as one row of tokens. Its end is held out."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_sdc.errors import SDCError

BUILT_IN = "python-docs"
_HELD_OUT_SHARE = 0.1
_HELD_OUT_SAMPLES = 128
_LEAST_SAMPLES = 20
_HASHED_BYTES = 16 << 20


@dataclass(frozen=True)
class Source:
    kind: str
    """`BUILT_IN`, `text`, or `megatron` for the prefix of an indexed dataset."""
    path: Path = Path()

    def files(self) -> list[Path]:
        suffixes = {BUILT_IN: (), "text": ("",), "megatron": (".idx", ".bin")}[self.kind]
        return [Path(f"{self.path}{suffix}") for suffix in suffixes]

    def digest(self) -> str:
        """Of each file's size and beginning."""
        digest = hashlib.sha256(_built_in() if self.kind == BUILT_IN else b"")
        for path in self.files():
            with path.open("rb") as file:
                digest.update(b"%d %b" % (path.stat().st_size, file.read(_HASHED_BYTES)))
        return digest.hexdigest()


def find_source(data: str, folder: Path, sequence: int) -> Source:
    path = folder / data
    try:
        if data == BUILT_IN:
            source, size = Source(BUILT_IN), len(_built_in())
        else:
            source = Source(
                "text" if path.is_file() and path.suffix not in (".bin", ".idx") else "megatron", path
            )
            if not all(file.is_file() for file in source.files()):
                raise SDCError(
                    f"{str(path)!r} is neither a text file nor the prefix of a .bin and an .idx file"
                )
            size = source.files()[-1].stat().st_size
            source.digest()
    except (OSError, ValueError) as error:
        raise SDCError(f"data: {getattr(error, 'strerror', None) or error}") from None
    _require_size(size, sequence)
    return source


def _built_in() -> bytes:
    from pydoc_data.topics import topics

    # Without its indentation, so that there is more to learn than runs of spaces.
    paragraphs = [" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")]
    return "\n".join(dict.fromkeys(paragraphs)).encode()


def _require_size(tokens: int, sequence: int) -> None:
    if tokens < (least := _LEAST_SAMPLES * (sequence + 1)):
        raise SDCError(f"data: it is too short; sequences of {sequence} need {least:,} tokens")


class Text:
    """A sample is a row of `sequence + 1` tokens. It depends only on what is asked for."""

    def __init__(self, source: Source, sequence: int, vocabulary: int) -> None:
        self._tokens: NDArray[Any]
        if source.kind == "megatron":
            from megatron_sdc.lab.campaign.launch import indexed_tokens

            self._tokens = indexed_tokens(source.path)
        elif source.kind == "text":
            self._tokens = np.memmap(source.path, np.uint8, "r")
        else:
            self._tokens = np.frombuffer(_built_in(), np.uint8)
        _require_size(len(self._tokens), sequence)
        self._length, self._vocabulary = sequence + 1, vocabulary
        self._split = len(self._tokens) - int(len(self._tokens) * _HELD_OUT_SHARE)

    def training(self, seed: int, step: int, rank: int, samples: int) -> NDArray[np.int64]:
        starts = np.random.default_rng([seed, step, rank]).integers(self._split - self._length, size=samples)
        return self._rows(starts)

    def held_out(self) -> NDArray[np.int64]:
        return self._rows(np.linspace(self._split, len(self._tokens) - self._length, _HELD_OUT_SAMPLES))

    def _rows(self, starts: NDArray[Any]) -> NDArray[np.int64]:
        rows = self._tokens[starts.astype(np.int64)[:, None] + np.arange(self._length)].astype(np.int64)
        if rows.max() >= self._vocabulary:
            raise SDCError(f"data: it has token {rows.max()}; raise vocabulary in [training] above that")
        return np.asarray(rows)
