"""A replay's gradients, when the parameters' hooks run on a side stream, as they do in core 0.19."""

import pytest
import torch
from torch import nn

from megatron_sdc.mcore.replay_state import scratch_gradients


class Streams:
    """Runs the parameters' hooks on a side stream, and notes whether it has work that nothing waited for."""

    def __init__(self, monkeypatch):
        self.is_side_busy = False
        self.side = object()
        monkeypatch.setattr(torch.cuda, "current_stream", self._current)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: self.wait_stream(self.side))

    def wait_stream(self, stream):
        self.is_side_busy &= stream is not self.side

    def _current(self):
        is_hook = isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad)
        return self.side if is_hook else self


@pytest.fixture
def streams(monkeypatch):
    return Streams(monkeypatch)


@pytest.fixture
def model(streams):
    def accumulate(parameter):
        parameter.main_grad.add_(parameter.grad)
        streams.is_side_busy = True

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    for parameter in model.parameters():
        parameter.main_grad, parameter.grad_added_to_main_grad = torch.zeros_like(parameter), False
        parameter.register_post_accumulate_grad_hook(accumulate)
    return model


def test_the_shared_memory_is_cleared_only_after_the_hooks_have_used_it(model, streams, monkeypatch):
    was_busy, zero = [], torch.Tensor.zero_
    monkeypatch.setattr(torch.Tensor, "zero_", lambda t: (was_busy.append(streams.is_side_busy), zero(t)))
    with scratch_gradients(model, dict(model.named_children())):
        assert model[0].weight.main_grad is model[2].weight.main_grad
        model(torch.ones(4)).sum().backward()
    assert (was_busy, streams.is_side_busy) == ([False] * 6, True)


def test_a_failed_backward_is_over_before_its_memory_is_freed(model, streams):
    def fail(_):
        assert streams.is_side_busy
        raise torch.OutOfMemoryError

    hidden = model[0](torch.ones(4))
    hidden.register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError), scratch_gradients(model, {}):
        model[1:](hidden).sum().backward()
    assert not streams.is_side_busy
