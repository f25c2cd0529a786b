import re
import sys

from jobs import run_command


def test_demo_repairs_and_then_names(tmp_path):
    code, output = run_command([sys.executable, "-m", "megatron_sdc", "demo", "--dir", tmp_path / "a b"])
    assert code == 0, output
    clean, repaired, stopped = re.findall(r"final weights: sha256 (\w+)", output)
    assert clean == repaired != stopped
    assert re.findall(r"INCIDENT at step (\d+): (\w+)", output) == [("5", "transient"), ("8", "hardware")]
    assert len(list(tmp_path.glob("a b/*/permanent/verdict.json"))) == 1
