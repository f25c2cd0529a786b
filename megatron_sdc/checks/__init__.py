"""The checks. A check only finds that something is off; it blames no one and changes nothing."""

from megatron_sdc.checks.base import Check
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.layer_audit import LayerAudit
from megatron_sdc.checks.microbatch_audit import MicrobatchAudit
from megatron_sdc.checks.recompute_audit import RecomputeAudit
from megatron_sdc.checks.shard_audit import ShardAudit
from megatron_sdc.checks.weights import WeightsCheck

# In the order in which findings are cross-examined. The shard audit comes before the audits whose
# cross-examination borrows it, and the gradient check, which redoes the whole step, last.
CHECKS: tuple[type[Check], ...] = (
    WeightsCheck,
    ShardAudit,
    LayerAudit,
    MicrobatchAudit,
    RecomputeAudit,
    GradientCheck,
)
