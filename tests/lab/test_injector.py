"""When the injector strikes, what its patterns do, and which specs it refuses."""

import re

import pytest
import torch

from helpers.jobs import PLAIN, launch
from megatron_sdc import SDCError
from megatron_sdc.lab.faults.injector import Site
from megatron_sdc.lab.faults.spec import parse_fault


def struck(spec, tensor):
    site = Site(parse_fault(f"rank=0,{spec}"), "here")
    site.begin_step(1)
    site.visit(tensor)
    return tensor


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("bits:0x8000", [[1, -2, 3], [4, 5, 6]]),
        ("bits:1", [[1, 2.015625, 3], [4, 5, 6]]),
        ("scale:1000", [[1, 2000, 3], [4, 5, 6]]),
        ("nan", [[1, -99, 3], [4, 5, 6]]),
        ("column:2", [[1, 4, 3], [4, 10, 6]]),
        ("stride:2:0x8000", [[1, -2, 3], [-4, 5, -6]]),
        ("swap", [[1, 3, 2], [4, 5, 6]]),
        ("pair:128", [[1, 4, 1.5], [4, 5, 6]]),
    ],
)
def test_each_pattern_gives_its_values(pattern, expected):
    transposed = torch.tensor([[1, 4], [2, 5], [3, 6]], dtype=torch.bfloat16).t()
    assert struck(f"pattern={pattern},index=1", transposed).nan_to_num(-99).tolist() == expected


def test_the_largest_element_is_found_anew_in_each_call():
    site = Site(parse_fault("rank=0,mode=permanent,pattern=scale:-8,index=largest"), "here")
    site.begin_step(1)
    for tensor in (tensors := torch.tensor([[1.0, -3, 2], [5, 1, 2]])):
        site.visit(tensor)
    assert tensors.tolist() == [[1, 24, 2], [-40, 1, 2]]


@pytest.mark.parametrize("keys", ["phase=operator", "operator=mm"])
def test_an_operator_goes_with_its_phase(keys):
    with pytest.raises(SDCError, match="go together"):
        parse_fault(f"rank=0,pattern=nan,{keys}")


def test_noise_has_its_size_its_seed_and_its_own_generator():
    before = torch.get_rng_state()
    first, again, other = (struck(f"pattern=noise:0.1,seed={seed}", torch.ones(9999)) for seed in (1, 1, 2))
    assert first.std() == pytest.approx(0.1, rel=0.05)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def hits(spec, steps=4, calls=3):
    site = Site(parse_fault(f"rank=0,pattern=nan,{spec}"), "here")
    found = []
    for step in range(1, steps + 1):
        site.begin_step(step)
        for call in range(1, calls + 1):
            site.visit(value := torch.ones(1))
            if value.isnan():
                found.append((step, call))
    return found


def test_when_faults_strike():
    assert hits("step=2,call=3") == [(2, 3)]
    assert hits("step=4,mode=permanent") == [(4, 1), (4, 2), (4, 3)]
    assert len(hits("mode=intermittent,rate=0.1", steps=1000)) == pytest.approx(300, abs=50)


def test_a_stuck_weight_does_not_heal_itself():
    site = Site(parse_fault("rank=0,phase=weight,mode=permanent,pattern=bits:0x80"), "w")
    weight = torch.ones(1).char()
    site.begin_step(1)
    for _ in range(2):
        site.visit(weight)
        assert weight.item() == -127


def test_a_fault_that_changes_nothing_is_not_a_strike(capsys):
    struck("pattern=scale:1000", torch.zeros(4))
    assert capsys.readouterr().out == ""


def test_spaces_and_a_trailing_comma_are_fine():
    fault = parse_fault(" rank = 3, layer=all , step=010, pattern = stride : 32 : 0XFF,")
    assert (fault.rank, fault.layer, fault.step) == (3, None, 10)
    assert (fault.pattern.stride, fault.pattern.bits) == (32, 255)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("", "rank is missing"),
        ("rank=1", "pattern is missing"),
        ("rank=1,nan", "'nan' is not KEY=VALUE"),
        ("rank=-1,pattern=nan", "rank: '-1' is not a whole number"),
        ("rank=1,rank=2,pattern=nan", "rank is given twice"),
        ("rank=1,step=0,pattern=nan", "step: '0' is not a whole number from 1"),
        ("rank=1,phase=backward,pattern=nan", "phase: 'backward' is unknown"),
        ("rank=1,pattern=scale", "write it as scale:FACTOR"),
        ("rank=1,pattern=scale:big", "'big' is not a number"),
        ("rank=1,pattern=scale:1", "would change nothing"),
        ("rank=1,pattern=bits:0", "'0' is not a whole number from 1"),
        ("rank=1,pattern=nan,rate=0.5", "rate and mode=intermittent go together"),
        ("rank=1,pattern=nan,mode=intermittent,rate=10", "rate: 10 is not above 0 and at most 1"),
        ("rank=1,pattern=nan,mode=permanent,call=2", "call goes only with mode=once"),
        ("rank=1,pattern=nan,phase=transfer", "phase=transfer damages bytes"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(spec, cause):
    with pytest.raises(SDCError, match=re.escape(cause)):
        parse_fault(spec)


@pytest.mark.parametrize("phase", ["forward", "input_grad", "weight_grad", "weight"])
def test_each_phase_corrupts_an_unprotected_run_from_its_step(tmp_path, clean, phase):
    faults = [f"rank=0,module=self_attention.linear_proj,phase={phase},step=2,pattern=column:50"]
    job = launch(tmp_path, PLAIN, steps=2, ranks=1, faults=[*faults, "rank=0,step=9,pattern=nan"])
    job.assert_exit(0)
    expected = clean(PLAIN, ranks=1).history
    assert job.history[1] == expected[1]
    assert job.history[2][0]["optimizer"] != expected[2][0]["optimizer"]
    assert job.history[2][0]["rng"] == expected[2][0]["rng"]
    assert (job.history[2][0]["loss"] == expected[2][0]["loss"]) == phase.endswith("grad")
    assert job.log.count("NEVER STRUCK") == 1
