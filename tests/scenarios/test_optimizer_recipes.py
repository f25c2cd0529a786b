"""FP8 weights, the precision-aware optimizer and Muon get full protection."""

import pytest

from helpers.jobs import SHARDED
from helpers.layouts import DELAYED, PRECISIONS
from helpers.protection import assert_names_and_rescues, assert_repairs

pytestmark = pytest.mark.slow

UNOVERLAPPED = "--bf16 --use-distributed-optimizer"
AWARE = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
MUON = "--optimizer muon --muon-extra-scale-factor 0.2 --qk-clip --qk-clip-threshold 0.02"
RECIPES = {
    "FP8 weights": f"{SHARDED} {PRECISIONS['FP8 current']} --fp8-param-gather",
    "delayed FP8 weights": f"{UNOVERLAPPED} {DELAYED} --fp8-param-gather",
    "MXFP8 weights, precision-aware": (
        f"{SHARDED} {PRECISIONS['MXFP8']} --fp8-param-gather --reuse-grad-buf-for-mxfp8-param-ag {AWARE}"
    ),
    "precision-aware": f"{SHARDED} {AWARE} --grad-reduce-in-bf16 --main-grads-dtype bf16",
    "Muon": f"--bf16 {MUON}",
    "layer-wise Muon": f"{SHARDED} {MUON}",
    "compact layer-wise Muon": f"{UNOVERLAPPED} {MUON} --layer-wise-param-layout compact",
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_nan_and_a_bad_update_are_repaired(train, clean, name):
    assert_repairs(train, clean, RECIPES[name], update="index=largest,pattern=scale:1000")


# The engine does not load a checkpoint of delayed scaling.
@pytest.mark.parametrize("name", [name for name in RECIPES if "delayed" not in name])
def test_a_lasting_low_bit_is_named_and_the_rescue_resumes(train, clean, name):
    assert_names_and_rescues(train, clean, RECIPES[name])
