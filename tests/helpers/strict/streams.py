"""Streams, events and the host's threads, each with a vector clock.

A timeline numbers its own pieces of work. Its clock holds, for each timeline, the last piece that is sure to
be finished before its own next one starts. Two pieces that no clock puts in order may run at the same time.
"""

import contextlib
import threading
import time

from helpers.strict import report


class Timeline:
    def __init__(self, name):
        self.name = name
        self.clock = {self: 0}

    def follow(self, clock):
        """Puts all later work after the work in `clock`."""
        for timeline, last in tuple(clock.items()):
            if not self.follows(timeline, last):
                self.clock[timeline] = last

    def follows(self, timeline, piece):
        return self.clock.get(timeline, 0) >= piece

    def start_work(self):
        self.clock[self] += 1


class _Thread(threading.local):
    def __init__(self):
        self.is_main = threading.get_ident() == threading.main_thread().ident
        self.host = Timeline("the main thread" if self.is_main else "another thread")
        self.stream = None
        self.is_unchecked = False


thread = _Thread()
_finished = Timeline("finished")
_streams = []


@contextlib.contextmanager
def unchecked():
    """Hides the operators inside, with which the stand-in does its own work."""
    before, thread.is_unchecked = thread.is_unchecked, True
    try:
        yield
    finally:
        thread.is_unchecked = before


def wait_for(clock):
    """Makes this thread wait for the device's work in `clock`."""
    thread.host.follow(clock)
    _finished.follow(clock)


def is_finished(stream, piece):
    """Returns whether any thread has waited for this piece of work."""
    return _finished.follows(stream, piece)


class Stream(Timeline):
    keeps_tensors_alive = False
    """Whether torch keeps what is used on this stream from being reused too early."""

    def __init__(self, device=None, priority=0, *, name="a side stream"):
        super().__init__(name)
        self.cuda_stream = len(_streams)
        self.last_queued_by = thread.host
        self._outer = []
        _streams.append(self)

    def start_work(self):
        # Work cannot start before the host has queued it.
        self.follow(thread.host.clock)
        self.last_queued_by = thread.host
        self.clock[self] += 1

    def wait_stream(self, other):
        self.follow(other.clock)

    def wait_event(self, event):
        self.follow(event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        wait_for(self.clock)

    def query(self):
        self.synchronize()
        return True

    def __enter__(self):
        self._outer.append(thread.stream)
        thread.stream = self
        return self

    def __exit__(self, *exception):
        thread.stream = self._outer.pop()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock = {}
        self._is_timed = enable_timing
        self._seconds = None
        self._was_asked = False

    def record(self, stream=None):
        stream = stream or current_stream()
        stream.start_work()
        self.clock, self._seconds, self._was_asked = dict(stream.clock), time.perf_counter(), False

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        wait_for(self.clock)

    def query(self):
        """Says no to the first query of work that nobody has waited for, and yes to the next."""
        is_done = self._was_asked or self._is_done()
        self._was_asked = True
        if is_done:
            self.synchronize()
        return is_done

    def elapsed_time(self, end):
        if not all(event._is_timed and event._seconds and event._is_done() for event in (self, end)):
            report.violation("event", "the time of an event that is untimed or may be unfinished")
            return 0.0
        return 1000 * (end._seconds - self._seconds)

    def _is_done(self):
        return all(is_finished(s, piece) for s, piece in self.clock.items() if isinstance(s, Stream))


DEFAULT = Stream(name="the default stream")


def current_stream(device=None):
    return thread.stream or implied_stream()


def implied_stream():
    """Returns the stream of work for which none is chosen. hook_stream.py replaces this function."""
    return DEFAULT


def synchronize(device=None):
    for stream in _streams:
        # With other timing, another thread would have queued its work only after this call.
        if stream.last_queued_by is thread.host:
            stream.synchronize()
