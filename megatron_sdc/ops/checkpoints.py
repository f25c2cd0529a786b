"""`megatron-sdc checkpoints DIR`: lists, verifies or unmarks checkpoints."""

import argparse
import json
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.checkpoints.catalog import Catalog, Checkpoint, Status, is_url
from megatron_sdc.formats.checkpoints.choice import (
    fallback_clause,
    local_checkpoint_clause,
    local_resume_step,
    resume_point,
)
from megatron_sdc.formats.checkpoints.records import SCHEMA
from megatron_sdc.formats.io import printable
from megatron_sdc.ops.verify import verify_checkpoints


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the folder of Megatron's --save")
    parser.add_argument("--json", action="store_true", help="for scripts")
    parser.add_argument("--sdc-dir", type=Path, metavar="DIR", help="the job's, if it is not sdc in DIR")
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--verify", action="store_true", help="read every value and compare it; DIR may be one checkpoint"
    )
    action.add_argument("--lift", type=int, metavar="STEP", help="take the mark off this checkpoint")


def main(options: argparse.Namespace) -> int:
    """Returns 1 if no checkpoint can be resumed from, or with `--verify` if any is not proved whole."""
    folder = options.dir
    records = options.sdc_dir or folder / "sdc"
    if is_url(folder) and not options.sdc_dir:
        raise SDCError("for checkpoints in object storage, give the job's --sdc-dir, which has their records")
    try:
        if options.verify:
            return verify_checkpoints(folder, options.sdc_dir, as_json=options.json)
        catalog = Catalog(folder, records)
        if not (catalog.steps or resume_point(catalog) or local_resume_step(catalog)):
            raise SDCError(f"{str(folder)!r} holds no iter_* folder; give the folder of Megatron's --save")
        if options.lift is not None:
            risk = _lift(catalog, options.lift)
            if not options.json:
                print(printable(risk), end="\n\n")
        return _list(Catalog(folder, records), as_json=options.json)
    except OSError as error:
        task = "read" if options.lift is None else "change"
        raise SDCError(f"cannot {task} {str(folder)!r}: {error.strerror}") from error


def _lift(catalog: Catalog, step: int) -> str:
    """Takes a checkpoint's mark off, and returns a warning about the risk."""
    if step not in catalog.steps or not (mark := catalog.marks.get(step)):
        marked = ", ".join(str(step) for step in catalog.steps if step in catalog.marks) or "none"
        raise SDCError(f"no checkpoint of step {step} has a mark; those that have one: {marked}")
    catalog.lift(step)
    return (
        f"Step {step} was {mark.status}: {mark.reason}. A restart may now resume from it, unless its weights "
        "or optimizer state differ from its record. Whatever else is wrong in it stays in the run for good, "
        "and no check will find it. It and all that is trained from it are listed as unverified."
    )


def _list(catalog: Catalog, *, as_json: bool) -> int:
    checkpoints = [catalog.checkpoint(step) for step in catalog.steps]
    chosen = resume_point(catalog)
    safe = max((c.step for c in checkpoints if c.status is Status.SAFE), default=None)
    if as_json:
        rows = [
            {"step": c.step, "status": c.status, "path": str(c.path), "note": _note(c)} for c in checkpoints
        ]
        summary: dict[str, object] = {"newest_safe": safe, "resume_from": chosen and chosen.step}
        if local_step := local_resume_step(catalog):
            summary["local_step"] = local_step
        if problem := catalog.non_persistent.problem:
            summary["non_persistent_problem"] = problem
        print(json.dumps({"schema": SCHEMA, **summary, "checkpoints": rows}, indent=2))
        return int(chosen is None)
    print(f"{'step':>9}  {'status':<11} note")
    for checkpoint in checkpoints:
        print(f"{checkpoint.step:>9}  {checkpoint.status:<11} {printable(_note(checkpoint))}")
    if trouble := catalog.trouble_with_latest():
        print(f"\n{trouble}")
    if problem := catalog.non_persistent.problem:
        print(f"\n{printable(problem)}, so a restart may find a newer non-persistent checkpoint.")
    print(f"\nnewest safe checkpoint: {'none' if safe is None else f'step {safe}'}")
    if chosen:
        kind = chosen.status if chosen.path.parent == catalog.folder else "non-persistent"
        print(f"a restart resumes from: step {chosen.step} ({kind}){local_checkpoint_clause(catalog)}")
    else:
        instead = fallback_clause(catalog) + local_checkpoint_clause(catalog)
        print(f"a restart resumes from: none of them; it {instead}")
    return int(chosen is None)


def _note(checkpoint: Checkpoint) -> str:
    if not (record := checkpoint.record):
        return checkpoint.reason
    notes = ["saved in a drill"] if record.is_drill else []
    if checkpoint.reason:
        notes.append(checkpoint.reason)
    else:
        if record.is_rescue:
            notes.append("a rescue")
        passes = ", ".join(f"{name} {step}" for name, step in record.last_passes.items() if step)
        notes.append(f"last passed: {passes or 'none'}")
    if record.origin:
        notes.append(record.origin)
    return "; ".join(notes)
