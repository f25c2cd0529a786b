"""The injector's profiles, shapes, bursts, signatures and log, on plain tensors."""

import json
import os
import re

import pytest
import torch

from helpers import ROOT
from helpers.faults import DTYPES, armed, struck
from megatron_sdc import SDCError
from megatron_sdc.lab.faults import strike_log
from megatron_sdc.lab.faults.formats import FORMATS
from megatron_sdc.lab.faults.patterns import bit_patterns
from megatron_sdc.lab.faults.spec import KEYS, parse_fault

DOC = (ROOT / "docs" / "experiments.md").read_text()


def hit(spec, *size):
    return struck(f"pattern=zero,{spec}", torch.ones(size))[0].eq(0).flatten().nonzero().flatten().tolist()


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize(
    ("pattern", "given", "expected"),
    [
        ("flip:sign", 1.5, -1.5),
        ("flip:any:-1", 1.5, -1.5),
        ("flip:exponent:0", 1.5, 0.75),
        ("flip:mantissa:-1", 1.5, 1),
        ("flip:mantissa:-2", 1.5, 1.75),
        ("stuck:sign:0:0", -2, 2),
        ("stuck:sign:0:0", 2, 2),
        ("stuck:exponent:0:1", 2, 4),
        ("stuck:exponent:0:1", 4, 4),
        ("zero", -3, 0),
        ("scale:2", 3, 6),
    ],
)
def test_one_pattern_means_the_same_in_every_format(name, pattern, given, expected):
    values, log = struck(f"pattern={pattern}", torch.tensor([float(given)]).to(DTYPES[name]))
    assert values.float().item() == expected
    changes = [] if given == expected else [(name, abs(expected - given))]
    assert [(r["format"], r["largest_change"]) for r in log] == changes


@pytest.mark.parametrize("name", DTYPES)
def test_seeds_reach_every_bit_of_a_field_and_no_other(name):
    mantissa = round(-torch.tensor(torch.finfo(DTYPES[name]).eps).log2().item())
    sign = torch.finfo(DTYPES[name]).bits - 1
    for field, bits in (("mantissa", range(mantissa)), ("exponent", range(mantissa, sign))):
        seen = set()
        for seed in range(60):
            values, (record,) = struck(
                f"pattern=multi:{field}:3,seed={seed}", torch.zeros(1).to(DTYPES[name])
            )
            assert bit_patterns(values).item() == sum(1 << bit for bit in record["bits"])
            assert (record["fields"], len(record["bits"])) == ([field], min(3, len(bits)))
            seen |= set(record["bits"])
        assert seen == set(bits)


def test_fp8_saturates_and_has_a_nan():
    assert struck("pattern=scale:1e9", torch.ones(1).to(DTYPES["e4m3"]))[0].float() == 448
    assert struck("pattern=nan", torch.ones(1).to(DTYPES["e5m2"]))[0].float().isnan()


def test_each_shape_strikes_its_elements():
    assert hit("shape=element,index=25", 4, 5) == [5]
    assert hit("shape=lane:8,index=11", 4, 5) == [3, 11, 19]
    assert hit("shape=tile:2x2,index=18", 2, 2, 5) == [12, 13, 17, 18]
    assert hit("shape=tile:3x3,index=19", 4, 5) == [18, 19]
    assert hit("shape=tile:2x3,index=7", 20) == list(range(6, 12))
    assert hit(f"shape=tile:{2**63}x{2**63}", 2, 2) == hit(f"shape=tile:{2**63}x{2**63}", 4) == [0, 1, 2, 3]
    assert hit(f"shape=lane:{2**63},index=2", 2, 2) == [2]


