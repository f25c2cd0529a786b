"""The checks. A check only finds that something is off; it blames no one and changes nothing."""

from megatron_sdc.checks.base import Check
from megatron_sdc.checks.collective import CollectiveCheck
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.layer_audit import LayerAudit
from megatron_sdc.checks.microbatch_audit import MicrobatchAudit
from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.checks.recompute_audit import RecomputeAudit
from megatron_sdc.checks.shard_audit import ShardAudit
from megatron_sdc.checks.update import UpdateCheck
from megatron_sdc.checks.weights import WeightsCheck

# In the order in which findings are cross-examined. The shard audit comes before the audits whose
# cross-examination borrows it, and those before the checks that redo the whole step.
CHECKS: tuple[type[Check], ...] = (
    WeightsCheck,
    ShardAudit,
    LayerAudit,
    MicrobatchAudit,
    RecomputeAudit,
    GradientCheck,
    CollectiveCheck,
    OptimizerCheck,
    UpdateCheck,
)
