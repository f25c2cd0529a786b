"""Evidence on disk. A bundle is one alarm's folder; each file in it is one rank's work, and stands alone.

A file is safetensors. Its metadata has `schema`, `about` (JSON) and `sha256`. Each tensor goes by its path in
the contents, and the tensor `outline` is a packed buffer of the rest: nesting, plain values and RNG states.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.errors import SDCError
from megatron_sdc.formats.io import UnreadableError, parse, to_json
from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.fingerprint import bytes_of

SCHEMA = 1
FOLDER = "evidence"
MOST_BUNDLES = 3
MOST_FILES = 2
MOST_BYTES = 4 << 30
"""The most bytes of tensors that one file may hold."""
_SUFFIX = ".safetensors"
_BUNDLE_NAME = re.compile(r"\d{8}T\d{12}-step\d+")
_STRUCTURE = "outline"
_STORED = "stored as"


@dataclass(frozen=True, kw_only=True)
class About:
    """What a file of evidence is about. It is stored as JSON in the file's metadata."""

    training: str
    step: int
    last_pass: int
    check: str
    tensor: str | None
    origin: int
    candidates: dict[str, str]
    """The node of each candidate device, by `Identity.place`."""
    form: str
    part: str
    is_real: bool
    """Whether all operands are the job's own. It is false if noise has replaced any."""
    shows_dispute: bool
    """Whether the job's own runs of this very work differed."""
    key: int
    blueprint: dict[str, Any]
    """The layer spec from which the part is rebuilt."""


@dataclass(frozen=True)
class Evidence:
    path: Path
    about: About
    digest: str
    tensors: Mapping[str, Tensor]

    def contents(self, name: str, device: torch.device) -> Tree:
        """Returns a fresh copy of a stored tree, so that a replay may change what it is given."""

        def fetch(_: str, value: Any) -> Any:
            if not _is_reference(value):
                return value
            stored = self.tensors[value[_STORED]]
            place = "cpu" if value["on_host"] else device
            tensor = torch.empty_strided(stored.shape, value["strides"], dtype=stored.dtype, device=place)
            return tensor.copy_(stored).requires_grad_(value["requires_grad"])

        return _mapped(fetch, unpack(self.tensors[_STRUCTURE])[name], name)


def require_safetensors(user: str) -> None:
    try:
        import safetensors.torch  # noqa: F401
    except ImportError as error:
        raise SDCError(f"{user} needs safetensors: pip install safetensors") from error


def bundle_name(time: str, step: int) -> str:
    """Returns a name for a bundle's folder. Names sort by `time`, whose format is `%Y%m%dT%H%M%S%f`."""
    return f"{time}-step{step}"


def staged(contents: Mapping[str, Tree]) -> dict[str, Tensor]:
    """Returns copies of the contents in CPU memory, ready for `write`."""
    tensors = {}

    def put_aside(path: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        tensors[path] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        # Kernels are chosen by memory layout, and a replay must get the same ones.
        strides = list(torch.empty_like(value, device="meta").stride())
        return {
            _STORED: path,
            "strides": strides,
            "on_host": value.is_cpu,
            "requires_grad": value.requires_grad,
        }

    structure = {name: _mapped(put_aside, tree, name) for name, tree in contents.items()}
    return tensors | {_STRUCTURE: pack(structure, torch.device("cpu"))}


def write(bundle: Path, about: About, tensors: dict[str, Tensor]) -> None:
    """Writes one rank's file, whole or not at all. Only the owner can read anything that this creates."""
    from safetensors.torch import save

    if (size := sum(tensor.nbytes for tensor in tensors.values())) > MOST_BYTES:
        raise SDCError(f"it would take {size >> 20} MiB, and the limit is {MOST_BYTES >> 20} MiB")
    text = json.dumps(to_json(about))
    content = save(tensors, {"schema": str(SCHEMA), "about": text, "sha256": _digest(text, tensors)})
    bundle.parent.parent.mkdir(parents=True, exist_ok=True)
    for folder in (bundle.parent, bundle):
        folder.mkdir(mode=0o700, exist_ok=True)
        folder.chmod(0o700)
    draft = bundle / f".{uuid.uuid4().hex}.tmp"
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(bundle / f"rank{about.origin}{_SUFFIX}")
    finally:
        draft.unlink(missing_ok=True)


def prune(folder: Path) -> None:
    """Deletes all but the newest bundles, and any that a failure has left with no whole file."""
    bundles = _bundles(folder)
    kept = [bundle for bundle in bundles if _files(bundle)][-MOST_BUNDLES:]
    for bundle in bundles:
        if bundle not in kept:
            shutil.rmtree(bundle, ignore_errors=True)


def find(sdc_dir: Path, given: Path | None) -> list[Path]:
    """Returns the files of the given bundle, or else those of the job's newest bundle."""
    try:
        if given is None:
            if found := [files for files in map(_files, _bundles(sdc_dir / FOLDER)) if files]:
                return found[-1]
            raise SDCError(f"there is no evidence in {str(sdc_dir / FOLDER)!r}; a job needs --sdc-evidence")
        if files := [given] if given.is_file() else _files(given):
            return files
    except OSError as error:
        raise SDCError(f"cannot read {str(error.filename)!r}: {error.strerror}") from error
    raise SDCError(f"there is no evidence at {str(given)!r}")


def read(path: Path) -> Evidence:
    from safetensors import SafetensorError, safe_open

    name = repr(str(path))
    try:
        # safetensors reports any failure to open as a missing file.
        path.open("rb").close()
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if "schema" not in metadata:
                raise SDCError(f"{name} is not evidence from --sdc-evidence")
            if metadata["schema"] != str(SCHEMA):
                raise SDCError(
                    f"{name} has schema {metadata['schema'][:20]!r}, and this release reads {SCHEMA}"
                )
            # Copies, since a mapped file may change or go.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise SDCError(f"cannot read {name}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise SDCError(f"{name} is cut short or is not safetensors") from error
    if _digest(metadata.get("about", ""), tensors) != metadata.get("sha256"):
        raise SDCError(f"{name} is damaged: its checksum does not match")
    try:
        about = parse(About, json.loads(metadata["about"]), name)
    except UnreadableError as error:
        raise SDCError(str(error)) from None
    return Evidence(path, about, metadata["sha256"], tensors)


def _bundles(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    return sorted(path for path in folder.iterdir() if _BUNDLE_NAME.fullmatch(path.name))


def _files(bundle: Path) -> list[Path]:
    if not bundle.is_dir():
        return []
    return sorted(path for path in bundle.iterdir() if path.suffix == _SUFFIX)


def _digest(about: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(about.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(bytes_of(tensor).numpy())
    return digest.hexdigest()


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and _STORED in value


def _mapped(change: Callable[[str, Any], Any], tree: Tree, path: str) -> Tree:
    """Returns the tree with each leaf replaced by `change(path of the leaf, leaf)`."""
    if isinstance(tree, Mapping) and not _is_reference(tree):
        return {key: _mapped(change, value, f"{path}/{key}") for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(_mapped(change, value, f"{path}/{index}") for index, value in enumerate(tree))
    return change(path, tree)