@pytest.mark.parametrize("shape", ["element", "lane:4", "tile:8x16"])
def test_density_is_a_share_of_the_eligible_elements(shape):
    eligible = hit(f"shape={shape},density=1", 32, 32)
    assert len(eligible) == {"element": 1024, "lane:4": 256, "tile:8x16": 128}[shape]
    for density, count in ((0.25, len(eligible) // 4), (1e-9, 1)):
        chosen = hit(f"shape={shape},density={density}", 32, 32)
        assert len(chosen) == count
        assert set(chosen) <= set(eligible)


@pytest.mark.parametrize(("pattern", "changed"), [("column:2", 4), ("stride:2:1", 8), ("noise:1", 16)])
def test_density_thins_the_patterns_that_have_a_shape_of_their_own(pattern, changed):
    assert struck(f"pattern={pattern},density=0.5", torch.ones(8, 4))[0].ne(1).sum() == changed


@pytest.mark.parametrize("mode", ["permanent", "intermittent,rate=0.5", "burst,length=1"])
def test_a_fault_keeps_its_place_and_its_bits(mode):
    def results(seed):
        (site,) = armed(f"pattern=multi:any:2,density=0.1,mode={mode},seed={seed}").sites
        tensors = [torch.zeros(8, 8) for _ in range(12)]
        for tensor in tensors:
            site.visit(tensor)
        assert site.strikes > 1
        return {bit_patterns(tensor).numpy().tobytes() for tensor in tensors} - {bytes(256)}

    state = torch.get_rng_state()
    assert len(results(1)) == 1
    assert results(1) == results(1) != results(2)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_fault_that_is_not_due_reads_no_value():
    (site,) = armed("pattern=zero,density=0.5,step=2").sites
    site.visit(torch.empty(8, device="meta"))
    assert site.strikes == 0


def burst_steps(spec, steps):
    injector = armed(f"pattern=zero,mode=burst,{spec}")
    for step in steps:
        injector.begin_step(step)
        injector.sites[0].visit(torch.ones(1))
    return [record["step"] for record in injector.strike_log()]


def test_a_burst_has_its_length_and_recurs_at_its_rate():
    assert burst_steps("step=3,length=2", range(1, 50)) == [3, 4]
    recurring = "step=3,length=4,rate=0.05"
    steps = burst_steps(recurring, range(1, 2001))
    assert steps[:4] == [3, 4, 5, 6]
    assert len(steps) / 2000 == pytest.approx(1 - 0.95**4, abs=0.04)
    assert all(step + 3 in steps for step in steps[:-4] if step - 1 not in steps)
    resumed = steps[50]
    assert burst_steps(recurring, range(resumed, 2001)) == steps[50:]
    assert burst_steps(recurring, [steps[-1], *range(1, 2001)])[1:] == steps


def test_the_log_says_what_changed(tmp_path):
    path = tmp_path / "new" / "injected-0.jsonl"
    injector = armed("pattern=bits:0x4001,shape=lane:2,index=1,mode=permanent", "pattern=nan", path=path)
    for values in ([9, 1, 9, 2], [9, 4]):
        for site in injector.sites:
            site.visit(torch.tensor(values, dtype=torch.bfloat16))
            written = [json.loads(line) for line in path.read_text().splitlines()]
            assert written == [{"schema": 1, **record} for record in injector.strike_log()]
    first, second = injector.strike_log()
    assert first == {
        "rank": 0,
        "step": 1,
        "place": "site 0",
        "format": "bf16",
        "strikes": 2,
        "changed": 3,
        "fields": ["exponent", "mantissa"],
        "bits": [0, 14],
        "largest_change": 4.0,
        "non_finite": 1,
        "example": {"index": 1, "before": "0x3f80", "after": "0x7f81"},
    }
    assert (second["largest_change"], second["non_finite"]) == (None, 1)


def test_a_long_log_keeps_its_ends_in_memory_and_everything_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(strike_log, "KEPT_AT_EACH_END", 2)
    (path := tmp_path / "log").write_text('{"cut short')
    injector = armed("pattern=zero,mode=permanent", path=path)
    for step in sorted([*range(1, 10)] * 2):
        injector.begin_step(step)
        injector.sites[0].visit(torch.ones(1))
    assert [record["step"] for record in injector.strike_log()] == [1, 2, 8, 9]
    torn, *lines = path.read_text().splitlines()
    assert torn == '{"cut short'
    assert [(r["step"], r["strikes"]) for r in map(json.loads, lines)] == [(s, 2) for s in range(1, 10)]


def test_a_log_that_cannot_be_written_stops_no_fault(tmp_path, capsys):
    (tmp_path / "file").touch()
    injector = armed("pattern=zero,mode=permanent", path=tmp_path / "file" / "log")
    for _ in range(2):
        injector.sites[0].visit(torch.ones(1))
    assert injector.strike_log()[0]["strikes"] == 2
    assert capsys.readouterr().out.count("cannot write") == 1


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("pattern=flip", "write it as flip:FIELD or flip:FIELD:N"),
        ("pattern=flip:exponant", "did you mean exponent?"),
        ("pattern=flip:exponent:8", "'8' is no bit of the field exponent"),
        ("pattern=multi:sign:2", "2 is too many bits"),
        ("pattern=stuck:any:1:2", "'2' is unknown"),
        ("pattern=file:only", "write it as file:PATH:NAME"),
        ("pattern=zero,shape=tile:4", "shape: write it as tile:ROWSxCOLUMNS"),
        ("pattern=zero,shape=lane", "shape: write it as lane:PERIOD"),
        ("pattern=zero,shape=lane:0", "shape: '0' is not a whole number from 1"),
        ("pattern=zero,density=2", "density: 2 is not above 0 and at most 1"),
        ("pattern=swap,density=0.5", "has no density"),
        ("pattern=column:2,shape=lane:2", "has a shape of its own"),
        ("pattern=zero,mode=burst", "length and mode=burst go together"),
        ("pattern=zero,length=2", "length and mode=burst go together"),
        ("pattern=zero,module=attention_scores,phase=weight", "has only the phases forward and input_grad"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(spec, cause):
    with pytest.raises(SDCError, match=re.escape(cause)):
        parse_fault(f"rank=0,{spec}")


def test_a_bit_that_a_format_lacks_is_named():
    pattern = parse_fault("rank=0,pattern=flip:mantissa:2").pattern
    assert pattern.unsupported_reason(FORMATS["e4m3"]) is None
    assert "the mantissa of e5m2 has no bit 2" in pattern.unsupported_reason(FORMATS["e5m2"])
    assert "bytes have no mantissa" in pattern.unsupported_reason(FORMATS["bytes"])


def test_the_docs_list_every_key():
    table = DOC.partition("### Keys")[2].partition("\n### ")[0]
    assert sorted(re.findall(r"^\| `(\w+)`", table, re.M)) == sorted(KEYS)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_documented_signatures(tmp_path, encoding, newline):
    path = tmp_path / "a: b.toml"
    path.write_text(re.search(r"```toml\n(.*?)```", DOC, re.S)[1], encoding, newline=newline)

    def record(spec, dtype=torch.bfloat16):
        return struck(f"pattern=file:{path}:{spec}", torch.ones(64, 64, dtype=dtype))[1][0]

    assert (record("bad_lane")["bits"], record("bad_lane")["changed"]) == ([14], 128)
    assert record("bad_lane", torch.float32)["bits"] == [30]
    assert record("bad_lane,shape=lane:64,density=0.5")["changed"] == 32
    assert "no mask for fp16" in parse_fault(
        f"rank=0,pattern=file:{path}:bad_lane"
    ).pattern.unsupported_reason(FORMATS["fp16"])
    drawn = [(r["fields"], r["changed"]) for r in (record(f"worn_unit,seed={seed}") for seed in range(100))]
    assert drawn.count((["mantissa"], 1)) == pytest.approx(75, abs=12)
    assert drawn.count((["mantissa"], 1)) + drawn.count((["exponent"], 64)) == 100


START = "schema = 1\n[signatures.a]\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "schema is missing"),
        ("schema = 2", "it has schema 2, and this release reads 1"),
        ("schema = 1", "no [signatures.NAME] table"),
        ("schema = 1\n[signature.a]", "unknown key 'signature'; did you mean signatures?"),
        ("schema = 1\nsignatures.a = []", "signatures.a: it must be a table"),
        ("schema = 1\nsignatures.b.field = 'any'", "no signature is called 'a'; choose from b"),
        ("schema = 1\nsignatures.a = [{field = 'any'}, {field = 3}]", "variant 2: field: '3' is unknown"),
        ("schema = ", "Invalid value"),
        pytest.param("a = " + "[" * 9999, "nested too deeply", id="deep"),
        pytest.param("#" * (2**20 + 1), "at most 1 MiB", id="large"),
        ("schema = 1".encode("utf-16"), "save it as UTF-8"),
        (START + "feild = 'any'", "signatures.a: unknown key 'feild'; did you mean field?"),
        (START + "shape = 'lane:2'", "give a field, masks or both"),
        (START + "field = 'any'\nbit = 1\ncount = 2", "a bit or a count, not both"),
        (START + "field = 'any'\nbit = 1.5", "bit: '1.5' is no bit"),
        (START + "field = 'any'\nweight = inf", "weight: inf is not above 0"),
        (START + "field = ['sign']", "field: it takes a single value"),
        (START + "masks.bf16 = 0x10000", "masks: bf16: 0x10000 does not fit in 16 bits"),
        (START + "masks.fp8 = 1", "masks: unknown key 'fp8'"),
    ],
)
def test_bad_signature_files(tmp_path, text, cause):
    (tmp_path / "s.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(SDCError, match=re.escape(cause)):
        parse_fault(f"rank=0,pattern=file:{tmp_path}/s.toml:a")


def test_a_signature_file_must_be_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("pipe", "not a regular file"), ("gone", "No such file")):
        with pytest.raises(SDCError, match=cause):
            parse_fault(f"rank=0,pattern=file:{tmp_path / name}:a")
