"""The tests' training script: the demo's GPT, with a record of the whole training state after each step."""

import hashlib
import json
import os
import pickle
import random
from pathlib import Path

import numpy as np
import quirks
import torch
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.training.callbacks import Callback

from megatron_sdc.demo import train_gpt


def digest(values):
    result = hashlib.sha256()
    for value in values:
        if isinstance(value, torch.Tensor):
            result.update(value.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        else:
            result.update(pickle.dumps(value))
    return result.hexdigest()


class History(Callback):
    def __init__(self):
        self.steps = {}
        self.samples = []
        load = RerunDataIterator.__next__

        def noting_samples(iterator):
            batch = load(iterator)
            if not iterator.replaying:
                self.samples.append(batch["tokens"].clone())
            return batch

        RerunDataIterator.__next__ = noting_samples

    def on_train_step_end(self, context):
        optimizer = []
        for part in getattr(context.optimizer, "chained_optimizers", [context.optimizer]):
            for master in (p for group in part.optimizer.param_groups for p in group["params"]):
                optimizer += [master, *(value for _, value in sorted(part.optimizer.state[master].items()))]
        streams = get_cuda_rng_tracker().get_states().values()
        generators = [random.getstate(), str(np.random.get_state()), torch.get_rng_state()]
        self.steps[context.train_state.iteration + 1] = {
            "weights": digest([*context.model[0].parameters(), *context.model[0].module.buffers()]),
            "optimizer": digest(optimizer),
            "scheduler": context.scheduler.num_steps,
            "rng": digest([*generators, torch.cuda.get_rng_state(), *streams]),
            "samples": digest(self.samples),
            "loss": digest(context.loss_dict.values()),
        }
        self.samples.clear()
        Path(f"history-{os.environ['RANK']}.json").write_text(json.dumps(self.steps))


if __name__ == "__main__":
    callbacks = [quirks.Quirks(os.environ.get("QUIRKS", "").split()), History()]
    train_gpt.main(callbacks, quirks.forward_step)
