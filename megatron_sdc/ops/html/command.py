"""`megatron-sdc report DIR`."""

import argparse
import importlib.util
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.events import run_folder
from megatron_sdc.formats.io import printable, write_atomically
from megatron_sdc.lab.campaign.results import STUDY_FILE, is_campaign


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="a job's --sdc-dir, or a campaign's folder")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="where to write (default: DIR/report)")
    parser.add_argument(
        "--checkpoints", type=Path, metavar="FOLDER", help="the job's --save, if it does not hold --sdc-dir"
    )


def _run_folder(given: Path) -> Path:
    try:
        return run_folder(given)
    except SDCError as error:
        raise SDCError(f"{error}, or a campaign's folder, which holds {STUDY_FILE}") from None


def main(options: argparse.Namespace) -> int:
    if missing := [name for name in ("matplotlib", "jinja2") if not importlib.util.find_spec(name)]:
        raise SDCError(f'report needs {" and ".join(missing)}: in the project, pip install ".[report]"')
    from megatron_sdc.lab.campaign import page
    from megatron_sdc.ops.html import run_page

    try:
        if not is_campaign(options.dir):
            report = run_page.report(_run_folder(options.dir), options.checkpoints)
        elif options.checkpoints:
            raise SDCError(f"--checkpoints is for a training run, and {str(options.dir)!r} holds a campaign")
        else:
            report = page.report(options.dir)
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
