"""`megatron-sdc report DIR`: writes the report of a training run or a campaign."""

import argparse
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.events import run_folder
from megatron_sdc.formats.io import printable, write_atomically

if TYPE_CHECKING:
    from megatron_sdc.ops.html.output import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="a job's --sdc-dir, or a campaign's folder")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="where to write (default: DIR/report)")
    parser.add_argument(
        "--checkpoints", type=Path, metavar="FOLDER", help="the job's --save, if it does not hold --sdc-dir"
    )


def _make_report(given: Path, checkpoints: Path | None) -> "Report":
    # The pages need the optional packages that `main` has looked for.
    from megatron_sdc.lab.campaign import page, results
    from megatron_sdc.ops.html import run_page

    if results.is_campaign(given):
        if checkpoints:
            raise SDCError(f"--checkpoints is for a training run, and {str(given)!r} holds a campaign")
        return page.report(given)
    try:
        folder = run_folder(given)
    except SDCError as error:
        raise SDCError(f"{error}, or a campaign's folder, which holds {results.STUDY_FILE}") from None
    return run_page.report(folder, checkpoints)


def main(options: argparse.Namespace) -> int:
    if missing := [name for name in ("matplotlib", "jinja2") if not importlib.util.find_spec(name)]:
        raise SDCError(f'report needs {" and ".join(missing)}: in the project, pip install ".[report]"')
    try:
        report = _make_report(options.dir, options.checkpoints)
    except OSError as error:
        raise SDCError(f"cannot read {str(error.filename or options.dir)!r}: {error.strerror}") from error
    out = options.out or report.folder / "report"
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, content in report.files.items():
            write_atomically(out / name, content)
    except OSError as error:
        raise SDCError(f"cannot write to {str(out)!r}: {error.strerror}; give another --out") from error
    print("\n".join(map(printable, [*report.lines, *(f"wrote {out / name}" for name in report.files)])))
    return 0
