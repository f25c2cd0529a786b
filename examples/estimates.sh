#!/usr/bin/env bash
# Prints what `doctor` expects for four of Megatron-Bridge's recipes at full size. It needs no GPU.
set -euo pipefail

estimate() {
  echo "== $1"
  megatron-sdc doctor --ranks "$2" -- "${@:3}" \
    --bf16 --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights \
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --cross-entropy-loss-fusion \
    --save checkpoints --save-interval 500 | grep -E '^(layout|cost|memory|node|step):'
}

estimate llama3_8b_pretrain_8gpu_h100_fp8cs 8 \
  --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 \
  --group-query-attention --num-query-groups 8 --vocab-size 128256 --seq-length 8192 \
  --max-position-embeddings 8192 --swiglu --position-embedding-type rope --global-batch-size 128 \
  --fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather --grad-reduce-in-bf16 \
  --recompute-granularity full --recompute-method block --recompute-num-layers 5 --micro-batch-size 1

estimate qwen3_30b_a3b_pretrain_8gpu_h100_bf16 8 \
  --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 32 --kv-channels 128 \
  --group-query-attention --num-query-groups 4 --qk-layernorm --vocab-size 151936 --seq-length 4096 \
  --max-position-embeddings 4096 --swiglu --position-embedding-type rope --num-experts 128 \
  --moe-router-topk 8 --moe-ffn-hidden-size 768 --moe-grouped-gemm --moe-token-dispatcher-type alltoall \
  --tensor-model-parallel-size 4 --sequence-parallel --pipeline-model-parallel-size 2 \
  --expert-model-parallel-size 4 --expert-tensor-parallel-size 1 --recompute-granularity full \
  --recompute-method uniform --recompute-num-layers 1 --global-batch-size 32 --micro-batch-size 2

estimate deepseek_v3_pretrain_1024gpu_h100_bf16 1024 \
  --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128 \
  --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-head-dim 128 \
  --qk-pos-emb-head-dim 64 --v-head-dim 128 --qk-layernorm --vocab-size 129280 --seq-length 4096 \
  --max-position-embeddings 4096 --swiglu --position-embedding-type rope --num-experts 256 \
  --moe-layer-freq '[0]*3+[1]*58' --moe-router-topk 8 --moe-ffn-hidden-size 2048 \
  --moe-shared-expert-intermediate-size 2048 --moe-router-score-function sigmoid \
  --moe-router-enable-expert-bias --moe-grouped-gemm --moe-token-dispatcher-type alltoall \
  --mtp-num-layers 1 --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 16 \
  --pipeline-model-parallel-layout 'Et*4|(t*4|)*14tmL' --expert-model-parallel-size 64 \
  --expert-tensor-parallel-size 1 --use-precision-aware-optimizer --main-grads-dtype bf16 \
  --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 --grad-reduce-in-bf16 --global-batch-size 4096 \
  --micro-batch-size 1

estimate nemotron_3_nano_pretrain_8gpu_h100_bf16 8 \
  --hybrid-layer-pattern 'MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME' \
  --spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec --hidden-size 2688 \
  --ffn-hidden-size 1856 --num-attention-heads 32 --kv-channels 128 --group-query-attention \
  --num-query-groups 2 --mamba-num-heads 64 --mamba-head-dim 64 --mamba-state-dim 128 --mamba-num-groups 8 \
  --vocab-size 131072 --seq-length 8192 --max-position-embeddings 8192 --squared-relu \
  --position-embedding-type none --num-experts 128 --moe-router-topk 6 --moe-ffn-hidden-size 1856 \
  --moe-shared-expert-intermediate-size 3712 --moe-router-score-function sigmoid \
  --moe-router-enable-expert-bias --moe-grouped-gemm --moe-token-dispatcher-type alltoall \
  --expert-model-parallel-size 8 --recompute-granularity selective --recompute-modules moe layernorm \
  --cuda-graph-impl transformer_engine --cuda-graph-modules attn mamba --te-rng-tracker \
  --grad-reduce-in-bf16 --global-batch-size 1024 --micro-batch-size 1
