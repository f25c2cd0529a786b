"""A GPU's snapshots, with CPU tensors and real threads, pages and forks. Only CUDA's calls are replaced."""

import contextlib
import ctypes
import gc
import mmap
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from helpers.processes import run_command
from megatron_sdc.errors import SDCError
from megatron_sdc.state import paced_copy
from megatron_sdc.state.fingerprints import StateFingerprint
from megatron_sdc.state.pinned import allocate_pinned
from megatron_sdc.state.snapshots import SnapshotPool, restore

CPU, GPU = torch.device("cpu"), torch.device("cuda", 3)
PIECE = 256
SECONDS = 30


class Cuda:
    """Notes each copy. The pacing thread's calls wait for `gate`, and announce themselves in `is_copying`."""

    def __init__(self, monkeypatch):
        self.calls, self.registered, self.error = [], {}, None
        self.gate, self.is_copying = threading.Event(), threading.Event()
        self.gate.set()
        self.main, self._own, self._copy = mock.Mock(), threading.local(), torch._foreach_copy_
        runtime = SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self.registered.pop)
        monkeypatch.setattr(paced_copy, "PIECE_BYTES", PIECE)
        monkeypatch.setattr(torch, "_foreach_copy_", self._noted_copy)
        monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: mock.Mock())
        monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: self.main)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(self._own, "device", device))

    def open_once_stopped(self, pool):
        """Lets the thread's call end only after the pool has told it to stop."""
        assert self.is_copying.wait(SECONDS)
        must_stop = pool._copier._must_stop
        threading.Thread(target=lambda: must_stop.wait(SECONDS) and self.gate.set()).start()

    def _register(self, address, size, flags):
        self.registered[address] = size
        return 0

    def _noted_copy(self, targets, sources, non_blocking):
        if is_paced := threading.current_thread() is not threading.main_thread():
            assert self._own.device == GPU
            self.is_copying.set()
            assert self.gate.wait(SECONDS)
            if self.error:
                raise self.error
        sizes = [source.nbytes for source in sources]
        self.calls.append(SimpleNamespace(is_paced=is_paced, blocks=not non_blocking, sizes=sizes))
        self._copy(targets, sources)


@pytest.fixture
def cuda(monkeypatch):
    return Cuda(monkeypatch)


@pytest.fixture
def state():
    generator = torch.Generator().manual_seed(0)
    shapes = [(50, 101), (0,), (64,), (65,), *[(3,)] * 40]
    tensors = {str(n): torch.rand(shape, generator=generator) for n, shape in enumerate(shapes)}
    return tensors | {"half": torch.rand(999, generator=generator).bfloat16()}


def take(pool, state, *keep):
    return pool.take(state, StateFingerprint(state, 1, CPU), keep)


def is_whole(snapshot):
    return not snapshot.fingerprint.differs_from(snapshot.tensors)


