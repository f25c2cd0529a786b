"""FP8 jobs stop on a verdict and resume, on the real Transformer Engine."""

import pytest

from helpers import jobs
from helpers.launch_scripts import Shell
from helpers.layouts import DELAYED

pytestmark = pytest.mark.slow

SWITCH = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"
BAD_DEVICE = "rank=1,layer=1,phase=forward,step=3,mode=permanent,pattern=scale:3"
SMALL = {"NUM_LAYERS": "2", "HIDDEN_SIZE": "64", "NUM_ATTENTION_HEADS": "4", "SEQ_LENGTH": "32"}
SMALL |= {"MICRO_BATCH_SIZE": "2", "GLOBAL_BATCH_SIZE": "12", "TRAIN_ITERS": "30", "SAVE_INTERVAL": "2"}
NO_DATA = "--mock-data --tokenizer-type NullTokenizer --vocab-size 255 --num-workers 0 --eval-iters 0"


def run_script(folder, steps, *, fault=None, variables=None, with_plugin=True, **settings):
    """Trains with the flags that the FP8 script gives Megatron. Each launch has a ledger of its own."""
    folder.mkdir(exist_ok=True)
    more = [*NO_DATA.split(), "--exit-interval", str(steps), "--sdc-layer-audit-interval", "1"]
    more += ["--sdc-microbatch-audit-interval", "1", *(["--sdc-inject", fault] if fault else [])]
    shell = Shell(folder)
    ledger = f"ledger-{len(list(folder.glob('ledger-*')))}"
    assert (
        shell.run("gpt_fp8.sbatch", *more, CHECKPOINT_DIR=".", SDC_LEDGER=ledger, **SMALL, **settings)[0] == 0
    )
    words = shell.calls[-1][shell.calls[-1].index("pretrain_gpt.py") + 1 :]
    if not with_plugin:
        ours = [n for n, word in enumerate(words) if word.startswith("--sdc")]
        ours += [n + 1 for n in ours if n + 1 < len(words) and not words[n + 1].startswith("--")]
        words = [word for n, word in enumerate(words) if n not in ours] + ["--deterministic-mode"]
    return jobs.launch(folder, words, only_flags=True, variables=variables, with_plugin=with_plugin)


def warns(job):
    return "could not resume after a stop" in job.log


def files_of(folder):
    """Returns all that a load looks at: the checkpoints, their marks and the tracker."""
    paths = [*folder.glob("iter_*/**/*"), *folder.glob("latest_*"), *folder.glob("sdc*.json")]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def test_the_shipped_script_resumes_after_a_verdict(tmp_path):
    job = run_script(tmp_path / "run", 4, fault=BAD_DEVICE)
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    resumed = run_script(tmp_path / "run", 4)
    assert "the checkpoint of step 1 matches its record" in resumed.log
    assert not (warns(job) or warns(resumed))
    resumed.assert_same_as(run_script(tmp_path / "clean", 4, with_plugin=False), 4)


def test_a_run_with_delayed_scaling_needs_the_users_switch(tmp_path):
    folder = tmp_path / "run"
    job = run_script(folder, 4, fault=BAD_DEVICE, FP8_RECIPE="delayed")
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    assert warns(job) and SWITCH in job.notices[0]
    # As if an earlier script had started it.
    (folder / "sdc" / "fp8_recipe").unlink()
    saved = files_of(folder)

    for recipe in ("tensorwise", "delayed"):
        run_script(folder, 4, FP8_RECIPE=recipe).assert_refused(f"To resume, set {SWITCH}=1")
    assert files_of(folder) == saved
    (folder / "sdc" / "fp8_recipe").unlink()

    resumed = run_script(folder, 4, variables={SWITCH: "1"})
    assert "the checkpoint of step 1 matches its record" in resumed.log and not warns(resumed)
    resumed.assert_same_as(run_script(tmp_path / "clean", 4, with_plugin=False, FP8_RECIPE="delayed"), 4)

    # The switch is needed for one launch only, if that goes over to current scaling.
    run_script(folder, 6, variables={SWITCH: "1"}, FP8_RECIPE="tensorwise").assert_exit(0)
    moved = run_script(folder, 7)
    moved.assert_exit(0)
    assert list(moved.history) == [7] and not warns(moved)
    assert len(moved.incidents) == 1


@pytest.mark.parametrize(
    "recipe",
    [DELAYED, *(f"--fp8-format e4m3 --fp8-recipe {name}" for name in ("tensorwise", "blockwise", "mxfp8"))],
    ids=["delayed", "current", "block", "mxfp8"],
)
def test_fp8_parameters_are_saved_verified_and_resumed(tmp_path, recipe):
    flags = f"{jobs.SHARDED} --fp8-param-gather {recipe} --save saved --load saved --save-interval 2"

    def stop_and_resume(name, more, **options):
        options |= {"ranks": 2, "variables": {SWITCH: "1"}}
        first = jobs.launch(tmp_path / name, f"{flags} {more}", steps=2, **options)
        first.assert_exit(0)
        return first.history, jobs.launch(tmp_path / name, f"{flags} {more}", steps=4, **options)

    history, resumed = stop_and_resume("checked", f"{jobs.EVERYTHING} --sdc-dir sdc")
    clean_history, clean = stop_and_resume("clean", "", with_plugin=False)
    assert history == clean_history
    assert "the checkpoint of step 2 matches its record" in resumed.log
    assert (list(resumed.history), resumed.incidents, resumed.notices) == ([3, 4], [], [])
    resumed.assert_same_as(clean, 4)
