"""A process's violations and statistics, and the file in which it leaves them."""

import json
import multiprocessing.util
import os
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from helpers.strict import frames

# Other code knows that it runs on gloo, and that nothing is pinned in CPU mode.
_ONLY_OF_THE_PLUGIN = ("nccl", "pageable")


@dataclass
class Report:
    rank: int = 0
    violations: list = field(default_factory=list)
    """Lines of the form `kind: what, at place`, each once."""
    counts: Counter = field(default_factory=Counter)
    """What the plugin did, such as `launches of hash_many`, `pinned bytes to host` and `waits`."""
    first_uses: dict = field(default_factory=dict)
    """The step in which anyone first used each link, or each kind of collective in a group. Set-up is 0."""
    emptied_cache: list = field(default_factory=list)
    """The step of each of the plugin's calls of `torch.cuda.empty_cache`."""
    bytes_ahead_of_a_read: int = 0
    """The most bytes that other streams had queued for the host, when a blocking read queued behind them."""


_own = Report()
_folder = None


def install(folder):
    global _folder
    _folder = folder
    folder.mkdir(parents=True, exist_ok=True)
    # Unlike `atexit`, this also runs in the processes that multiprocessing starts.
    multiprocessing.util.Finalize(None, _write, exitpriority=0)


def violation(kind, what, other=None):
    """Records a violation at this place. `other` is the place of the work that it clashes with."""
    place = frames.here()
    if place.is_plugin or kind not in _ONLY_OF_THE_PLUGIN:
        line = f"{kind}: {what}{f' at {other}' if other else ''}, at {place}"
        if line not in _own.violations:
            _own.violations.append(line)
            # The process may be about to crash.
            _write()


def count(name, amount=1):
    if frames.here().is_plugin:
        _own.counts[name] += amount


def _step():
    """Returns the number of the step under way, or 0 before the first."""
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    if not hasattr(arguments, "curr_iteration"):
        return 0
    from megatron_sdc.mcore.compat.state import steps_done

    return steps_done() + 1


def note_use(name):
    if name not in _own.first_uses:
        _own.first_uses[name] = _step()


def note_emptied_cache():
    if frames.here().is_plugin:
        _own.emptied_cache.append(_step())


def note_read_behind(size):
    _own.bytes_ahead_of_a_read = max(_own.bytes_ahead_of_a_read, size)


def _write():
    _own.rank = int(os.environ.get("RANK", 0))
    path = _folder / f"strict-{_own.rank}-{os.getpid()}.json"
    path.with_suffix(".part").write_text(json.dumps(vars(_own), indent=1))
    path.with_suffix(".part").replace(path)


def read(folder):
    """Returns the reports of all processes that have run under the stand-in in this folder, by rank."""
    stored = [json.loads(path.read_text()) for path in Path(folder).glob("strict-*.json")]
    reports = [Report(**fields | {"counts": Counter(fields["counts"])}) for fields in stored]
    return sorted(reports, key=lambda report: report.rank)


def remove(folder):
    for path in Path(folder).glob("strict-*.json"):
        path.unlink()
