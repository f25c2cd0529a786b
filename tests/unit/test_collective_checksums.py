"""The collective check's slots, for more replicas and groups than there are cores for real ranks."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.collective import CollectiveCheck
from megatron_sdc.interfaces import Observers, Reduction

REPLICAS = 32
GRADIENTS = torch.randn(REPLICAS, REPLICAS, 1000, generator=torch.Generator().manual_seed(0))


def contribution_of(rank, received, step, slot, groups):
    group = mock.Mock(spec=(), size=lambda: REPLICAS, rank=lambda: rank)
    check = CollectiveCheck(mock.Mock(model=SimpleNamespace(device=torch.device("cpu"))), 1)
    check.slots, check.slot_count = {group: slot}, groups
    check._look_closer = lambda checksums: True
    attempt = Attempt(step=step, key=step, work=None, observers=Observers())
    check.before_forward(attempt)
    (observer,) = attempt.observers.reductions
    for rows, is_done in ((GRADIENTS[rank], False), (received, True)):
        observer(Reduction(group=group, rows=rows, own_row=rank, factor=1, is_done=is_done))
    return check.after_backward(attempt)


def is_noticed(error, step, slot, groups):
    received = GRADIENTS.sum(0)
    received[7, 300] += error
    contributions = [contribution_of(rank, received, step, slot, groups) for rank in range(REPLICAS)]
    return contributions[0].evaluate(sum(contribution.values for contribution in contributions))


@pytest.mark.parametrize(
    ("error", "in_its_turn", "on_other_steps"), [(0, False, False), (1e-3, True, False), (1e-2, True, True)]
)
@pytest.mark.parametrize(("slot", "groups", "turns"), [(5, 32, (5, 37)), (519, 520, (19, 119))])
def test_a_group_sees_smaller_errors_when_it_has_a_finer_slot(
    error, in_its_turn, on_other_steps, slot, groups, turns
):
    assert [is_noticed(error, step, slot, groups) for step in turns] == [in_its_turn] * 2
    assert [is_noticed(error, step + 1, slot, groups) for step in turns] == [on_other_steps] * 2
