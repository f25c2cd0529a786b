"""The Bridge example's GPT or a shrunken recipe, with a record of each step. Its argument is in JSON."""

import argparse
import importlib
import json
import multiprocessing
import runpy
import sys
from pathlib import Path

from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
from train import History

from megatron_sdc import SDCCallback, SDCConfig

asked = json.loads(sys.argv[1])
quirk = asked.get("quirk")
too_early = SDCCallback() if quirk == "made before the import" else None
example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "bridge_gpt.py"))
MockGPTLowLevelDataset.size = 2000
# As under torchrun, and unlike in a rank that comes from a fork server.
multiprocessing.set_start_method("fork", force=True)

options = {"save": "saved", "steps": 8, "save_interval": 4, "global_batch_size": 12, "tiny": True}
if recipe := asked.get("recipe"):
    cfg = getattr(importlib.import_module("bridge_recipes"), recipe)()
else:
    cfg = example["configure"](argparse.Namespace(**options))
if asked.get("lora"):
    cfg.peft = importlib.import_module("megatron.bridge.peft.lora").LoRA(dim=16, dropout=0.1)
if quirk == "tensor inspection":
    cfg.tensor_inspect = example["config"].TensorInspectConfig(enabled=True)
for path, value in asked.get("cfg", {}).items():
    section, name = path.split(".")
    assert hasattr(getattr(cfg, section), name), path
    setattr(getattr(cfg, section), name, value)

callbacks = [History()]
if "sdc" in asked:
    copies = 2 if quirk == "two callbacks" else 1
    callbacks += [too_early or SDCCallback(SDCConfig(dir="sdc", **asked["sdc"])) for _ in range(copies)]
if quirk == "another loop":
    # A trainer that took hold of the step before any callback could.
    pretrain, train = (
        importlib.import_module(f"megatron.bridge.training.{n}") for n in ("pretrain", "train")
    )
    pretrain.train = type(train.train)(
        train.train.__code__, dict(vars(train)), "train", train.train.__defaults__
    )
example["pretrain"](cfg, example["forward_step"], callbacks=callbacks)
