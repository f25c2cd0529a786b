"""`megatron-sdc unpack`: copies out the launch scripts, the patch and the examples, with no checkout."""

import argparse
import shutil
from pathlib import Path

from megatron_sdc.errors import SDCError

FOLDERS = ("deploy", "examples", "launch_scripts", "patches", "studies")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="it is made if it does not exist")


def main(options: argparse.Namespace) -> int:
    package = Path(__file__).parents[1]
    source = package / "shipped" if (package / "shipped").is_dir() else package.parent
    files = [path for folder in FOLDERS for path in sorted((source / folder).iterdir()) if path.is_file()]
    copies = {path: options.dir / path.relative_to(source) for path in files}
    try:
        for path, copy in copies.items():
            if copy.exists() and copy.read_bytes() != path.read_bytes():
                raise SDCError(
                    f"{str(copy)!r} differs from ours, so nothing was written; choose another folder"
                )
        for path, copy in copies.items():
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                Path(shutil.copy(path, copy.with_name(f".{copy.name}.part"))).replace(copy)
    except OSError as error:
        raise SDCError(f"cannot write to {str(options.dir)!r}: {error.strerror}") from error
    print(f"{options.dir} has {', '.join(FOLDERS)}")
    return 0
