"""What a study trains: its model, and its data as one row of tokens whose end is held out."""

import dataclasses
import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.toml_file import Table

PRECISIONS = ("fp32", "fp16", "bf16", "fp8")


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden: int
    heads: int
    feed_forward: int
    vocabulary: int
    sequence: int
    micro_batch: int
    microbatches: int
    """The number of microbatches that each rank has in a step."""
    learning_rate: float
    warm_up: int
    weight_spread: float = 0.02
    """The standard deviation of the first weights."""
    has_biases: bool = False
    is_llama: bool = False
    """Whether it is a LLaMA, with RMSNorm, SwiGLU, rotary positions and an output layer of its own."""


@dataclass(frozen=True)
class Setup:
    """How the model is trained."""

    engine: bool = False
    """Whether all precisions run on Transformer Engine. On CPU, otherwise only FP8 does."""
    distributed_optimizer: bool = False
    tensor_parallel: int = 1


PRESETS = {
    "tiny": ModelSpec(2, 32, 2, 64, 256, 16, 8, 2, 6e-3, 20, weight_spread=0.1),
    "gpt2-small": ModelSpec(12, 768, 12, 3072, 50257, 1024, 4, 2, 6e-4, 100, has_biases=True),
    "gpt2-medium": ModelSpec(24, 1024, 16, 4096, 50257, 1024, 2, 4, 3e-4, 100, has_biases=True),
    "llama-60m": ModelSpec(8, 512, 8, 1376, 32000, 256, 16, 2, 1e-3, 100, is_llama=True),
    "llama-350m": ModelSpec(24, 1024, 16, 2736, 32000, 256, 16, 2, 1e-3, 100, is_llama=True),
    "llama-1.3b": ModelSpec(24, 2048, 32, 5472, 32000, 256, 8, 4, 5e-4, 100, is_llama=True),
}
_MOST = {
    "layers": 256,
    "hidden": 32_768,
    "heads": 256,
    "feed_forward": 131_072,
    "vocabulary": 1 << 20,
    "sequence": 131_072,
    "micro_batch": 4096,
    "microbatches": 1024,
    "warm_up": 1_000_000,
}
_FP8_MULTIPLE = 16


def read_model(preset: str, overrides: object, *, has_fp8: bool) -> ModelSpec:
    """Returns the preset with the changes that the study's `[training]` table asks for."""
    table = Table(overrides, (*_MOST, "learning_rate"), "[training]")
    base = PRESETS[preset]
    sizes: dict[str, Any] = {}
    for key, most in _MOST.items():
        least = 0 if key == "warm_up" else 1
        sizes[key] = table.whole(key, getattr(base, key), least, most)
    rate = table.number("learning_rate", base.learning_rate, 1)
    model = dataclasses.replace(base, **sizes, learning_rate=rate)
    if model.hidden % model.heads:
        raise table.error("heads", f"{model.heads} does not divide hidden, which is {model.hidden}")
    for key in ("hidden", "feed_forward", "sequence"):
        if has_fp8 and sizes[key] % _FP8_MULTIPLE:
            raise table.error(key, f"fp8 needs a multiple of {_FP8_MULTIPLE}, not {sizes[key]}")
    return model


def read_setup(study: Table, model: ModelSpec, ranks: int, *, has_fp8: bool) -> Setup:
    shards = study.whole("tensor_parallel", 1, 1, ranks)
    multiple = shards * (_FP8_MULTIPLE if has_fp8 else 1)
    sizes = ("ranks", ranks, shards), ("heads", model.heads, shards)
    for name, size, needed in (
        *sizes,
        ("hidden", model.hidden, multiple),
        ("feed_forward", model.feed_forward, multiple),
    ):
        if size % needed:
            raise study.error("tensor_parallel", f"it needs {name} to be a multiple of {needed}, not {size}")
    engine = study.text("layers", "local", ("local", "engine")) == "engine"
    return Setup(engine, study.text("optimizer", "plain", ("plain", "distributed")) == "distributed", shards)


BUILT_IN = "python-docs"
_HELD_OUT_SHARE = 0.1
_HELD_OUT_SAMPLES = 128
_LEAST_SAMPLES = 20
_HASHED_BYTES = 16 << 20


@dataclass(frozen=True)
class Source:
    """Where a study's data comes from."""

    kind: str
    """The kind of source: `BUILT_IN`, `text`, or `megatron` for the prefix of an indexed dataset."""
    path: Path = Path()

    def files(self) -> list[Path]:
        suffixes = {BUILT_IN: (), "text": ("",), "megatron": (".idx", ".bin")}[self.kind]
        return [Path(f"{self.path}{suffix}") for suffix in suffixes]

    def digest(self) -> str:
        """Returns a hash of each file's size and beginning."""
        digest = hashlib.sha256(_built_in() if self.kind == BUILT_IN else b"")
        for path in self.files():
            with path.open("rb") as file:
                digest.update(b"%d %b" % (path.stat().st_size, file.read(_HASHED_BYTES)))
        return digest.hexdigest()


def find_source(data: str, folder: Path, sequence: int) -> Source:
    """Resolves the study's `data` key. Raises `SDCError` if the data cannot be read or is too short."""
    path = folder / data
    try:
        if data == BUILT_IN:
            source = Source(BUILT_IN)
            size = len(_built_in())
        else:
            is_text = path.is_file() and path.suffix not in (".bin", ".idx")
            source = Source("text" if is_text else "megatron", path)
            if not all(file.is_file() for file in source.files()):
                raise SDCError(
                    f"{str(path)!r} is neither a text file nor the prefix of a .bin and an .idx file"
                )
            size = source.files()[-1].stat().st_size
            # A file that cannot be read must fail here, where the message names the key.
            source.digest()
    except (OSError, ValueError) as error:
        raise SDCError(f"data: {getattr(error, 'strerror', None) or error}") from None
    _require_size(size, sequence)
    return source


def _built_in() -> bytes:
    from pydoc_data.topics import topics

    # The indentation goes, so that there is more to learn than runs of spaces.
    paragraphs = [" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")]
    return "\n".join(dict.fromkeys(paragraphs)).encode()


def _indexed_tokens(prefix: Path) -> NDArray[Any]:
    """Returns all documents of a Megatron dataset, one after the other."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    try:
        return np.memmap(f"{prefix}.bin", IndexedDataset(str(prefix)).index.dtype, "r")
    except (AssertionError, OSError, ValueError, struct.error) as error:
        raise SDCError(f"data: {str(prefix)!r} is not a Megatron dataset: {error}") from None


def _require_size(tokens: int, sequence: int) -> None:
    if tokens < (least := _LEAST_SAMPLES * (sequence + 1)):
        raise SDCError(f"data: it is too short; sequences of {sequence} need {least:,} tokens")


class Text:
    """Draws samples of `sequence + 1` tokens. A draw depends only on its arguments, not on earlier draws."""

    def __init__(self, source: Source, sequence: int, vocabulary: int) -> None:
        self._tokens: NDArray[Any]
        if source.kind == "megatron":
            self._tokens = _indexed_tokens(source.path)
        elif source.kind == "text":
            self._tokens = np.memmap(source.path, np.uint8, "r")
        else:
            self._tokens = np.frombuffer(_built_in(), np.uint8)
        _require_size(len(self._tokens), sequence)
        self._length = sequence + 1
        self._vocabulary = vocabulary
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
