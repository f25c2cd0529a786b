"""A supervisor's restart repeats the command, and still goes on from the job's own checkpoint."""

import pytest

from helpers.checkpoints import saving
from helpers.jobs import SHARDED, launch, protect

pytestmark = pytest.mark.slow

FLAGS = f"{SHARDED} {protect()} {saving(2)}"


def submitted(name):
    return {"ranks": 2, "variables": {"MEGATRON_SDC_SUBMISSION": name}}


@pytest.mark.parametrize(
    "options", ["--no-load-optim --no-load-rng", "--finetune", "--ckpt-step 2", "--override-ckpt-iteration 1"]
)
@pytest.mark.thorough("--no-load-optim --no-load-rng", "--override-ckpt-iteration 1")
def test_options_for_the_start_hold_only_until_the_job_has_saved(tmp_path, options):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    for folder in (unbroken, broken):
        folder.mkdir()
        launch(folder, f"{FLAGS} --exit-interval 2", **submitted("earlier")).assert_exit(0)
    whole = launch(unbroken, f"{FLAGS} {options}", **submitted("this"))
    assert "its restart ignores" not in whole.log
    launch(broken, f"{FLAGS} {options} --exit-interval 4", **submitted("this")).assert_exit(0)
    restart = launch(broken, f"{FLAGS} {options}", **submitted("this"))
    assert "this job has saved step 4, so its restart ignores" in restart.log
    assert restart.history == {step: whole.history[step] for step in (5, 6)}


def test_what_the_job_does_not_save_is_still_not_loaded(train):
    flags = f"{FLAGS} --no-save-optim --no-load-optim --no-load-rng"
    train(f"{flags} --exit-interval 4", **submitted("this")).assert_exit(0)
    restart = train(flags, **submitted("this"))
    restart.assert_exit(0)
    assert "so its restart ignores the given load_rng\n" in restart.log


def test_a_rescue_holds_all_and_is_loaded_in_full(train, clean):
    flags = f"{SHARDED} {protect(layer=1)} {saving(100)} --no-save-optim --no-load-optim"
    options = submitted("this") | {"ranks": 3}
    train(flags, faults=["rank=1,step=5,layer=all,mode=permanent,pattern=bits:1"], **options).assert_exit(86)
    restart = train(flags, **options)
    assert min(restart.history) > 1
    assert [r["weights"] for r in restart.history[6]] == [r["weights"] for r in clean(SHARDED).history[6]]


def test_an_option_that_is_new_since_the_save_holds(train):
    train(f"{FLAGS} --exit-interval 4", **submitted("this")).assert_exit(0)
    assert min(train(f"{FLAGS} --ckpt-step 2", **submitted("this")).history) == 3
