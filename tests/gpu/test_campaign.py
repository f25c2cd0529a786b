"""The short campaign, on GPUs."""

from helpers.campaigns import SHORT, campaign, of, write
from helpers.outside import require


def test_clean_runs_equal_their_twins_and_a_permanent_nan_is_named(tmp_path):
    require("tqdm")
    text = SHORT.read_text().replace('precisions = ["fp16", "bf16", "fp8"]', 'device = "cuda"')
    done = campaign(write(tmp_path, text), tmp_path / "out")
    assert [run.corrupted_steps_kept for run in done.runs if run.role == "clean"] == [0] * 5
    assert [run.ranks_named for run in of(done, "nan", "defaults", ["bf16"])] == [[2]]
