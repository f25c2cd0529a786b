"""The `megatron-sdc` command itself: its mistakes, `run` and `unpack`."""

import shutil
import sys

import pytest

from helpers.jobs import SCRIPT
from helpers.processes import run_command
from megatron_sdc import cli


def test_cpu_mode_is_off_unless_asked_for(tmp_path):
    script = tmp_path / "probe.py"
    script.write_text(
        "import sys, torch\n"
        "print('redirected:', hasattr(torch.zeros, '__wrapped__'), torch.zeros(1).type(), sys.argv[1:])\n"
    )
    code, output = run_command([sys.executable, "-m", "megatron_sdc", "run", script, "--cpu", "a b"])
    assert code == 0
    assert "redirected: False torch.FloatTensor ['--cpu', 'a b']" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: COMMAND"),
        (["run"], "run needs a script"),
        (["run", "--cpu", "missing.py"], "there is no script at 'missing.py'"),
        (["patch", "aply", SCRIPT], "invalid choice: 'aply'"),
        (["demo", "--dir", "/proc/nowhere"], "--dir: cannot write to '/proc/nowhere'"),
    ],
)
def test_a_bad_command_is_refused_with_its_cause(arguments, cause):
    code, output = run_command([sys.executable, "-m", "megatron_sdc", *arguments])
    assert code == 2
    (line,) = output.splitlines()
    assert cause in line


def test_unpack_overwrites_nothing(tmp_path, capsys):
    assert cli.main(["unpack", str(tmp_path)]) == cli.main(["unpack", str(tmp_path)]) == 0
    (changed := tmp_path / "launch_scripts" / "core.sh").write_text("mine")
    shutil.rmtree(tmp_path / "deploy")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["unpack", str(tmp_path)])
    assert "core.sh' differs" in capsys.readouterr().err
    assert changed.read_text() == "mine"
    assert not (tmp_path / "deploy").exists()
