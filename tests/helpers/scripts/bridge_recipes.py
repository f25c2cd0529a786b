"""Shrinks four of Megatron-Bridge's own recipes for a CPU. What is not changed here is the recipe's."""

import importlib
import os

from megatron_sdc.lab.recipes import hub

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}


def llama():
    run = small("perf_recipes.llama.h100.llama3", "llama3_8b_pretrain_8gpu_h100_fp8cs")
    run.model.recompute_num_layers = 1
    return run


def qwen():
    run = small("recipes.qwen.h100", "qwen3_30b_a3b_pretrain_8gpu_h100_bf16", num_experts=4, **EXPERTS)
    run.model.tensor_model_parallel_size = 2
    run.train.global_batch_size = 4
    return run


def deepseek():
    latent = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
    sizes = {"v_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 1}
    routing = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}
    name = "deepseek_v3_pretrain_1024gpu_h100_bf16"
    run = small("recipes.deepseek.h100", name, **latent, **sizes, **routing, **EXPERTS)
    run.model.make_vocab_size_divisible_by = 128
    return run


def nemotron():
    mamba = {
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
    }
    sizes = {"head_dim": 16, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32}
    layers = {"layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": 3}
    run = small(
        "recipes.nemotronh.h100",
        "nemotron_3_nano_pretrain_8gpu_h100_bf16",
        **mamba,
        **sizes,
        **layers,
        **EXPERTS,
    )
    run.model.cuda_graph_warmup_steps = 1
    return run


def small(package, name, **sizes):
    with hub.offline(**SIZES | sizes):
        run = getattr(importlib.import_module(f"megatron.bridge.{package}"), f"{name}_config")()
    shrink_the_run(run)
    drop_what_needs_a_gpu(run)
    return run


def shrink_the_run(run):
    model = run.model
    model.tensor_model_parallel_size = model.pipeline_model_parallel_size = 1
    model.pipeline_model_parallel_layout = model._pipeline_model_parallel_layout_builder = None
    model.expert_model_parallel_size = min(model.expert_model_parallel_size, 2)
    model.seq_length = run.dataset.seq_length = 32
    run.tokenizer = type(run.tokenizer)(
        tokenizer_type="NullTokenizer", vocab_size=255, use_tokenizer_vocab_size=True
    )
    run.dataset.num_workers = 0
    run.train.train_iters = run.scheduler.lr_decay_iters = 4
    run.scheduler.lr_warmup_iters = 0
    run.train.global_batch_size = 2 * int(os.environ["WORLD_SIZE"])
    run.train.micro_batch_size = 1
    run.validation.eval_iters = 0
    run.checkpoint.save = run.checkpoint.load = run.logger.tensorboard_dir = None
    run.logger.log_interval = 1


def drop_what_needs_a_gpu(run):
    run.dist.distributed_backend = "gloo"
    model = run.model
    # DeepEP and HybridEP.
    model.moe_token_dispatcher_type = "alltoall"
    model.moe_flex_dispatcher_backend = None
    # The engine writes these two in Triton.
    model.moe_permute_fusion = False
    model.cross_entropy_fusion_impl = "native"
