"""The signals by which a scheduler ends a job, or warns of its time limit."""

import contextlib
import signal
from collections.abc import Iterator

_WARNING = signal.SIGUSR1
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, _WARNING, signal.SIGUSR2)


class Signals:
    """Notes a request to end, in place of ending this process."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.is_time_up = False
        self.must_end = False
        """Whether a signal other than the warning of the time limit has come."""

    @property
    def is_past_limit(self) -> bool:
        """Whether another signal has come besides the warning, which is taken for the limit itself."""
        return self.is_time_up and self.must_end

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._note) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def ignore(self) -> None:
        """Ignores the signals until `noted` ends. Commands started from now on ignore them too."""
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def _note(self, number: int, frame: object) -> None:
        self.received = number
        self.is_time_up |= number == _WARNING
        self.must_end |= number != _WARNING
