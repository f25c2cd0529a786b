"""The checks. A check only finds that something is off; it blames no one and changes nothing."""

from megatron_sdc.checks.base import Check
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.layer_audit import LayerAudit
from megatron_sdc.checks.microbatch_audit import MicrobatchAudit
from megatron_sdc.checks.weights import WeightsCheck

# In the order in which findings are cross-examined: the cheapest and most telling first.
CHECKS: tuple[type[Check], ...] = (WeightsCheck, LayerAudit, MicrobatchAudit, GradientCheck)
