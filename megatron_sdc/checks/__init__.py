"""The checks. `base.Check` is their interface, and `CHECKS` lists them."""

from collections.abc import Mapping

from megatron_sdc.checks.attention_audit import AttentionAudit
from megatron_sdc.checks.base import Check, CheckContext
from megatron_sdc.checks.buffers import BufferCheck
from megatron_sdc.checks.collective import CollectiveCheck
from megatron_sdc.checks.follow_up import FollowUp
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.kernel_watch import KernelWatch
from megatron_sdc.checks.layer_audit import LayerAudit
from megatron_sdc.checks.linear_judge import judge_linear
from megatron_sdc.checks.microbatch_audit import MicrobatchAudit
from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.checks.pipeline import PipelineCheck
from megatron_sdc.checks.recompute_audit import RecomputeAudit
from megatron_sdc.checks.replay.kernel_tests import KernelTests
from megatron_sdc.checks.self_test import ReplaySelfTest
from megatron_sdc.checks.settings import SettingsCheck
from megatron_sdc.checks.shard_audit import ShardAudit
from megatron_sdc.checks.suspect_window import Launch, SuspectWindows
from megatron_sdc.checks.update.cast import CastCheck
from megatron_sdc.checks.update.clip import ClipCheck
from megatron_sdc.checks.update.finite import FiniteUpdateCheck
from megatron_sdc.checks.update.grad_norm import GradNormCheck
from megatron_sdc.checks.update.spikes import UpdateCheck
from megatron_sdc.checks.weights import WeightsCheck

# Findings are attributed in this order. The gradient norms come first, since they tell all ranks whether
# there was an update. Settings and links are ruled out before any device. The shard audit precedes the
# audits that borrow it, and those precede the checks that replay the whole step.
CHECKS: list[type[Check]] = [
    GradNormCheck,
    SettingsCheck,
    PipelineCheck,
    WeightsCheck,
    BufferCheck,
    ShardAudit,
    LayerAudit,
    MicrobatchAudit,
    AttentionAudit,
    RecomputeAudit,
    KernelWatch,
    GradientCheck,
    CollectiveCheck,
    ClipCheck,
    CastCheck,
    OptimizerCheck,
    UpdateCheck,
    FiniteUpdateCheck,
    ReplaySelfTest,
]


def build_checks(context: CheckContext, intervals: Mapping[str, int], launch: Launch) -> list[Check]:
    """Returns one of each kind in `CHECKS`, and completes `context` with them and their services."""
    checks = []
    for kind in CHECKS:
        checks.append(kind(context, intervals.get(kind.name, 0)))
        (context.parts if kind.is_part else context.checks).append(checks[-1])
    context.windows = SuspectWindows(context.checks, context.peers, launch)
    context.kernel_tests = KernelTests(context.find(ShardAudit))
    context.follow_up = FollowUp(context)
    context.judge_linear = judge_linear
    return checks
