"""Small uses of CUDA, each with one mistake if it `is_wrong`, by which the strict stand-in is tested.

The stand-in takes the code in this file for the plugin's own.
"""

import concurrent.futures
import contextlib
import mmap
import queue
import threading
import time

import torch
import torch.distributed as dist

from megatron_sdc.kernels import fingerprint_triton
from megatron_sdc.kernels.fingerprint import fingerprint

CUDA = torch.device("cuda", 0)
SIZE = 1024


def _on_device():
    return torch.ones(SIZE, device=CUDA)


def _pinned():
    return torch.zeros(SIZE, pin_memory=True)


def _side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def host_operand(is_wrong):
    _on_device() + torch.ones(SIZE if is_wrong else ())


def device_index(is_wrong):
    torch.ones(SIZE)[torch.zeros(2, dtype=torch.int64, device=CUDA if is_wrong else "cpu")]


def generator(is_wrong):
    _on_device().normal_(generator=torch.Generator("cpu" if is_wrong else CUDA))


def host_address(is_wrong):
    tensor = torch.ones(SIZE) if is_wrong else _on_device()
    fingerprint_triton.hash_spans(((tensor.data_ptr(), tensor.nbytes),), 1, CUDA)


def strided_collective(is_wrong):
    dist.all_reduce(_on_device()[:: 2 if is_wrong else 1])


def dtype_in_a_collective(is_wrong):
    values = _on_device().view(torch.int16 if is_wrong else torch.uint8)
    # Gloo refuses it too, except in a send.
    with contextlib.suppress(RuntimeError):
        dist.broadcast(values, 0)


def asynchronous_collective(is_wrong):
    values = _on_device()
    work = dist.all_reduce(values, async_op=True)
    if not is_wrong:
        work.wait()
    values.sum()


def gather_beside_a_read(is_wrong):
    values, stream = _on_device(), _side_stream()
    with torch.cuda.stream(stream):
        values.sum()
    dist.all_gather_into_tensor(values, _on_device() if is_wrong else values)
    stream.synchronize()


def side_stream_starts_early(is_wrong):
    values = _on_device()
    with torch.cuda.stream(torch.cuda.Stream() if is_wrong else _side_stream()):
        fingerprint(values, 1).item()


def streams_share_bytes(is_wrong):
    values = _on_device()
    stream = _side_stream()
    with torch.cuda.stream(stream):
        values[:8].zero_()
    values[7 if is_wrong else 8 :].zero_()
    stream.synchronize()


def event_is_recorded_early(is_wrong):
    values = _on_device()
    stream = _side_stream()
    early = stream.record_event()
    with torch.cuda.stream(stream):
        values.zero_()
    (early if is_wrong else stream.record_event()).wait()
    values.sum()


def host_hashes_an_unfinished_copy(is_wrong):
    copy = _pinned().copy_(_on_device(), non_blocking=True)
    if not is_wrong:
        torch.cuda.synchronize()
    fingerprint(copy, 1)


def unfinished_event_is_timed(is_wrong):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    end.record()
    while not (is_wrong or end.query()):
        pass
    start.elapsed_time(end)


def freed_under_a_side_stream(is_wrong):
    values = _on_device()
    stream = _side_stream()
    with torch.cuda.stream(stream):
        _pinned().copy_(values, non_blocking=True)
    if not is_wrong:
        values.record_stream(stream)
    del values
    _on_device()


def mapped_memory_is_not_registered(is_wrong):
    buffer = torch.frombuffer(mmap.mmap(-1, 4 * SIZE), dtype=torch.float32)
    runtime = torch.cuda.cudart()
    runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)
    if is_wrong:
        runtime.cudaHostUnregister(buffer.data_ptr())
    buffer[8:].copy_(_on_device()[8:], non_blocking=True)
    if not is_wrong:
        torch.cuda.synchronize()
        runtime.cudaHostUnregister(buffer.data_ptr())


def _copy_in_a_thread(run_and_wait, is_wrong):
    values, copy, stream = _on_device(), _pinned(), _side_stream()

    def work():
        with torch.cuda.stream(stream):
            copy.copy_(values, non_blocking=True)
        if not is_wrong:
            stream.synchronize()

    run_and_wait(work)
    values.zero_()


def joined_thread_has_not_waited(is_wrong):
    def run_and_wait(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    _copy_in_a_thread(run_and_wait, is_wrong)


def future_has_not_waited(is_wrong):
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        _copy_in_a_thread(lambda work: executor.submit(work).result(), is_wrong)


def signalling_thread_has_not_waited(is_wrong):
    tasks, is_done = queue.Queue(), threading.Event()
    threading.Thread(target=lambda: (tasks.get()(), is_done.set())).start()
    _copy_in_a_thread(lambda work: (tasks.put(work), is_done.wait()), is_wrong)


def device_wait_misses_a_late_thread(is_wrong):
    values, copy, stream = _on_device(), _pinned(), _side_stream()
    # Unlike an event, a list puts nothing in order.
    finished = []

    def work():
        with torch.cuda.stream(stream):
            finished.append(copy.copy_(values))

    thread = threading.Thread(target=work)
    thread.start()
    while not finished:
        time.sleep(0.001)
    if not is_wrong:
        thread.join()
    torch.cuda.synchronize()
    values.zero_()
    thread.join()


def thread_has_its_own_stream(is_wrong):
    values, stream = _on_device(), _side_stream()

    def work():
        with torch.cuda.stream(None if is_wrong else stream):
            values.zero_()

    with torch.cuda.stream(stream):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        values.sum().item()


def hook_shares_memory(is_wrong):
    weight, shared = _on_device().requires_grad_(), _on_device()
    given = _on_device().requires_grad_()
    inputs = given * 2

    def clear(gradient):
        shared.zero_()

    weight.register_hook(clear)
    if is_wrong:
        inputs.register_hook(clear)
    (inputs * weight).sum().backward()
    shared.sum()


def read_behind_two_copies():
    """Queues three copies on a side stream, of which the first is finished when the host reads a value."""
    values, stream = _on_device(), _side_stream()
    with torch.cuda.stream(stream):
        for number in range(3):
            _pinned().copy_(values, non_blocking=True)
            if number == 0:
                stream.synchronize()
    values.sum().item()
    stream.synchronize()
