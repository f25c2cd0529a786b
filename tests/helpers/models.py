"""Megatron's flags for shrunken forms of models that are more than a plain GPT."""

_MODERN = (
    "--swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope "
    "--untie-embeddings-and-output-weights"
)
_EXPERTS = (
    "--num-experts 4 --moe-router-topk 2 --moe-grouped-gemm --moe-token-dispatcher-type alltoall "
    "--moe-ffn-hidden-size 32 --moe-shared-expert-intermediate-size 48 --moe-aux-loss-coeff 0.01"
)
_DELTA_NET = (
    "--linear-key-head-dim 8 --linear-value-head-dim 16 --linear-num-key-heads 2 --linear-num-value-heads 4 "
    "--gdn-kernel-backend torch"
)
DEEPSEEK = (
    f"{_MODERN} {_EXPERTS} --moe-layer-freq [0,1] --mtp-num-layers 1 --multi-latent-attention --qk-layernorm "
    "--q-lora-rank 32 --kv-lora-rank 16 --qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16"
)
# It has a gated delta net too, so that one job runs each kind of layer.
NEMOTRON = (
    f"{_MODERN} {_EXPERTS} {_DELTA_NET} --mamba-state-dim 8 --mamba-head-dim 16 --mamba-num-groups 2 "
    "--hybrid-layer-pattern *GEM-/*E --spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec"
)
QWEN_NEXT = (
    f"{_MODERN} {_DELTA_NET} --experimental-attention-variant gated_delta_net --linear-attention-freq 2 "
    "--attention-output-gate --qk-layernorm"
)
