"""`megatron-sdc checkpoints --verify`: compares each checkpoint's files with its record, with no job."""

import contextlib
import json
import sys
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.checkpoints.catalog import (
    LATEST_STEP,
    Catalog,
    is_rewritten,
    is_url,
    mirror_of,
    path_of,
    step_of,
    wrong_files,
)
from megatron_sdc.formats.checkpoints.marks import DAMAGED, Mark, read_mark, write_mark
from megatron_sdc.formats.checkpoints.object_storage import Mirror
from megatron_sdc.formats.checkpoints.records import RECORD, SCHEMA, CheckpointRecord
from megatron_sdc.formats.io import UnreadableError, printable

WHOLE, UNKNOWN = "whole", "unknown"


def verify_checkpoints(folder: Path, sdc_dir: Path | None, *, as_json: bool) -> int:
    """Verifies the checkpoints and marks the damaged ones. Returns the exit code: 0 only if all are whole."""
    wanted = None
    mirror = None
    if is_url(folder):
        wanted = step_of(folder)
        folder = folder.parent if wanted else folder
    elif (wanted := step_of(folder.resolve())) and (folder.resolve().parent / LATEST_STEP).exists():
        # It is one checkpoint of a save folder, whose trackers may name it.
        folder = folder.resolve().parent
    records = sdc_dir or folder / "sdc"
    if is_url(folder):
        mirror = Mirror(str(folder).replace(":/", "://", 1), mirror_of(folder, records))
        mirror.synchronize()
    catalog = Catalog(folder, records)
    steps: dict[Path, int | None] = {
        path_of(catalog.folder, step): step for step in catalog.steps if wanted in (None, step)
    }
    if not steps and not any((folder / name).exists() for name in (RECORD, ".metadata")):
        raise SDCError(f"{str(folder)!r} is no checkpoint and holds no iter_* folder")
    rows = []
    for path, step in (steps or {folder: None}).items():
        result, note = _verify(path, mirror.path_of(step) if mirror and step else path)
        mark = catalog.marks.get(step or -1) or read_mark(path)
        if result == DAMAGED and not mark:
            with contextlib.suppress(OSError):
                write_mark(path, Mark(DAMAGED, note))
                # A launch without the plugin must not load it either.
                if step is not None:
                    Catalog(folder, records).settle()
                if mirror:
                    mirror.synchronize()
        elif result == WHOLE and mark:
            note = f"as it was saved, but marked {mark.status}: {mark.reason}"
        rows.append({"path": str(path), "result": result, "note": note})
        if not as_json:
            print(printable(f"{path.resolve().name}  {result:<8} {note}"), flush=True)
    if as_json:
        print(json.dumps({"schema": SCHEMA, "checkpoints": rows}, indent=2))
    return int(any(row["result"] != WHOLE for row in rows))


def _verify(path: Path, files: Path) -> tuple[str, str]:
    """Returns a result and a note. `path` holds the record, and is also `files` outside object storage."""
    try:
        record = CheckpointRecord.read(path)
    except UnreadableError as error:
        return UNKNOWN, str(error)
    result, note = _compare(path, files, record)
    if result == DAMAGED:
        # The first reading may have been wrong, and not the files.
        result, note = _compare(path, files, record)
    if result == DAMAGED and is_rewritten(path):
        return UNKNOWN, f"{note}, but its files are newer: a job without --sdc may have saved it again"
    return result, note


def _compare(path: Path, files: Path, record: CheckpointRecord) -> tuple[str, str]:
    if damage := wrong_files(path, record):
        return DAMAGED, damage
    if not (saved := record.saved_contents()):
        return UNKNOWN, "its files have their sizes; only a job that loads it can compare its values"
    try:
        from tqdm import tqdm
    except ImportError:
        raise SDCError('--verify needs tqdm: pip install ".[verify]"') from None
    from megatron_sdc.core.checkpoint_contents import BrokenFileError, read_contents

    # In a log file, a line every half minute is enough.
    pace = 0.1 if sys.stderr.isatty() else 30
    size = sum(record.files.values())
    name = printable(path.resolve().name)
    try:
        with tqdm(desc=name, total=size, unit="B", unit_scale=True, leave=False, mininterval=pace) as bar:
            found = read_contents(files, record.key, on_read=bar.update)
    except BrokenFileError as error:
        return DAMAGED, str(error)
    except UnreadableError as error:
        return UNKNOWN, str(error)
    if found.items != saved.items:
        return UNKNOWN, f"its record covers {saved.items} items, and its files hold {found.items}"
    if found != saved:
        return DAMAGED, "the values in its files do not match its record"
    return WHOLE, f"all {found.items} items are as they were saved"
