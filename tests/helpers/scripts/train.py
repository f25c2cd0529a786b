"""The tests' training script: the demo's GPT, with a record of the whole training state after each step."""

import hashlib
import json
import os
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import quirks
import torch
from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.utils import unwrap_model

from megatron_sdc.lab.cpu import mode as cpu_mode
from megatron_sdc.lab.demo import train_gpt
from megatron_sdc.mcore.compat.state import steps_done
from megatron_sdc.mcore.optimizers.chains import leaves_of


def digest(values):
    result = hashlib.sha256()
    for value in values:
        if isinstance(value, torch.Tensor):
            value = getattr(value, "_local_tensor", value)
            result.update(value.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        else:
            result.update(pickle.dumps(value))
    return result.hexdigest()


def weight_state(parameter):
    """Yields the parameter. For one in FP8, that is its values under its scales, and each copy's bytes."""
    if not hasattr(parameter, "_fp8_dtype"):
        yield parameter
        return
    yield parameter.dequantize(dtype=torch.float32)
    for name in ("_data", "_rowwise_data", "_columnwise_data"):
        yield getattr(parameter, name, None)
    if not getattr(parameter, "_transpose_invalid", True):
        yield parameter._transpose


def shard_state(parameter):
    """Yields this rank's part of a weight that Megatron-FSDP has sharded, and any scales."""
    parameter = getattr(parameter, "orig_param", parameter)
    buffers = parameter._megatron_fsdp_model.param_and_grad_buffer
    group = buffers.parameter_groups[buffers.param_to_param_group[parameter]]
    for buffer in filter(None, (group.model_weight_buffer, group.transpose_weight_buffer)):
        yield buffer.get_item(buffer.param_idx[parameter], only_shard=True)
    yield getattr(parameter, "_scale_inv", None)


def model_state(chunks):
    for chunk in unwrap_model(chunks):
        for parameter in chunk.parameters():
            is_sharded = hasattr(parameter, "_megatron_fsdp_model")
            yield from shard_state(parameter) if is_sharded else weight_state(parameter)
        yield from chunk.buffers()
        for module in chunk.modules():
            for direction in ("scaling_fwd", "scaling_bwd"):
                scaling = getattr(module, "fp8_meta", {}).get(direction)
                # Only delayed scaling keeps these between steps.
                yield from (getattr(scaling, n) for n in ("scale", "amax_history") if hasattr(scaling, n))


def optimizer_state(optimizers):
    for inner in (part.optimizer for part in optimizers if part.optimizer is not None):
        for master in (p for group in inner.param_groups for p in group["params"]):
            yield master
            yield from (value for _, value in sorted(inner.state.get(master, {}).items()))


def scaler_state(optimizers):
    scalers = [part.grad_scaler for part in optimizers if getattr(part, "grad_scaler", None)]
    states = [{"scale": scaler.scale, **scaler.state_dict()} for scaler in scalers]
    return [{name: float(value) for name, value in state.items()} for state in states] or None


class History:
    def __init__(self):
        self.steps = {}
        self.samples = []
        load = RerunDataIterator.__next__

        def noting_samples(iterator):
            batch = load(iterator)
            # The packing scheduler gives later stages batches without tokens.
            if not iterator.replaying and "tokens" in batch:
                self.samples.append(batch["tokens"].clone())
            return batch

        RerunDataIterator.__next__ = noting_samples

    def on_train_step_start(self, context):
        is_bridge = hasattr(context, "state")
        self.step = (context.state.train_state.step if is_bridge else steps_done()) + 1

    def on_train_step_end(self, context):
        optimizers = leaves_of(context.optimizer)
        moe_losses = sorted(get_moe_metrics_tracker().metrics.items())
        streams = get_cuda_rng_tracker().get_states().values()
        streams = [own.get_state() if isinstance(own, torch.Generator) else own for own in streams]
        _, numpy_keys, *numpy_position = np.random.get_state()
        generators = [random.getstate(), numpy_keys.tobytes(), numpy_position, torch.get_rng_state()]
        self.steps[self.step] = {
            "weights": digest(model_state(context.model)),
            "optimizer": digest(optimizer_state(optimizers)),
            "scaler": scaler_state(optimizers),
            "scheduler": context.scheduler.num_steps,
            "rng": digest([*generators, torch.cuda.get_rng_state(), *streams]),
            "samples": digest(self.samples),
            "loss": digest(context.loss_dict.values()),
            "moe": digest(part for name, entry in moe_losses for part in (name, entry.values)),
        }
        self.samples.clear()
        Path(f"history-{os.environ['RANK']}.json").write_text(json.dumps(self.steps))


def adapt_to_flags():
    # Shuffling the usual 100,000 documents would be a third of a short job.
    MockGPTLowLevelDataset.size = 2000
    if {"--dataloader-inter-document-masking", "--reset-position-ids"} & set(sys.argv):
        # Mock documents have up to 4096 tokens, so hardly any sample would hold two.
        MockGPTLowLevelDataset.max_sequence_length = 24
    # Every test job is given a batch size, and Megatron refuses one beside a schedule.
    while "--step-batch-size-schedule" in sys.argv and "--global-batch-size" in sys.argv:
        position = sys.argv.index("--global-batch-size")
        del sys.argv[position : position + 2]


# The worker for asynchronous saves is spawned, so it imports this file and has no CPU mode yet.
if __name__ == "__mp_main__" and not torch.cuda.is_available():
    cpu_mode.enable()

if __name__ == "__main__":
    adapt_to_flags()
    callbacks = [quirks.Quirks(os.environ.get("QUIRKS", "").split())]
    if "NO_HISTORY" not in os.environ:
        callbacks.append(History())
    train_gpt.main(callbacks, quirks.forward_step)
