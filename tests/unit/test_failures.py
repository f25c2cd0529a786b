"""A check is switched off for trouble that lasts, and not for three mishaps in a long run."""

from unittest import mock

import pytest

from megatron_sdc.checks.failures import Failures


@pytest.mark.parametrize(("steps", "is_off"), [((5, 69, 133), True), (range(5, 9000, 200), False)])
def test_failures_lapse(steps, is_off):
    check, failures = mock.MagicMock(interval=1), Failures()
    check.context.workload.layers = 32
    # One rank of three is short of memory, so none compares.
    check.peers.world.gather.return_value = {
        0: ["no room", False, 1],
        1: [None, False, 2],
        2: [None, False, 0],
    }
    check.peers.layout.are_most_of_a_stage = lambda ranks: len(ranks) > 1
    assert all(failures.report(check, step, may_pass=True) for step in steps)
    assert check.switch_off.called == is_off
