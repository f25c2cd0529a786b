"""A training loop on megatron-core alone, protected by `SDCLoop`. It learns to count, and can resume.

torchrun --nproc-per-node 8 examples/own_loop.py --save RUN
"""

import argparse
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from megatron_sdc import SDCConfig, SDCLoop

VOCABULARY, SEQUENCE, MICRO_BATCH, MICROBATCHES = 128, 32, 2, 2


def build() -> tuple[Any, Any]:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel()
    torch.manual_seed(1)
    model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        bf16=True,
        params_dtype=torch.bfloat16,
        transformer_impl="local",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        finalize_model_grads_func=finalize_model_grads,
    )
    gpt = Float16Module(config, GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, SEQUENCE).cuda())
    model = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), gpt)
    return model, get_megatron_optimizer(
        OptimizerConfig(lr=1e-2, bf16=True, params_dtype=torch.bfloat16), [model]
    )


def batches(step: int) -> Iterator[dict[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    for starts in torch.randint(VOCABULARY, (MICROBATCHES, MICRO_BATCH, 1), generator=generator):
        yield {"text": (starts + torch.arange(SEQUENCE + 1)) % VOCABULARY}


def forward_step(data: Iterator[dict[str, torch.Tensor]], model: Any) -> tuple[torch.Tensor, Any]:
    text = next(data)["text"].cuda()
    positions = torch.arange(SEQUENCE, device=text.device).expand(MICRO_BATCH, -1)
    losses = model(text[:, :-1], positions, None, labels=text[:, 1:])
    return losses, lambda losses: (losses.mean(), {"loss": losses.detach().mean()})


def save(path: Path, step: int, model: Any, optimizer: Any) -> None:
    if dist.get_rank() == 0:
        state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, unfinished := path.with_suffix(".part"))
        unfinished.replace(path)


def load(path: Path, model: Any, optimizer: Any) -> int:
    if not path.exists():
        return 0
    state = torch.load(path, map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return int(state["step"])


def train(folder: Path, steps: int, protection: SDCConfig) -> None:
    model, optimizer = build()
    folder.mkdir(parents=True, exist_ok=True)
    steps_done = load(folder / "state.pt", model, optimizer)

    with SDCLoop(protection, model, optimizer, steps_done=steps_done) as loop:
        for step in range(steps_done + 1, steps + 1):
            # This call replaces zero_grad, the schedule's call and optimizer.step().
            result = loop.step(
                get_forward_backward_func(),
                forward_step_func=forward_step,
                data_iterator=batches(step),
                num_microbatches=MICROBATCHES,
                seq_length=SEQUENCE,
                micro_batch_size=MICRO_BATCH,
            )
            if dist.get_rank() == 0:
                print(f"step {step}: loss {result.losses[0]['loss']:.3f}", flush=True)
            if step % 4 == 0:
                loop.check_before_save()
                save(folder / "state.pt", step, model, optimizer)

    if dist.get_rank() == 0:
        weights = torch.cat([weight.detach().float().flatten().cpu() for weight in model.parameters()])
        print(f"final weights: sha256 {hashlib.sha256(weights.numpy()).hexdigest()}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A protected loop on megatron-core")
    parser.add_argument("--save", type=Path, required=True, help="a later launch resumes from there")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--inject", action="append", default=[], metavar="SPEC", help="a fault, for a drill")
    options = parser.parse_args()
    train(options.save, options.steps, SDCConfig(dir=options.save / "sdc", inject=options.inject))
