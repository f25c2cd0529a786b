"""A step keeps each batch's attention mask exactly, in next to no memory."""

import copy
import pickle
import threading
import weakref

import pytest
import torch

from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.mcore import masks
from megatron_sdc.mcore.batches import StepBatches

MASK = "attention_mask"
LONG = 2048


@pytest.fixture(autouse=True)
def no_generators(monkeypatch):
    monkeypatch.setattr("megatron_sdc.mcore.replay_state.cpu_rng_state", lambda: None)


def causal(tokens, samples=1):
    return torch.ones(samples, 1, tokens, tokens, dtype=torch.bool).triu(1)


def served_again(batches):
    batches.rewind()
    on_a_peer = StepBatches(None, unpack(pack(batches.all(), torch.device("cpu"))))
    return [(next(batches)[MASK], next(on_a_peer)[MASK]) for _ in batches.all()]


@pytest.mark.parametrize(
    "mask",
    [
        causal(LONG),
        causal(13, samples=3),
        causal(16).expand(2, 4, 16, 16),
        causal(16).float() * -1e4,
        torch.rand(3, 1, 31, 31, generator=torch.Generator().manual_seed(0)) < 0.5,
        torch.ones(2, 9, dtype=torch.int64),
        torch.tensor(True),
        torch.ones(0, 4),
    ],
    ids=["long", "odd", "expanded", "additive", "random", "padding", "scalar", "empty"],
)
def test_any_mask_comes_back_exactly(mask):
    batches = StepBatches(iter([{MASK: mask}]))
    for served in (next(batches)[MASK].clone(), *served_again(batches)[0]):
        torch.testing.assert_close(served, mask, rtol=0, atol=0)


def test_masks_are_neither_held_nor_sent_whole():
    def documents(cut):
        mask = causal(LONG)
        mask[..., cut:, :cut] = True
        return mask

    cuts = (0, 0, 1001)
    batches = StepBatches({MASK: documents(cut)} for cut in cuts)
    memory = [weakref.ref(next(batches)[MASK].untyped_storage()) for _ in cuts]
    assert len(pack(batches.all(), torch.device("cpu"))) < len(cuts) * LONG**2 / 30
    assert [storage() for storage in memory[:-1]] == [None, None]
    for cut, again in zip(cuts, served_again(batches), strict=True):
        assert all(torch.equal(mask, documents(cut)) for mask in again)


@pytest.fixture
def late_reading(monkeypatch):
    """Holds the thread back until the script waits for it."""
    may_read, runs = threading.Event(), masks._runs
    result = masks.Future.result
    monkeypatch.setattr(masks, "_runs", lambda data: may_read.wait(30) and runs(data))
    monkeypatch.setattr(masks.Future, "result", lambda future: may_read.set() or result(future))
    yield may_read
    may_read.set()


@pytest.mark.parametrize(
    "change",
    [
        lambda mask: mask.logical_not_(),
        lambda mask: mask.__setitem__(0, True),
        lambda mask: mask.data.zero_(),
        lambda mask: mask.to("cpu")[0].zero_(),
        lambda mask: mask.numpy().fill(0),
        lambda mask: torch.logical_not(causal(LONG), out=mask),
    ],
    ids=["method", "item", "data", "view", "numpy", "out"],
)
def test_a_script_may_change_a_mask_that_is_still_being_read(late_reading, change):
    batches = StepBatches(iter([{MASK: causal(LONG)}]))
    mask = next(batches)[MASK]
    assert (mask.shape[-1], mask.to("meta").is_meta, late_reading.is_set()) == (LONG, True, False)
    change(mask)
    assert not torch.equal(mask, causal(LONG))
    assert all(torch.equal(again, causal(LONG)) for again in served_again(batches)[0])


def test_a_loader_may_use_one_buffer_for_all_masks(late_reading):
    buffer = causal(LONG).logical_not()
    batches = StepBatches({MASK: buffer.logical_not_()} for _ in range(2))
    next(batches), next(batches)
    (first, _), (second, _) = served_again(batches)
    assert torch.equal(first, causal(LONG))
    assert torch.equal(second, ~first)


def test_a_script_may_copy_or_pickle_its_batch():
    batch = next(StepBatches(iter([{MASK: causal(LONG)}])))
    for other in (copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        assert type(other[MASK]) is torch.Tensor
        assert torch.equal(other[MASK], causal(LONG))
