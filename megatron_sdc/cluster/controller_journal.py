"""What the controller prints, logs and saves about each request."""

import sys

from megatron_sdc.cluster.controller_state import Request, Stage, StateFolder
from megatron_sdc.records import printable

_NEED_A_PERSON = ("failed", "refused", "expired")
# These recur on every pass, and are logged only when their cause changes.
_STANDING = ("waiting", "failed")


class Journal:
    """A dry run saves no request, so that it takes nothing away from a later real one."""

    def __init__(self, state: StateFolder, *, dry_run: bool) -> None:
        self.state = state
        self.dry_run = dry_run
        self.has_problems = False
        self._said: set[str] = set()
        self._said_last_pass: set[str] = set()

    def begin_pass(self) -> None:
        self._said, self._said_last_pass, self.has_problems = set(), self._said, False

    @property
    def is_silent(self) -> bool:
        return not self._said

    def problem(self, text: str) -> None:
        """One that belongs to no request."""
        self.has_problems = True
        self._say(f"problem: {text}", is_problem=True)

    def record(self, request: Request, event: str, text: str, stage: Stage | None = None) -> None:
        is_problem = event in _NEED_A_PERSON
        self.has_problems |= is_problem
        line = f"{'dry run: ' * self.dry_run}{request.node}: {event}: {text} (request {request.id})"
        is_news = self._say(line, is_problem=is_problem)
        if event in _STANDING and text == request.note:
            return
        request.note, request.stage = text, stage or request.stage
        # The log goes first: after a crash in between, an entry is there twice, not missing.
        if is_news or not self.dry_run:
            self.state.log(request, event, text, dry_run=self.dry_run)
        if not self.dry_run:
            self.state.save(request)

    def _say(self, line: str, *, is_problem: bool) -> bool:
        is_news = line not in self._said and line not in self._said_last_pass
        self._said.add(line)
        if is_news:
            print(printable(line), file=sys.stderr if is_problem else sys.stdout, flush=True)
        return is_news
