"""The demo's data, forward step and config before 0.21, when a script built its own datasets and loss."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.utils import get_attr_wrapped_model, get_batch_on_this_cp_rank, get_batch_on_this_tp_rank
from megatron.training import argument_utils, get_args, get_tokenizer, global_vars
from megatron.training.utils import get_blend_and_blend_per_split, is_first_or_last_pipeline_stage
from torch import Tensor

from megatron_sdc.errors import exit_with

_NAMES = ("tokens", "labels", "loss_mask", "attention_mask", "position_ids")


def _datasets(sizes: list[int], vp_stage: int | None = None) -> Any:
    args = get_args()
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=blend,
        blend_per_split=blend_per_split,
        split=args.split,
        path_to_cache=args.data_cache_path,
        tokenizer=get_tokenizer(),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=args.create_attention_mask_in_dataloader,
    )

    def loads_data() -> bool:
        return bool(mpu.get_tensor_model_parallel_rank() == 0 and is_first_or_last_pipeline_stage(vp_stage))

    kind = MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(kind, sizes, loads_data, config).build()


def _batch(batches: Iterator[dict[str, Tensor]] | None, gpt: Any) -> Any:
    if not (gpt.pre_process or gpt.post_process):
        return dict.fromkeys(_NAMES)
    args = get_args()
    groups = gpt.pg_collection
    loaded = {} if batches is None else next(batches)
    batch = get_batch_on_this_tp_rank(
        {name: loaded[name].cuda(non_blocking=True) if name in loaded else None for name in _NAMES},
        has_cu_seqlens=False,
        is_hybrid_cp=False,
        create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
        broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
        broadcast_group=groups.tp,
        cp_size=groups.cp.size(),
        tp_rank=groups.tp.rank(),
        micro_batch_size=args.micro_batch_size,
        seq_length=args.seq_length,
        mtp_on_this_rank=False,
        pipeline_model_parallel_size=groups.pp.size(),
        is_pipeline_first_stage=gpt.pre_process,
        is_pipeline_last_stage=gpt.post_process,
    )
    return get_batch_on_this_cp_rank(batch, is_hybrid_cp=False, cp_group=groups.cp)


def _loss(mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total = (losses.float() * mask).sum()
    tokens = mask.sum().int()
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}


def forward_step(batches: Iterator[dict[str, Tensor]] | None, model: Any) -> tuple[Any, Callable[..., Any]]:
    batch = _batch(batches, get_attr_wrapped_model(model, "pre_process", return_model_obj=True))
    output = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
    return output, functools.partial(_loss, batch["loss_mask"])


def configure(args: Any) -> tuple[Any, Callable[..., Any]]:
    """Returns the run's config, and the function that builds its datasets."""
    if args.sft or args.dataloader_inter_document_masking or args.mtp_num_layers:
        exit_with("before megatron-core 0.21, the demo's script has no packing or multi-token prediction")
    kind = "hybrid" if args.hybrid_layer_pattern else "gpt"
    model = getattr(argument_utils, f"{kind}_config_from_args")(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    # 0.19 has done this while it parsed.
    if hasattr(global_vars, "set_run_config"):
        global_vars.set_run_config(config)
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    # The script sets an attribute on the function, so it gets an object of its own.
    return config, functools.partial(_datasets)
