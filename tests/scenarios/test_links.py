"""Each link of a step, from the loader to the gather, has a check. docs/how-it-works.md lists them."""

import pytest

from helpers.jobs import EVERYTHING, LOCAL, PLAIN, SHARDED, protect
from helpers.layouts import EXPERT_BIAS, INTERLEAVED, MOE, PP2

pytestmark = pytest.mark.slow
quick = pytest.mark.quick

STRUCK = "the fault struck"
GATHERED_AT_ONCE = "--bf16 --use-distributed-optimizer"
FP16 = "--fp16 --initial-loss-scale 1024 --use-distributed-optimizer"
BIASED = f"{PLAIN} {MOE} {EXPERT_BIAS}"


def links(incident):
    return [(link["from"], link["to"]) for link in incident["links"]]


@pytest.mark.parametrize(
    ("stages", "quirk", "link"),
    [
        pytest.param(PP2, "activation_damaged_once", (1, 3), marks=quick),
        (INTERLEAVED, "gradient_damaged_once", (3, 1)),
    ],
    ids=["forward", "backward"],
)
def test_damage_between_stages_names_the_link_and_is_recomputed(train, clean, stages, quirk, link):
    flags = f"{SHARDED} {stages} --global-batch-size 8"
    job = train(f"{flags} {protect()}", ranks=4, steps=4, quirks=quirk)
    assert job.log.count(STRUCK) == 1
    assert job.outcomes == [(3, "transport", [], "recompute")]
    assert (job.incidents[0]["check"], links(job.incidents[0])) == ("pipeline", [link])
    job.assert_same_as(clean(flags, ranks=4, steps=4), 4)


def test_lasting_damage_between_stages_stops_and_blames_no_device(train):
    flags = f"{SHARDED} {PP2} --global-batch-size 8 {EVERYTHING}"
    job = train(flags, ranks=4, quirks="activations_always_damaged")
    assert (job.outcomes, links(job.verdict)) == ([(3, "transport", [], "stop")], [(1, 3)])
    job.assert_stopped_at(3)


@pytest.mark.parametrize(("megatron", "ranks"), [(GATHERED_AT_ONCE, 2), (SHARDED, 3)], ids=["two", "three"])
def test_damage_in_the_gather_is_not_held_against_the_receiver(train, megatron, ranks):
    job = train(f"{megatron} {protect(weights=1)}", ranks=ranks, quirks="rank_0_always_gathers_a_wrong_bit")
    assert [outcome[1:] for outcome in job.outcomes] == [("transport", [], "stop")]
    assert links(job.verdict) == [(1, 0)]


@pytest.mark.parametrize(
    ("megatron", "operator", "pattern"),
    [
        (PLAIN, "add_", "scale:1.5"),
        (f"{SHARDED} {LOCAL} --no-gradient-accumulation-fusion", "add_", "scale:1.5"),
        (PLAIN, "zero_", "stuck:exponent:-1:1"),
    ],
    ids=["accumulation", "overlapped", "zeroing"],
)
def test_a_fault_in_the_gradient_buffer_is_named(train, megatron, operator, pattern):
    flags, fault = f"{megatron} {protect(microbatch=1)}", "rank=1,phase=operator,step=2,mode=permanent"
    listing = train(flags, steps=2, faults=[f"{fault},operator=none,pattern=nan"]).log
    places = ("distributed_data_parallel.py", "param_and_grad_buffer.py")
    (place,) = (w for w in listing.split() if w.startswith(tuple(f"operator={operator}@{p}" for p in places)))
    job = train(flags, faults=[f"{fault},{place},index=largest,pattern={pattern}"])
    assert job.outcomes == [(2, "hardware", [1], "stop")]
    assert job.verdict["tensor"].endswith("#accumulated")


def test_a_fault_in_a_bias_gradient_is_named(train):
    fault = "rank=1,phase=operator,operator=sum,step=2,mode=permanent,index=largest,pattern=scale:-8"
    job = train(f"{PLAIN} {protect(layer=1)}", faults=[fault])
    assert job.outcomes == [(2, "hardware", [1], "stop")]
    assert job.verdict["tensor"].endswith("bias.grad#accumulated")


