"""Strikes and quarantines across real jobs."""

from dataclasses import replace

import pytest

from helpers.jobs import PLAIN, protect
from megatron_sdc.formats.device_ledger import DeviceLedger, Entry, add_entry

pytestmark = pytest.mark.slow

STRIKE = Entry(
    kind="strike", device="GPU-1", node="node1", training="/run", step=5, last_pass=4, reason="wrong once"
)
QUARANTINE = replace(STRIKE, kind="quarantine", reason="layer_audit: It was outvoted.")


def held(folder):
    return [(filed.entry.kind, filed.entry.device, filed.entry.node) for filed in DeviceLedger(folder).filed]


@pytest.mark.also_on_gpu
def test_strikes_add_up_across_restarts(train, tmp_path):
    flags = f"{PLAIN} {protect()} --save saved --load saved --save-interval 2 --sdc-dir sdc"
    for steps in ((10, 11, 12), (13, 14), (15, 16, 17)):
        faults = [f"rank=1,step={step},pattern=nan" for step in steps]
        job = train(flags, steps=steps[-1] + steps[-1] % 2, faults=faults)
        assert job.first_strikes == [(1, step) for step in steps]
    assert [outcome[1:3] for outcome in job.outcomes] == [("transient", [1])] * 7 + [("hardware", [1])]
    assert "has had 8 faults (5 in earlier jobs)" in job.log
    # The last pass before the first strike was at step 9, and the strikes are a step apart.
    assert (job.verdict["suspect_from"], job.verdict["resume_from"]) == (6, 4)
    assert [row[0] for row in held(tmp_path / "sdc" / "ledger")] == ["strike"] * 8 + ["quarantine"]


def test_strikes_from_another_training_count_but_not_its_steps(train, tmp_path):
    for _ in range(7):
        add_entry(tmp_path / "shared", replace(STRIKE, device="GPU-2", step=3))
    flags = f"{PLAIN} {protect()} --sdc-ledger shared"
    job = train(flags, faults=["rank=2,step=5,pattern=nan"], quirks="gpus_have_uuids")
    assert job.outcomes == [(5, "hardware", [2], "stop")]
    assert "far more than the others" in job.log
    assert job.verdict["suspect_from"] == 4


@pytest.mark.parametrize("policy", ["warn", "stop"])
def test_a_bad_gpu_under_a_new_host_name_is_flagged_at_start_up(train, tmp_path, policy):
    ledger = tmp_path / "our ledger"
    add_entry(ledger, replace(QUARANTINE, node="old-name"))
    # A new GPU under an old name is not.
    add_entry(ledger, replace(QUARANTINE, device="GPU-99", node="node0"))
    flags = [*f"{PLAIN} {protect()} --sdc-on-quarantined {policy}".split(), "--sdc-ledger", str(ledger)]
    job = train(flags, ranks=2, steps=1, quirks="gpus_have_uuids")
    assert "Rank 1 on node1 uses GPU-1, which is in quarantine (its node was called old-name then)" in job.log
    assert f"megatron-sdc ledger clear '{ledger}' GPU-1" in job.log
    assert DeviceLedger(ledger).quarantined_nodes() == ["node0", "node1"]
    if policy == "warn":
        job.assert_exit(0)
        assert (job.incidents, len(job.notices)) == ([], 1)
    else:
        job.assert_exit(86)
        assert job.outcomes == [(0, "hardware", [1], "stop")]
        assert (job.verdict["check"], job.verdict["nodes"]) == ("ledger", ["node1"])


def test_observe_mode_files_a_lasting_fault_once(train, tmp_path):
    fault = "rank=1,layer=all,phase=weight_grad,step=2,mode=permanent,pattern=scale:9"
    job = train(f"{PLAIN} {protect(layer=1)} --sdc-mode observe", steps=4, faults=[fault])
    assert len(job.incidents) == 3
    assert [row[0] for row in held(tmp_path / "sdc" / "ledger")] == ["strike", "quarantine"]


def test_a_ledger_that_cannot_be_used_is_refused_on_every_rank(train, tmp_path):
    (tmp_path / "file").touch()
    job = train("--sdc --sdc-ledger file", ranks=2)
    job.assert_exit(2)
    assert all("--sdc-ledger: cannot use" in log for log in job.logs)
