"""A protected GPT in Megatron-Bridge, NeMo's trainer. Only its last lines are about protection.

torchrun --nproc-per-node 8 examples/bridge_gpt.py --save RUN
"""

import argparse
import os

import torch
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.training import config
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

from megatron_sdc import SDCCallback, SDCConfig


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="A protected GPT in Megatron-Bridge")
    folder = os.environ.get("CHECKPOINT_DIR")
    parser.add_argument("--save", default=folder, required=not folder, help="a later launch resumes from it")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-interval", type=int, default=500)
    parser.add_argument("--global-batch-size", type=int, default=48)
    parser.add_argument("--tiny", action="store_true", help="small enough for a CPU")
    parser.add_argument("--inject", action="append", default=[], metavar="SPEC", help="a fault, for a drill")
    return parser.parse_args()


def configure(options: argparse.Namespace) -> config.ConfigContainer:
    """Returns a job that trains on mock data. A GPT recipe of Bridge's can take its place."""
    layers, hidden, heads, sequence, vocabulary = (
        (2, 64, 4, 32, 255) if options.tiny else (12, 768, 12, 1024, 32000)
    )
    model = GPTModelProvider(
        num_layers=layers, hidden_size=hidden, num_attention_heads=heads, seq_length=sequence
    )
    has_gpu = torch.cuda.is_available()
    return config.ConfigContainer(
        model=model,
        mixed_precision="bf16_mixed",
        train=config.TrainingConfig(
            train_iters=options.steps,
            global_batch_size=options.global_batch_size,
            micro_batch_size=2,
            exit_signal_handler=True,
        ),
        validation=config.ValidationConfig(eval_interval=1000, eval_iters=0),
        optimizer=config.OptimizerConfig(lr=3e-4, min_lr=3e-5, use_distributed_optimizer=True),
        scheduler=config.SchedulerConfig(
            lr_decay_style="cosine", start_weight_decay=0.1, end_weight_decay=0.1
        ),
        ddp=config.DistributedDataParallelConfig(
            use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
        ),
        tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=vocabulary),
        dataset=config.GPTDatasetConfig(
            random_seed=1234,
            seq_length=sequence,
            dataloader_type="single",
            num_workers=0,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
        ),
        checkpoint=config.CheckpointConfig(
            save=options.save, load=options.save, save_interval=options.save_interval
        ),
        logger=config.LoggerConfig(log_interval=1),
        dist=config.DistributedInitConfig(distributed_backend="nccl" if has_gpu else "gloo"),
    )


if __name__ == "__main__":
    options = parse()
    protection = SDCConfig(
        dir=os.environ.get("SDC_DIR"), ledger=os.environ.get("SDC_LEDGER"), inject=options.inject
    )
    pretrain(configure(options), forward_step, callbacks=[SDCCallback(protection)])
