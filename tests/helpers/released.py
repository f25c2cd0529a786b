"""The files that releases have stored. fixtures/README.md says how each was made."""

import json
import shutil
import tarfile

from helpers import ROOT

RELEASED = ROOT / "tests" / "fixtures" / "77056c2"
SMALL_GPT = (
    "--bf16 --hidden-size 16 --num-attention-heads 2 --seq-length 16 --max-position-embeddings 16 "
    "--vocab-size 63 --make-vocab-size-divisible-by 32"
)
BUNDLES = {
    "layer": ("layer", "decoder.layers.1"),
    "fp8_layer": ("layer", "decoder.layers.1"),
    "linears": ("linears", "decoder.layers.2"),
    "matmuls": ("matmuls", "output_layer"),
}
"""The form and the part of each."""


def copied(name, folder):
    return shutil.copytree(RELEASED / name, folder / name)


def unpacked(name, folder):
    """Returns the archive's one folder."""
    with tarfile.open(RELEASED / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
        return folder / archive.getnames()[0]


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def like(found, released):
    """`found` without the keys that `released` lacks, since a later release may add fields."""
    if isinstance(found, dict) and isinstance(released, dict):
        return {key: like(found[key], released[key]) for key in released if key in found}
    if isinstance(found, list) and isinstance(released, list) and len(found) == len(released):
        return list(map(like, found, released))
    return found
