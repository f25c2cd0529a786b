"""A job that fits its devices and its nodes without the checks also fits with them."""

import json

import pytest

from helpers import SCRIPTS
from helpers.jobs import EVERYTHING, PLAIN, SHARDED, launch, protect
from helpers.layouts import PP2, TP2

pytestmark = pytest.mark.slow


def run(folder, flags, machine, variables=None, **options):
    """Returns a job on such a machine, and each rank's notes."""
    variables = {"MACHINE": machine} | (variables or {})
    job = launch(folder, flags, script=SCRIPTS / "memory_train.py", variables=variables, **options)
    job.assert_exit(0)
    return job, [json.loads((folder / f"notes-{rank}.json").read_text()) for rank in range(len(job.logs))]


@pytest.mark.parametrize(
    ("layout", "ranks", "transfers"), [("", 5, 8), (f"{TP2} {PP2}", 8, 6)], ids=["DP5", "TP2 x PP2 x DP2"]
)
@pytest.mark.thorough("TP2 x PP2 x DP2")
def test_no_incident_and_no_later_audit_opens_a_connection(tmp_path, layout, ranks, transfers):
    faults = ["rank=1,layer=all,step=2,pattern=scale:1000", "rank=0,phase=weight,step=3,pattern=swap"]
    # With two replicas, no vote could repair a weight.
    faults = faults if ranks == 5 else faults[:1]
    flags = f"{SHARDED} {layout} --global-batch-size {20 if ranks == 5 else 8} {EVERYTHING}"
    job, notes = run(tmp_path, flags, "links", ranks=ranks, steps=4, faults=faults)
    expected = [(2, "transient", [1], "recompute"), (3, "transient", [0], "repair")]
    assert job.outcomes == expected[: len(faults)]
    for own in notes:
        assert {link: own["first"][link] for link in own["ours"] if own["first"][link]} == {}
        used = [steps for link, steps in own["ours"].items() if link.startswith(("isend", "irecv"))]
        assert len(used) == transfers
        # The first step goes to two peers. The attribution needs the third, and the way back.
        assert len([steps for steps in used if 2 in steps and 1 not in steps]) >= (4 if ranks == 5 else 0)
        assert [step for step in dict.fromkeys(own["emptied"]) if step] == [2, 3][: len(faults)]


def test_a_replay_that_had_room_only_before_the_moments_existed_is_not_tried_again(tmp_path):
    # A large vocabulary makes the replay's scratch gradients the peak.
    flags = f"{SHARDED} {TP2} {PP2} --global-batch-size 2 {protect(microbatch=2)} --sdc-snapshot off"
    flags += " --sdc-checks microbatch_audit --vocab-size 8192"
    roomy, notes = run(tmp_path / "roomy", flags, "device_memory=,,,", ranks=4, steps=4)
    assert (roomy.notices, roomy.checks["microbatch_audit"]) == ([], 3)

    # Only one rank of a tensor-parallel group would fail, and the other would wait for it.
    tight, notes = run(
        tmp_path / "tight", flags, f"device_memory=,,,{notes[3]['peak'] - 1}", ranks=4, steps=4
    )
    assert ["microbatch_audit misses this step (rank 3: a replay needs" in n for n in tight.notices] == [
        True
    ] * 2
    assert ("refused" in notes[3], tight.checks["microbatch_audit"]) == (False, 1)
    tight.assert_same_as(roomy, 4)


@pytest.mark.parametrize(
    ("where", "quirks", "notice"),
    [
        ("forward,1", "", "misses this step"),
        ("backward,1", "collective_in_loss", "misses this step"),
        ("forward,0,1,2", "collective_in_loss", "is switched off"),
    ],
    ids=["no collective", "after the loss's collective", "on all replicas before it"],
)
def test_a_later_replay_that_runs_out_of_memory_costs_only_the_audit(tmp_path, clean, where, quirks, notice):
    flags = f"{SHARDED} {protect(microbatch=1)} --sdc-microbatches first"
    job, notes = run(tmp_path, flags, f"replay_fails={where}", steps=4, quirks=quirks)
    assert (notes[1]["refused"], [notice in text for text in job.notices]) == (1, [True])
    job.assert_same_as(clean(SHARDED), 4)


@pytest.mark.parametrize("machine", ["host_memory={}", "host_refuses"], ids=["no room", "refused"])
def test_observe_mode_goes_without_replays_if_a_node_has_no_room_for_the_gradients(tmp_path, machine):
    options = {"steps": 3, "faults": ["rank=0,step=2,call=2,pattern=scale:1000"]}
    flags = f"{PLAIN} {protect(microbatch=1)} --sdc-mode observe"
    roomy, _ = run(tmp_path / "roomy", flags, "host_memory=700000", **options)
    assert roomy.outcomes == [(2, "transient", [0], "none")]

    # That much is enough for one rank, but not for three on one node.
    shared = {"SLURMD_NODENAME": "node"} if machine != "host_refuses" else {}
    job, _ = run(tmp_path / "tight", flags, machine.format(700000), shared, **options)
    assert job.outcomes == [(2, "inconclusive", [], "none")]
    assert "has no room in host memory" in job.log
    job.assert_same_as(roomy, 3)
