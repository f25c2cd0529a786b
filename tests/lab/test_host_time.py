"""The benchmark of the host's time tells the checks apart, and charges the plugin with its own work only."""

import time

import pytest
import torch

from helpers.outside import require
from megatron_sdc.kernels.fingerprint import fingerprints
from megatron_sdc.lab.bench import host_time


def test_the_fit_finds_what_each_check_adds():
    added = {1: 3, 2: 5, 3: 1, 10: 2, 7: 40}
    totals = {step: sum(ms for every, ms in added.items() if step % every == 0) for step in range(22, 64)}
    fit = host_time._fit(
        [(step, (2 * ms, {"a": ms / 4000, "b": 3 * ms / 4000})) for step, ms in totals.items()]
    )
    assert fit.milliseconds == pytest.approx([added[part.interval] for part in host_time._PARTS])
    assert fit.launches == pytest.approx(2 * fit.milliseconds)


def test_the_sampler_sees_the_wrappers_of_a_gpu_and_not_the_kernels_of_a_cpu():
    require("triton")
    from megatron_sdc.lab.bench.host_sampler import HostSampler

    sampler, tensors = HostSampler(), list(torch.arange(2000.0).split(4))
    expected = fingerprints(tensors, 1)
    with sampler.as_on_a_gpu(), sampler.sampling():
        start = time.thread_time()
        results = [fingerprints(tensors, 1) for _ in range(1000)]
        seconds = time.thread_time() - start
    assert all(torch.equal(result, expected) for result in results)
    assert sampler.launches == 1000
    assert "kernels/fingerprint.py" in sampler.seconds
    assert "kernels/fingerprint_cpu.py" not in sampler.seconds
    assert sum(sampler.seconds.values()) < seconds
