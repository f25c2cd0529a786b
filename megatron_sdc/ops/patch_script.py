"""Adds the `install()` call to a training script, or takes it out, as patches/pretrain_gpt.patch does."""

import re
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.io import write_atomically

ADDED_LINES = (b"import megatron_sdc", b"megatron_sdc.install()")
MAX_SCRIPT_BYTES = 16 * 2**20

# This matches the `if __name__` line, and captures the indentation of the first statement under it.
_MAIN_LINE = re.compile(
    rb"""^if[ \t]+__name__[ \t]*==[ \t]*["']__main__["'][ \t]*:[ \t]*(?:#[^\r\n]*)?(?P<newline>\r?\n)"""
    rb"(?=(?:[ \t]*(?:#[^\r\n]*)?\r?\n)*(?P<indent>[ \t]+)[^\s#])",
    re.MULTILINE,
)
_INSTALL_CALL = re.compile(rb"^[ \t]*megatron_sdc\.install\(\)", re.MULTILINE)
_ADDED = re.compile(
    b"".join(rb"^[ \t]+" + re.escape(line) + rb"[ \t]*\r?\n" for line in ADDED_LINES), re.MULTILINE
)


class Script:
    """A training script. It is edited as bytes, so that its encoding and line ends stay as they are."""

    def __init__(self, path: Path) -> None:
        self.path = path / "pretrain_gpt.py" if path.is_dir() else path
        try:
            with self.path.open("rb") as file:
                self._source = file.read(MAX_SCRIPT_BYTES + 1)
        except OSError as error:
            raise SDCError(f"cannot read {self.path}: {error.strerror}") from error
        if len(self._source) > MAX_SCRIPT_BYTES:
            raise SDCError(f"{self.path} is over {MAX_SCRIPT_BYTES >> 20} MiB, too large for a script")
        if b"\0" in self._source:
            raise SDCError(f"{self.path} is binary or UTF-16, which Python cannot run; save it as UTF-8")

    def is_patched(self) -> bool:
        return bool(_INSTALL_CALL.search(self._source))

    def apply(self) -> bool:
        """Adds the call, and returns whether that changed the file."""
        if self.is_patched():
            return False
        main_lines = list(_MAIN_LINE.finditer(self._source))
        if len(main_lines) != 1:
            raise SDCError(
                f'{self.path} has {len(main_lines)} `if __name__ == "__main__":` blocks, not one; '
                "call megatron_sdc.install() yourself, or start it with `megatron-sdc run`"
            )
        main_line = main_lines[0]
        added = b"".join(main_line["indent"] + line + main_line["newline"] for line in ADDED_LINES)
        self._write(self._source[: main_line.end()] + added + self._source[main_line.end() :])
        return True

    def revert(self) -> bool:
        """Removes the call, and returns whether that changed the file."""
        if not self.is_patched():
            return False
        reverted = _ADDED.sub(b"", self._source, count=1)
        if _INSTALL_CALL.search(reverted):
            raise SDCError(f"{self.path} calls megatron_sdc.install() in its own way; remove that by hand")
        self._write(reverted)
        return True

    def _write(self, source: bytes) -> None:
        try:
            write_atomically(self.path, source)
        except OSError as error:
            raise SDCError(f"cannot write {self.path}: {error.strerror}") from error
        self._source = source
