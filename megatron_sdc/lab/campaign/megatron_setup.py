"""Has Megatron build a campaign's model and optimizer, and hands them over before its loop begins."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import CallbackManager
from megatron.training.global_vars import set_run_config

from megatron_sdc.errors import SDCError
from megatron_sdc.lab import gpus
from megatron_sdc.lab.campaign.workload import ModelSpec, Setup
from megatron_sdc.mcore.wheel import use_built_helpers

_ALWAYS = (
    "--hidden-dropout 0 --attention-dropout 0 --lr-decay-style cosine --no-gradient-accumulation-fusion "
    "--mock-data --tokenizer-type NullTokenizer --dataloader-type external "
    "--eval-iters 0 --eval-interval 1000"
)
_LLAMA = (
    "--normalization RMSNorm --swiglu --position-embedding-type rope --untie-embeddings-and-output-weights"
)
_PRECISIONS = {
    "fp32": "",
    # From Megatron's default scale, a short run would spend many of its steps on coming down.
    "fp16": "--fp16 --initial-loss-scale 16384",
    "bf16": "--bf16",
    # A fused attention kernel never stores its scores, so no fault could strike them.
    "fp8": "--bf16 --attention-backend unfused --fp8-format hybrid --fp8-recipe delayed "
    "--fp8-amax-history-len 16 --fp8-amax-compute-algo max",
}


class _HandedOverError(Exception):
    """Leaves `pretrain` without training."""


def megatron_flags(model: ModelSpec, setup: Setup, precision: str, ranks: int, steps: int) -> list[str]:
    values = {
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        "num-attention-heads": model.heads,
        "ffn-hidden-size": model.feed_forward,
        "vocab-size": model.vocabulary,
        "seq-length": model.sequence,
        "max-position-embeddings": model.sequence,
        "micro-batch-size": model.micro_batch,
        "global-batch-size": model.micro_batch * model.microbatches * ranks // setup.tensor_parallel,
        "tensor-model-parallel-size": setup.tensor_parallel,
        "init-method-std": model.weight_spread,
        "lr": model.learning_rate,
        "min-lr": model.learning_rate / 10,
        "lr-warmup-iters": model.warm_up,
        "train-iters": steps,
    }
    words = [word for flag, value in values.items() for word in (f"--{flag}", str(value))]
    words += _ALWAYS.split() + _PRECISIONS[precision].split()
    if setup.engine:
        words += ["--transformer-impl", "transformer_engine", "--attention-backend", "unfused"]
    if setup.distributed_optimizer:
        words.append("--use-distributed-optimizer")
    if model.is_llama:
        words += _LLAMA.split()
    if not model.has_biases:
        words.append("--disable-bias-linear")
    return words


def gpu_flags(precision: str, setup: Setup) -> list[str]:
    if not torch.cuda.is_available():
        raise SDCError('device: "cuda" is asked for, but torch finds no GPU')
    has_te = gpus.has_engine()
    if precision == "fp8" and not has_te:
        raise SDCError("precisions: on GPUs, fp8 needs Transformer Engine")
    if setup.engine and not has_te:
        raise SDCError('layers: "engine" needs Transformer Engine')
    # A twin is of use only if kernels repeat.
    return ["--deterministic-mode", *gpus.library_flags(with_engine=has_te)]


def with_megatron(flags: list[str], work: Callable[[Any], None]) -> None:
    """Calls `work` in place of Megatron's loop, with the context of its callbacks. All ranks call it."""

    def hand_over(context: Any) -> None:
        work(context)
        raise _HandedOverError

    def no_datasets(*args: Any, **kwargs: Any) -> Any:
        return iter(()), None, None

    use_built_helpers()
    sys.argv = ["campaign", *flags]
    args = parse_and_validate_args()
    model = argument_utils.gpt_config_from_args(args, vocab_size_from_tokenizer=True)
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    set_run_config(config)
    callbacks = CallbackManager()
    callbacks.register("on_train_start", hand_over)
    try:
        pretrain(config, no_datasets, ModelType.encoder_or_decoder, None, callbacks=callbacks)
    except _HandedOverError:
        return
    raise RuntimeError("Megatron did not begin to train")