def test_the_thread_waits_for_each_small_piece_and_seldom_needs_the_gil(cuda, state):
    pool = SnapshotPool(1, 0, CPU, GPU)
    snapshot = take(pool, state)
    paced_copy.wait_for_pacer()
    pool.wait()
    assert is_whole(snapshot)
    sizes = [size for call in cuda.calls for size in call.sizes]
    assert (max(sizes), sum(sizes)) == (PIECE, sum(tensor.nbytes for tensor in state.values()))
    assert all(call.is_paced and call.blocks for call in cuda.calls)
    assert len(cuda.calls) == -(-len(sizes) // paced_copy.PIECES_IN_A_CALL)


def test_a_wait_ends_the_pacing_and_queues_the_rest_at_once(cuda, state):
    pool = SnapshotPool(1, 0, CPU, GPU)
    cuda.gate.clear()
    snapshot = take(pool, state)
    cuda.open_once_stopped(pool)
    pool.wait()
    assert [(call.is_paced, call.blocks) for call in cuda.calls] == [(True, True), (False, False)]
    assert is_whole(snapshot)
    cuda.main.wait_stream.assert_called_once_with(pool._copier._stream)


def test_an_error_in_the_thread_is_raised_and_its_snapshot_is_not_restored(cuda, state):
    pool, cuda.error = SnapshotPool(1, 0, CPU, GPU), RuntimeError("CUDA error")
    snapshot = take(pool, state)
    paced_copy.wait_for_pacer()
    with pytest.raises(RuntimeError, match="CUDA error"):
        pool.wait()
    assert not restore(snapshot, state, CPU)
    assert not snapshot.fingerprint.differs_from(state)


def test_a_snapshot_whose_state_changed_during_the_copy_is_not_restored(cuda, state):
    pool = SnapshotPool(1, 0, CPU, GPU)
    cuda.gate.clear()
    snapshot = take(pool, state)
    state["half"].add_(1)
    cuda.open_once_stopped(pool)
    pool.wait()
    assert not restore(snapshot, state, CPU)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_new_snapshot_finishes_the_one_before_only_if_that_is_kept(cuda, state, is_kept):
    pool = SnapshotPool(2, 0, CPU, GPU)
    cuda.gate.clear()
    first = take(pool, state)
    cuda.open_once_stopped(pool)
    second = take(pool, state, *[first] * is_kept)
    paced_copy.wait_for_pacer()
    assert is_whole(first) and is_whole(second)
    assert (first.buffer is not second.buffer) == any(not call.is_paced for call in cuda.calls) == is_kept


def test_the_pieces_are_cut_again_only_when_a_tensor_is_replaced(cuda, state):
    pool = SnapshotPool(1, 0, CPU, GPU)
    first = take(pool, state)
    assert take(pool, {name: tensor.data for name, tensor in state.items()}).tensors is first.tensors
    state["0"] = state["0"] + 1
    loaded = take(pool, state)
    pool.wait()
    assert torch.equal(loaded.tensors["0"], state["0"])


def is_mapped(address):
    ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


def test_pinned_buffers_share_no_page_and_last_as_long_as_any_view(cuda):
    views = [allocate_pinned(100)[10:] for _ in range(3)]
    gc.collect()
    addresses = list(cuda.registered)
    assert [address % mmap.PAGESIZE for address in addresses] == [0] * 3
    assert all(map(is_mapped, addresses))
    del views
    assert not cuda.registered and not any(map(is_mapped, addresses))


def test_memory_that_cannot_be_had_or_pinned_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=lambda *_: 2))
    with pytest.raises(SDCError, match=r"cannot pin 100 bytes of host memory \(CUDA error 2\)"):
        allocate_pinned(100)
    with pytest.raises(SDCError, match="Cannot allocate memory"):
        allocate_pinned(1 << 60)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_child_gets_no_pinned_page_and_its_garbage_collection_frees_nothing(cuda):
    buffer = allocate_pinned(1 << 20).fill_(7)
    address = buffer.data_ptr()
    if (child := os.fork()) == 0:
        code = 1
        try:
            assert not is_mapped(address)
            # The child may put something else there.
            libc = ctypes.CDLL(None)
            libc.mmap.restype = ctypes.c_void_p
            kind = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            assert libc.mmap(ctypes.c_void_p(address), 1 << 20, mmap.PROT_READ, kind, -1, 0) == address
            del buffer
            gc.collect()
            assert is_mapped(address) and address in cuda.registered
            code = 0
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert buffer.eq(7).all()


def test_a_process_ends_with_its_own_code_while_a_copy_is_under_way():
    code = """
import contextlib, sys, torch, unittest.mock as mock
from megatron_sdc.state.paced_copy import PacedCopier
mock.patch.multiple(torch.cuda, Stream=mock.Mock(), current_stream=mock.Mock(), set_device=mock.Mock(),
                    stream=contextlib.nullcontext).start()
PacedCopier(torch.device("cuda")).start([torch.ones(1 << 20)] * 400, [torch.ones(1 << 20)] * 400)
sys.exit(86)
"""
    assert run_command([sys.executable, "-c", code]) == (86, "")
