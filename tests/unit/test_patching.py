"""`megatron-sdc patch`."""

import shutil
import subprocess

import pytest

from helpers import ROOT
from megatron_sdc import cli

PATCH = ROOT / "patches" / "pretrain_gpt.patch"
ORIGINAL = b'import os\n\nif __name__ == "__main__":\n\n    # Start.\n    main()\n'
PATCHED = ORIGINAL.replace(b'":\n', b'":\n    import megatron_sdc\n    megatron_sdc.install()\n')


def patch(action, path):
    return cli.main(["patch", action, str(path)])


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(lambda text: text, id="as-upstream"),
        pytest.param(lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"), id="windows"),
        pytest.param(lambda text: text.replace(b"    ", b"\t").replace(b'"', b"'"), id="tabs-and-quotes"),
        pytest.param(lambda text: b"# coding: latin-1\n# \xe9\n" + text.rstrip(), id="latin-1"),
    ],
)
def test_apply_check_and_revert_are_safe_to_repeat(tmp_path, saved):
    script = tmp_path / "pretrain_gpt.py"
    script.write_bytes(saved(ORIGINAL))
    for action, content, check in [("apply", PATCHED, 0)] * 2 + [("revert", ORIGINAL, 1)] * 2:
        assert patch(action, tmp_path) == 0
        assert script.read_bytes() == saved(content)
        assert patch("check", script) == check


def test_links_and_permissions_are_kept(tmp_path):
    script, link = tmp_path / "real script.py", tmp_path / "link.py"
    script.write_bytes(ORIGINAL)
    script.chmod(0o750)
    link.symlink_to(script)
    patch("apply", link)
    assert (link.is_symlink(), script.read_bytes(), script.stat().st_mode & 0o777) == (True, PATCHED, 0o750)


@pytest.mark.skipif(not shutil.which("patch"), reason="needs the patch program")
def test_the_patch_file_makes_the_same_change(tmp_path):
    (tmp_path / "pretrain_gpt.py").write_bytes(ORIGINAL)
    subprocess.run(["patch", "-p1", "-i", PATCH], cwd=tmp_path, check=True, timeout=60)
    assert (tmp_path / "pretrain_gpt.py").read_bytes() == PATCHED


@pytest.mark.parametrize(
    ("action", "content", "cause"),
    [
        ("apply", b"main()\n", "has 0 `if __name__"),
        ("apply", ORIGINAL * 2, "has 2 `if __name__"),
        ("apply", ORIGINAL.decode().encode("utf-16"), "save it as UTF-8"),
        ("revert", b"import megatron_sdc\nmegatron_sdc.install()\n", "remove that by hand"),
        ("check", None, "No such file"),
    ],
)
def test_a_script_that_does_not_fit_is_left_alone(tmp_path, capsys, action, content, cause):
    script = tmp_path / "pretrain_gpt.py"
    if content:
        script.write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        patch(action, script)
    assert cause in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content] * bool(content)
