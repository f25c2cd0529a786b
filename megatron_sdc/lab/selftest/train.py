"""The self-test's training script: the demo's GPT, with digests of the state after each step.

Usage: train.py FOLDER FLAGS. Each rank writes its digests to a file in the folder.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_sdc.lab.demo import train_gpt
from megatron_sdc.mcore.compat.state import steps_done


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


class History:
    def __init__(self, folder: Path) -> None:
        self._path = folder / f"history-{os.environ['RANK']}.json"
        self._steps: dict[int, dict[str, str]] = {}

    def on_train_step_start(self, context: Any) -> None:
        self._step = steps_done() + 1

    def on_train_step_end(self, context: Any) -> None:
        parts = getattr(context.optimizer, "chained_optimizers", [context.optimizer])
        adams = [part.optimizer for part in parts]
        masters = [(adam, p) for adam in adams for group in adam.param_groups for p in group["params"]]
        states = [adam.state.get(master, {}) for adam, master in masters]
        self._steps[self._step] = {
            "loss": _digest(context.loss_dict.values()),
            "weights": _digest(weight for chunk in context.model for weight in chunk.parameters()),
            "masters": _digest(master for _, master in masters),
            "moments": _digest(own[name] for own in states for name in sorted(own) if name != "step"),
        }
        self._path.write_text(json.dumps(self._steps))


def _note_graphs(folder: Path) -> None:
    """Leaves a file in the folder once a CUDA graph is replayed."""
    kind: Any = torch.cuda.CUDAGraph
    replay = kind.replay

    def note(graph: object) -> None:
        kind.replay = replay
        (folder / f"replayed-{os.environ['RANK']}").touch()
        replay(graph)

    kind.replay = note


if __name__ == "__main__":
    own_folder = Path(sys.argv.pop(1))
    _note_graphs(own_folder)
    train_gpt.main([History(own_folder)])
