"""An ordinary Megatron GPT script, since Megatron's wheel has none. It knows nothing of the checks."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, get_run_config, pretrain, print_rank_0
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import CallbackManager
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import build_loss_func


def forward_step(batches: Iterator[dict[str, Any]], model: torch.nn.Module) -> tuple[Any, Callable[..., Any]]:
    batch = next(batches)
    for name in ("tokens", "position_ids", "labels", "loss_mask", "attention_mask"):
        batch[name] = batch[name].cuda(non_blocking=True) if name in batch else None
    losses = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
    return losses, functools.partial(build_loss_func(get_run_config()), batch["loss_mask"])


def print_weight_digest(context: Any) -> None:
    digest = hashlib.sha256()
    for parameter in context.model[0].parameters():
        digest.update(parameter.detach().float().cpu().numpy().tobytes())
    print_rank_0(f"final weights: sha256 {digest.hexdigest()}")


def main(callbacks: Any = None, step: Callable[..., Any] = forward_step) -> None:
    args = parse_and_validate_args()
    model = argument_utils.gpt_config_from_args(args, vocab_size_from_tokenizer=True)
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    set_run_config(config)
    datasets = functools.partial(build_gpt_datasets)
    vars(datasets)["is_distributed"] = True
    pretrain(config, datasets, ModelType.encoder_or_decoder, step, callbacks=callbacks)


if __name__ == "__main__":
    manager = CallbackManager()
    manager.register("on_train_end", print_weight_digest)
    main(manager)
