"""Whether a node has room for its ranks' snapshots. Running out would get the job killed without a word."""

import contextlib
from pathlib import Path

# For versions 2 and 1 of control groups: the mount, the limit, and what of the use cannot be reclaimed.
_CONTROLLERS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def free_host_bytes(root: Path = Path("/")) -> int | None:
    """The least of what the machine has free and what the job's control groups still allow."""
    amounts = []
    with contextlib.suppress(OSError, KeyError, ValueError):
        amounts.append(1024 * _table(root / "proc/meminfo")["MemAvailable:"])
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _CONTROLLERS:
                mount, limit, use = _CONTROLLERS[controller]
                own = Path(path.lstrip("/"))
                for folder in (root / "sys/fs/cgroup" / mount / group for group in (own, *own.parents)):
                    with contextlib.suppress(OSError, KeyError, ValueError):
                        amounts.append(
                            int((folder / limit).read_text()) - _table(folder / "memory.stat")[use]
                        )
    return min(amounts, default=None)


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
