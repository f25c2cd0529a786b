"""The order that `threading` gives to the host's threads.

Events, semaphores, queues and futures are all built on a `Condition`, so its lock carries a clock for them.
"""

import concurrent.futures
import threading
import weakref

from helpers.strict import frames, operators
from helpers.strict.streams import Timeline, thread

_clocks = weakref.WeakKeyDictionary()


def _release(carrier):
    _clocks.setdefault(carrier, Timeline("a lock")).follow(thread.host.clock)


def _acquire(carrier):
    if carrier in _clocks:
        thread.host.follow(_clocks[carrier].clock)


def _ordering(owner, name, carrier, *, releases=False, acquires=False):
    method = getattr(owner, name)

    def call(self, *args, **kwargs):
        if releases:
            _release(carrier(self))
        result = method(self, *args, **kwargs)
        if acquires and result is not False:
            _acquire(carrier(self))
        return result

    setattr(owner, name, call)


class _Lock:
    def __init__(self):
        self._lock = threading.Lock()
        self.locked = self._lock.locked

    def acquire(self, *args, **kwargs):
        if is_acquired := self._lock.acquire(*args, **kwargs):
            _acquire(self)
        return is_acquired

    def release(self, *exception):
        _release(self)
        self._lock.release()

    __enter__, __exit__ = acquire, release


def _check_new_threads():
    start, join = threading.Thread.start, threading.Thread.join

    def start_checked(self):
        run = self.run

        def run_checked():
            _acquire(self)
            try:
                # A dispatch mode holds only in the thread that has entered it.
                with operators.Operators():
                    run()
            finally:
                _release(self)

        _release(self)
        self.run = run_checked
        start(self)

    def join_in_order(self, timeout=None):
        join(self, timeout)
        if not self.is_alive():
            _acquire(self)

    threading.Thread.start, threading.Thread.join = start_checked, join_in_order


def _order_futures():
    """Puts an executor's task after the call that submits it. The executor's own queue is written in C."""
    initialize = concurrent.futures.Future.__init__

    def initialize_in_order(self):
        initialize(self)
        _release(self._condition._lock)

    concurrent.futures.Future.__init__ = initialize_in_order


def install():
    _check_new_threads()
    condition = threading.Condition
    _ordering(condition, "__enter__", lambda self: self._lock, acquires=True)
    _ordering(condition, "__exit__", lambda self: self._lock, releases=True)
    _ordering(condition, "wait", lambda self: self._lock, releases=True, acquires=True)
    _ordering(threading.Event, "is_set", lambda self: self._cond._lock, acquires=True)
    _order_futures()
    frames.answer_plugin(threading, "Lock", _Lock)
