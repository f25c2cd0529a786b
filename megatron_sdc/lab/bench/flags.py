"""Megatron's command line for a trial."""

import argparse
import importlib.util
import math
from collections.abc import Sequence

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.bench.suites import Shape

PRECISIONS = {"bf16": ("--bf16",), "fp16": ("--fp16", "--initial-loss-scale", "1024"), "fp32": ()}

_SHAPE_FLAGS = {
    "layers": "--num-layers",
    "hidden": "--hidden-size",
    "heads": "--num-attention-heads",
    "sequence": "--seq-length",
    "micro_batch": "--micro-batch-size",
    "vocabulary": "--vocab-size",
}
_REFUSED = {
    **{flag: f"use --{field.replace('_', '-')}" for field, flag in _SHAPE_FLAGS.items()},
    "--global-batch-size": "use --microbatches",
    **dict.fromkeys(("--bf16", "--fp16"), "use --precision"),
    **dict.fromkeys(("--sdc-dir", "--sdc-ledger"), "each arm has its own, under --dir"),
    "--sdc-inject": "it measures healthy steps",
    "--load": "it trains models of its own",
}
# The rate is low and steady, so that late steps do the same arithmetic as early ones.
_TRAINING = (
    "--sdc --use-distributed-optimizer --lr 1e-5 --lr-decay-style constant --train-iters 100 "
    "--mock-data --dataloader-type cyclic --tokenizer-type NullTokenizer --split 100,0,0 --num-workers 0 "
    "--eval-iters 0 --eval-interval 1000"
)
_WITHOUT_ENGINE = (
    "--transformer-impl local --no-persist-layer-norm --no-masked-softmax-fusion --no-rope-fusion"
)
_SPLITS = ("--tensor-model-parallel-size", "--pipeline-model-parallel-size", "--context-parallel-size")


def ranks_in_a_replica(extra: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in _SPLITS:
        parser.add_argument(flag, type=int, default=1)
    try:
        sizes = vars(parser.parse_known_args(extra)[0]).values()
    except argparse.ArgumentError as error:
        raise SDCError(str(error)) from None
    if min(sizes) < 1:
        raise SDCError(f"{', '.join(_SPLITS)} must be at least 1")
    return int(math.prod(sizes))


def check_extra(extra: Sequence[str]) -> None:
    if extra and not extra[0].startswith("--"):
        raise SDCError(f"{extra[0]!r} is not a flag; suites are chosen with --suite")
    for flag in (word.partition("=")[0] for word in extra):
        if flag in _REFUSED:
            raise SDCError(f"bench does not take {flag}: {_REFUSED[flag]}")


def gpu_flags(extra: Sequence[str], *, are_shared: bool) -> list[str]:
    is_local = "local" in (word.rpartition("=")[2] for word in extra)
    flags = _WITHOUT_ENGINE.split() * (is_local or not importlib.util.find_spec("transformer_engine"))
    if not importlib.util.find_spec("fused_weight_gradient_mlp_cuda"):
        flags.append("--no-gradient-accumulation-fusion")
    # NCCL refuses two ranks on one GPU.
    return flags + ["--distributed-backend", "gloo"] * are_shared


def megatron_flags(shape: Shape, precision: str, ranks: int, extra: Sequence[str]) -> list[str]:
    replicas, left_over = divmod(ranks, mp_group := ranks_in_a_replica(extra))
    if left_over:
        raise SDCError(f"a replica takes {mp_group} ranks, which does not divide --ranks {ranks}")
    sizes = {flag: getattr(shape, field) for field, flag in _SHAPE_FLAGS.items()}
    sizes["--max-position-embeddings"] = shape.sequence
    sizes["--global-batch-size"] = shape.micro_batch * shape.microbatches * replicas
    words = [word for flag, size in sizes.items() for word in (flag, str(size))]
    return [*words, *_TRAINING.split(), *PRECISIONS[precision], *extra]
