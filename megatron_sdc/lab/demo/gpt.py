"""The demo's data, forward step and config, as Megatron wants them since 0.21."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.context_parallel.utils import get_batches_on_this_cp_rank
from megatron.core.datasets.data_schedule import get_batch_on_this_rank_for_sequence_packing
from megatron.core.utils import (
    flatten_batch_for_packed_sequences,
    get_attr_wrapped_model,
    get_batch_on_this_tp_rank,
)
from megatron.training import argument_utils, get_run_config
from megatron.training.datasets.providers import build_gpt_datasets, is_dataset_built_on_rank
from megatron.training.global_vars import set_run_config
from megatron.training.losses import build_loss_func
from megatron.training.training import update_seqlen_stats_from_cu_seqlens

Batch = dict[str, Any]

_PER_TOKEN = ("tokens", "labels", "loss_mask", "attention_mask", "position_ids")
_LOADED = (*_PER_TOKEN, "cu_seqlens", "cu_seqlens_padded", "max_seqlen")
# These are in the order in which the sequence packing scheduler returns them.
_INPUTS = (*_PER_TOKEN, "packed_seq_params", "padding_mask")


def _loads_data(vp_stage: int | None, is_packed_sequence: bool) -> bool:
    """Returns whether this rank builds the datasets.

    Megatron's own rule leaves middle stages without the boundaries of masked documents.
    """
    is_packed = is_packed_sequence or get_run_config().data.has_cu_seqlens()
    return bool(is_dataset_built_on_rank(vp_stage, is_packed))


def _scheduled_batch(batches: Iterator[Batch] | None, gpt: Any) -> Batch:
    values = get_batch_on_this_rank_for_sequence_packing(
        batches,
        vpp_size=gpt.config.virtual_pipeline_model_parallel_size,
        mtp_on_this_rank=gpt.mtp_process,
        vp_stage=gpt.vp_stage,
        dynamic_cp=gpt.config.dynamic_context_parallel,
        pg_collection=gpt.pg_collection,
        config=gpt.config,
    )
    return dict(zip(_INPUTS, values, strict=True))


def _loaded_batch(batches: Iterator[Batch] | None, gpt: Any) -> Batch:
    run = get_run_config()
    groups = gpt.pg_collection
    is_packed = run.data.has_cu_seqlens()
    # A stage in the middle needs no tokens, but it must know where packed documents end.
    if not (gpt.pre_process or gpt.post_process or gpt.mtp_process or is_packed):
        return dict.fromkeys(_INPUTS)

    loaded = {} if batches is None else next(batches)
    batch = get_batch_on_this_tp_rank(
        {name: loaded[name].cuda(non_blocking=True) if name in loaded else None for name in _LOADED},
        has_cu_seqlens=is_packed,
        dynamic_cp=False,
        create_attention_mask_in_dataloader=run.data.creates_attention_mask(),
        broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
        broadcast_group=groups.tp,
        cp_size=groups.cp.size(),
        tp_rank=groups.tp.rank(),
        micro_batch_size=run.train.micro_batch_size,
        seq_length=gpt.config.max_seq_length_per_sample,
        mtp_on_this_rank=gpt.mtp_process,
        pipeline_model_parallel_size=groups.pp.size(),
        is_pipeline_first_stage=gpt.pre_process,
        is_pipeline_last_stage=gpt.post_process,
    )
    if is_packed:
        batch = flatten_batch_for_packed_sequences(batch)
        # Megatron expects each rank to count a microbatch once, however many virtual stages it has.
        if not gpt.vp_stage:
            update_seqlen_stats_from_cu_seqlens(batch["cu_seqlens"][0])
    cp_slice = get_batches_on_this_cp_rank(
        batch,
        boundary_layout="zigzag",
        dynamic_cp=False,
        cp_group=groups.cp,
        use_per_sequence_balancing=run.data.use_per_sequence_balancing(),
        sequence_parallel=gpt.config.sequence_parallel,
        tp_group=groups.tp,
        # MoE layers use this to tell a pack's samples apart, which they cannot in a slice of it.
        tokens_per_sample=gpt.config.max_seq_length_per_sample if groups.cp.size() == 1 else None,
    )
    return {
        "padding_mask": None,
        **cp_slice.get_batch(),
        "packed_seq_params": cp_slice.get_packed_seq_params(),
    }


def forward_step(
    batches: Iterator[Batch] | None, model: torch.nn.Module, return_schedule_plan: bool = False
) -> tuple[Any, Callable[..., Any]]:
    gpt = get_attr_wrapped_model(model, "pre_process", return_model_obj=True)
    if gpt.config.sequence_packing_scheduler:
        batch = _scheduled_batch(batches, gpt)
    else:
        batch = _loaded_batch(batches, gpt)
    run_model = gpt.build_schedule_plan if return_schedule_plan else model
    options = {name: batch[name] for name in ("labels", "loss_mask", "packed_seq_params", "padding_mask")}
    output = run_model(batch["tokens"], batch["position_ids"], batch["attention_mask"], **options)
    return output, functools.partial(build_loss_func(get_run_config()), batch["loss_mask"])


def configure(args: Any) -> tuple[Any, Callable[..., Any]]:
    """Returns the run's config, and the function that builds its datasets."""
    if (args.sft or args.dataloader_inter_document_masking) and args.pipeline_model_parallel_size > 1:
        # Joining samples into one pack, or padding it to be split, changes the shape that stages expect.
        args.variable_seq_lengths |= args.micro_batch_size > 1 or args.context_parallel_size > 1
    kind = "hybrid" if args.hybrid_layer_pattern else "gpt"
    model = getattr(argument_utils, f"{kind}_config_from_args")(args, vocab_size_from_tokenizer=True)
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    set_run_config(config)
    return config, functools.partial(build_gpt_datasets, built_on_rank=_loads_data)