@pytest.mark.parametrize(
    ("quirk", "outcome", "tensor"),
    [
        pytest.param("own_norm_too_high_once", ("transient", [1]), "gradient norm", marks=quick),
        ("clip_flips_a_sign_once", ("transient", [1]), "clipped gradient"),
        ("norm_damaged_in_its_sum_once", ("transport", []), "gradient norm"),
    ],
)
def test_a_wrong_norm_or_clip_is_recomputed(train, clean, quirk, outcome, tensor):
    job = train(f"{SHARDED} {protect()}", quirks=quirk)
    assert job.outcomes == [(3, *outcome, "recompute")]
    assert (job.incidents[0]["check"], job.incidents[0]["tensor"]) == ("clip", tensor)
    job.assert_same_as(clean(SHARDED), 6)


@pytest.mark.parametrize(
    ("megatron", "quirk"), [(SHARDED, "own_norm_always_too_high"), (FP16, "unscale_always_wrong")]
)
def test_a_lasting_fault_in_the_unscale_or_the_norm_is_named(train, megatron, quirk):
    job = train(f"{megatron} {protect()}", quirks=quirk)
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    job.assert_stopped_at(3)


def test_a_script_may_clip_in_its_own_way(train, clean):
    job = train(f"{PLAIN} {protect()}", quirks="script_clips_each_value")
    assert job.incidents == []
    assert job.notices == [
        "clip is switched off: most ranks scale or clip their gradients in a way of their own."
    ]
    job.assert_same_as(clean(PLAIN, quirks="script_clips_each_value"), 6)


@pytest.mark.parametrize(("megatron", "ranks"), [pytest.param(SHARDED, 3, marks=quick), (PLAIN, 1)])
def test_a_wrong_cast_is_recomputed(train, clean, megatron, ranks):
    job = train(f"{megatron} {protect(weights=1)}", ranks=ranks, quirks="cast_wrong_once")
    assert job.outcomes == [(3, "transient", [ranks - 1], "recompute")]
    assert job.incidents[0]["check"] == "cast"
    job.assert_same_as(clean(megatron, ranks=ranks), 6)


@pytest.mark.parametrize(("layout", "ranks"), [("", 3), (PP2, 2)], ids=["replicas", "lone stage"])
def test_a_lasting_fault_in_the_cast_is_named(train, layout, ranks):
    job = train(f"{GATHERED_AT_ONCE} {layout} {protect(weights=1)}", ranks=ranks, quirks="cast_always_wrong")
    assert job.outcomes == [(3, "hardware", [ranks - 1], "stop")]


@pytest.mark.parametrize(
    ("ranks", "weights", "quirk"),
    [
        pytest.param(3, 0, "expert_bias_flipped", marks=quick),
        (2, 1, "expert_bias_flipped"),
        (1, 0, "expert_bias_flipped"),
        (3, 1, "expert_bias_updated_wrongly_once"),
    ],
)
def test_the_expert_bias_is_repaired(train, clean, ranks, weights, quirk):
    job = train(f"{BIASED} {protect(weights=weights)}", ranks=ranks, steps=4, quirks=quirk)
    (rank,) = (rank for rank, log in enumerate(job.logs) if STRUCK in log)
    assert job.outcomes == [(3, "transient", [rank], "repair")]
    assert job.incidents[0]["tensor"] == "decoder.layers.1.mlp.router.expert_bias"
    job.assert_same_as(clean(BIASED, ranks=ranks, steps=4), 4)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.thorough("2")
def test_megatrons_own_rerun_is_no_damage_to_the_expert_bias(train, clean, ranks):
    flags = f"{BIASED} --rerun-mode report_stats"
    job = train(f"{flags} {protect(layer=1, weights=1)}", ranks=ranks, steps=4)
    assert job.checks["layer_audit"] > 4, "Megatron has run no step twice"
    assert (job.incidents, job.notices) == ([], [])
    job.assert_same_as(clean(flags, ranks=ranks, steps=4), 4)


@pytest.mark.parametrize(
    ("quirk", "step"),
    [pytest.param("batch_gives_nan_in_one_reading", 3, marks=quick), ("batch_spikes_in_one_reading", 14)],
)
def test_a_batch_that_is_damaged_in_memory_is_read_again(train, clean, quirk, step):
    job = train(f"{SHARDED} {protect()}", steps=step + 1, quirks=quirk)
    assert job.log.count("sample changed") == 1
    assert job.outcomes == [(step, "transient", [1], "recompute")]
    assert list((job.folder / "sdc" / "ledger").iterdir()) == []
    job.assert_same_as(clean(SHARDED, steps=step + 1), step + 1)


def test_a_batch_that_is_damaged_in_its_upload_names_the_device(train):
    job = train(f"{PLAIN} {protect(microbatch=1)}", quirks="upload_always_wrong")
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    assert job.verdict["tensor"].startswith("embedding.")
