"""`megatron-sdc checkpoints DIR`."""

import json
from pathlib import Path

from megatron_sdc.checkpoints.catalog import Catalog, Checkpoint, Status
from megatron_sdc.checkpoints.records import SCHEMA
from megatron_sdc.errors import SDCError
from megatron_sdc.records import printable


def list_checkpoints(folder: Path, *, as_json: bool) -> int:
    """Returns the exit code: 1 if no checkpoint can be resumed from."""
    try:
        catalog = Catalog(folder)
        checkpoints = [catalog.checkpoint(step) for step in catalog.steps]
        chosen = catalog.newest_usable()
    except OSError as error:
        raise SDCError(f"cannot read {str(folder)!r}: {error.strerror}") from error
    if not checkpoints:
        raise SDCError(f"{str(folder)!r} holds no iter_* folder; give the folder of Megatron's --save")
    safe = max((c.step for c in checkpoints if c.status is Status.SAFE), default=None)
    if as_json:
        rows = [
            {"step": c.step, "status": c.status, "path": str(c.path), "note": _note(c)} for c in checkpoints
        ]
        summary = {"newest_safe": safe, "resume_from": chosen and chosen.step}
        print(json.dumps({"schema": SCHEMA, **summary, "checkpoints": rows}, indent=2))
        return int(chosen is None)
    print(f"{'step':>9}  {'status':<11} note")
    for checkpoint in checkpoints:
        print(f"{checkpoint.step:>9}  {checkpoint.status:<11} {printable(_note(checkpoint))}")
    print(f"\nnewest safe checkpoint: {'none' if safe is None else f'step {safe}'}")
    print(f"a restart resumes from: {f'step {chosen.step} ({chosen.status})' if chosen else 'none of them'}")
    return int(chosen is None)


def _note(checkpoint: Checkpoint) -> str:
    if checkpoint.reason or not checkpoint.record:
        return checkpoint.reason
    passes = ", ".join(f"{name} {step}" for name, step in checkpoint.record.last_passes.items() if step)
    return "a rescue; " * checkpoint.record.is_rescue + f"last passed: {passes or 'none'}"
