"""Megatron's flags for each layout, precision and kernel set, and the cells of the support table."""

from typing import NamedTuple

TP2 = "--tensor-model-parallel-size 2"
TP4 = "--tensor-model-parallel-size 4"
SEQUENCE = f"{TP2} --sequence-parallel"
PP2 = "--pipeline-model-parallel-size 2"
INTERLEAVED = f"{PP2} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
CONTEXT = "--context-parallel-size 2"
MOE = (
    "--num-experts 4 --moe-router-topk 2 --moe-token-dispatcher-type alltoall --disable-bias-linear "
    "--moe-aux-loss-coeff 0.01"
)
EXPERTS = f"{MOE} --expert-model-parallel-size 2"
EXPERT_BIAS = "--moe-router-enable-expert-bias --moe-router-score-function sigmoid"
FULL_RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
DOCUMENTS = "--dataloader-inter-document-masking"
OVERLAPS = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 20000"
DELAYED = "--fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 4 --fp8-amax-compute-algo max"


class Layout(NamedTuple):
    options: str
    ranks: int
    replicas: int
    """Data-parallel ones, as Megatron counts them."""

    @property
    def flags(self):
        """With two microbatches a step."""
        return f"{self.options} --global-batch-size {4 * self.replicas}"


LAYOUTS = {
    "DP2": Layout("", 2, 2),
    "DP3": Layout("", 3, 3),
    "TP2": Layout(TP2, 2, 1),
    "TP2 x DP2": Layout(TP2, 4, 2),
    "TP2 x DP3": Layout(TP2, 6, 3),
    "TP4": Layout(TP4, 4, 1),
    "TP2 with SP x DP2, recomputed": Layout(f"{SEQUENCE} {FULL_RECOMPUTE}", 4, 2),
    "PP2 x DP3": Layout(PP2, 6, 3),
    "PP2 interleaved x DP2": Layout(INTERLEAVED, 4, 2),
    "CP2 x DP2, packed": Layout(f"{CONTEXT} {DOCUMENTS} --position-embedding-type rope", 4, 2),
    "MoE, EP2 x 2": Layout(f"{EXPERTS} {EXPERT_BIAS}", 4, 4),
    "TP2 x PP2 x DP2": Layout(f"{TP2} {PP2}", 8, 2),
}
SCHEDULED_PACKS = "--use-varlen-dataset --calculate-per-token-loss --max-seqlen-per-dp-cp-rank 64"
COMBINED = {
    "MoE, SP x EP2": Layout(f"{SEQUENCE} {EXPERTS} {EXPERT_BIAS} --recompute-granularity selective", 4, 2),
    "MoE, global loss": Layout(
        f"{MOE} --moe-router-load-balancing-type global_aux_loss --log-interval 3", 2, 2
    ),
    "CP2 x interleaved, packed": Layout(f"{CONTEXT} {INTERLEAVED} {DOCUMENTS} {FULL_RECOMPUTE}", 4, 1),
    "scheduled packs": Layout(f"{PP2} {SCHEDULED_PACKS} --micro-batch-size 1", 4, 2),
    "uneven stages": Layout(f"{PP2} --pipeline-model-parallel-layout Ett|L", 4, 2),
}
PRECISIONS = {
    "FP32": "",
    "BF16": "--bf16",
    "FP16": "--fp16 --initial-loss-scale 1048576 --loss-scale-window 20",
    "FP8 delayed": f"--bf16 {DELAYED}",
    "FP8 current": "--bf16 --fp8-format hybrid --fp8-recipe tensorwise",
    "FP8 block": "--bf16 --fp8-format e4m3 --fp8-recipe blockwise",
    "MXFP8": "--bf16 --fp8-format e4m3 --fp8-recipe mxfp8",
}
