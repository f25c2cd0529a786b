"""`megatron-sdc unpack`: copies out the launch scripts, the patch and the examples, with no checkout."""

import argparse
import io
import zipfile
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.io import write_atomically

FOLDERS = ("deploy", "examples", "launch_scripts", "patches", "studies")
ARCHIVE = "launch_scripts/megatron-sdc.pyz"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="it is made if it does not exist")


def main(options: argparse.Namespace) -> int:
    package = Path(__file__).parents[1]
    source = package / "shipped" if (package / "shipped").is_dir() else package.parent
    files = [path for folder in FOLDERS for path in sorted((source / folder).iterdir()) if path.is_file()]
    try:
        copies = {options.dir / path.relative_to(source): (path.read_bytes(), path.stat()) for path in files}
        copies[options.dir / ARCHIVE] = _as_one_file(package), (package / "cli.py").stat()
        for copy, (content, _) in copies.items():
            if copy.exists() and copy.read_bytes() != content:
                raise SDCError(
                    f"{str(copy)!r} differs from ours, so nothing was written; choose another folder"
                )
        for copy, (content, status) in copies.items():
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(copy, content)
                copy.chmod(status.st_mode)
    except OSError as error:
        raise SDCError(f"cannot write to {str(options.dir)!r}: {error.strerror}") from error
    print(f"{options.dir} has {', '.join(FOLDERS)}")
    return 0


def _as_one_file(package: Path) -> bytes:
    """Returns an archive that Python can run, with which a host needs no install for the supervisor."""
    modules = {path.relative_to(package.parent): path.read_bytes() for path in sorted(package.rglob("*.py"))}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, code in (modules | {Path("__main__.py"): (package / "__main__.py").read_bytes()}).items():
            # With no date, the same release always gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name.as_posix()), code, zipfile.ZIP_DEFLATED)
    return content.getvalue()
