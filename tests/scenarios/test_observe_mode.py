"""`observe` mode reports what `protect` mode would do, and changes nothing."""

from helpers.jobs import ENGINE, EVERYTHING, PLAIN, SHARDED, launch, protect

UNPROTECTED = f"{SHARDED} {ENGINE} --deterministic-mode"
PERMANENT = "rank=2,layer=all,step=5,mode=permanent,pattern=scale:1000"
BLOW_UP = "phase=weight_grad,step=14,call=2,pattern=column:1e5"


def test_observe_reports_and_changes_nothing(train, clean, tmp_path):
    faults = ["rank=0,step=2,call=2,pattern=scale:1000", "rank=1,phase=weight,step=3,pattern=swap", PERMANENT]
    job = train(f"{SHARDED} {EVERYTHING} --sdc-mode observe", faults=faults)
    assert job.outcomes == [
        (2, "transient", [0], "none"),
        (3, "transient", [1], "none"),
        (5, "hardware", [2], "none"),
        (6, "hardware", [2], "none"),
    ]
    assert [incident["protect_action"] for incident in job.incidents] == [
        "recompute",
        "repair",
        "stop",
        "stop",
    ]
    assert job.log.count("INCIDENT") == 3
    assert not (tmp_path / "sdc" / "verdict.json").exists()

    # Unprotected, no replay runs before the first real microbatch.
    faults[0] = faults[0].replace("call=2", "call=1")
    unprotected = launch(tmp_path / "unprotected", UNPROTECTED, faults=faults)
    job.assert_same_as(unprotected, 6)
    assert unprotected.history[1] == clean(SHARDED).history[1]
    assert unprotected.history[2] != clean(SHARDED).history[2]


def test_observe_mode_names_the_rank_and_changes_nothing(train, tmp_path):
    faults = ["rank=0,phase=moment,step=5,pattern=bits:1", f"rank=1,{BLOW_UP}"]
    unprotected = launch(tmp_path / "unprotected", UNPROTECTED, steps=15, faults=faults).history
    job = train(f"{SHARDED} {protect()} --sdc-mode observe", steps=15, faults=faults)
    assert job.outcomes == [(5, "transient", [0], "none"), (14, "transient", [1], "none")]
    assert job.history == unprotected


def test_observing_lasting_damage_counts_it_once(train):
    job = train(f"{PLAIN} {EVERYTHING} --sdc-mode observe", steps=8, quirks="master_flipped")
    assert job.outcomes == [(3, "transient", [2], "none")]
    assert [notice["check"] for notice in job.events("notice")] == [
        "weights",
        "layer_audit",
        "microbatch_audit",
    ]
    assert job.checks["gradient"] == 8
