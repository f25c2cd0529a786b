"""The stand-in for CUDA graphs behaves as they do, in all that the checks could trip over."""

import pytest
import torch

from megatron_sdc.lab.cpu.graphs import Capturing, Graph, defer_to_replays


def test_a_capture_changes_nothing_and_a_replay_runs_no_python():
    layer, calls = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5)), []
    layer.register_forward_hook(lambda *_: calls.append(None))
    given, total, graph = torch.ones(8, 4), torch.zeros(8, 4), Graph()
    start = torch.get_rng_state()
    with torch.no_grad():
        with Capturing(graph):
            total += layer(given)
        assert torch.equal(torch.get_rng_state(), start)
        assert not total.any()

        given.fill_(2)
        graph.replay()
        graph.replay()
        assert len(calls) == 1
        torch.set_rng_state(start)
        assert torch.equal(total, layer(given) + layer(given))


def test_a_fault_strikes_in_each_replay_and_not_in_the_capture():
    given, graph, strikes = torch.ones(2), Graph(), []
    with Capturing(graph):
        middle = given * 2
        assert defer_to_replays(lambda tensor: strikes.append(tensor.neg_()), middle)
        result = middle + 1
    assert not strikes
    graph.replay()
    assert result.tolist() == [-1, -1]
    assert not defer_to_replays(print, result)


def test_a_value_that_the_host_has_read_is_not_replayed_in_silence():
    given, graph = torch.ones(()), Graph()
    with Capturing(graph):
        given.item()
    given += 1
    with pytest.raises(RuntimeError, match="has read a value on the host"):
        graph.replay()
