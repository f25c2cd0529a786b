"""File writes that leave either the old content or the new."""

import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file that `path` leads to, keeping its permissions."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def append_line(path: Path, line: bytes) -> None:
    """Append a whole line or nothing. A line that a killed writer left open is closed first."""
    with path.open("a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        rest = b"\n" * is_torn + line + b"\n"
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            if file.seek(0, os.SEEK_END) > size:
                file.truncate(size)
            raise
