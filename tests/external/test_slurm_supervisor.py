"""The launch scripts and the supervisor on a real Slurm, with a stand-in for training."""

import json
import shlex
import shutil
import sys

import pytest

from helpers import outside
from helpers.scripts import stand_in
from helpers.slurm_cluster import running_cluster, wait_until
from helpers.slurm_jobs import LAUNCH_SCRIPTS, STAND_IN, Training, write_program
from megatron_sdc import cli

FINISH = {}
WITH_A_SPARE = {"SDC_SPARE_NODES": "1"}


def stop(verdict, *nodes, **fields):
    return {"verdict": {"verdict": verdict, "nodes": nodes, **fields}}


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def training(cluster, tmp_path):
    cluster.reset()
    return Training(cluster, tmp_path)


def test_a_spare_takes_over_from_the_rendezvous_host(training):
    training.follow(stop("hardware", "n1") | {"code": 0}, FINISH)
    scontrol = shutil.which("scontrol")
    # All nodes of this cluster are one host, so give each a host name of its own.
    renaming = f'{scontrol} "$@" | sed "s/NodeHostName=localhost/NodeHostName=host-$3/"'
    path = f"{write_program(training.folder / 'bin' / 'scontrol', renaming).parent}:/usr/bin:/bin"
    job = training.run("--nodes=4", code=0, PATH=path, **WITH_A_SPARE)
    assert (training.placements, job["Restarts"]) == (["n1 n2 n3", "n2 n3 n4"], "0")
    first, second = (launch["env"] for launch in training.launches)
    assert (first["PET_RDZV_ENDPOINT"], second["PET_RDZV_ENDPOINT"]) == ("host-n1:29500", "host-n4:29500")
    assert [*map(training.by_rank, training.launches)] == ["n1 n2 n3", "n4 n2 n3"]
    assert first["PET_NNODES"] == second["PET_NNODES"] == "3"
    assert first["MEGATRON_SDC_LAUNCH"] != second["MEGATRON_SDC_LAUNCH"]


def test_a_requeue_keeps_the_options_arguments_environment_and_log(training):
    training.follow(stop("hardware", "n1"), FINISH)
    options = ["--nodes=2", "--partition=other", "--account=lab", "--time=77", "--exclude=n3"]
    arguments = ["--wandb-exp-name", "two words; $(touch gotcha) *"]
    job = training.run(*options, "--nodelist=n1,n2", arguments=arguments, code=0, OWN="a b\nc")
    assert training.placements == ["n1 n2", "n2 n4"]
    kept = {"Partition": "other", "Account": "lab", "TimeLimit": "01:17:00", "ExcNodeList": "n3,n1"}
    assert {name: job[name] for name in kept} == kept
    first, second = training.launches
    assert first["arguments"] == second["arguments"]
    assert (second["arguments"][-2:], second["env"]["OWN"]) == (arguments, "a b\nc")
    assert "starting on n1,n2" in training.log and "starting on n2,n4" in training.log


def test_a_user_without_rights_uses_the_spare_and_then_requeues(cluster):
    cluster.reset()
    training = Training(cluster, cluster.folder)
    probe = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "test", "-r"]
    if any(cluster.run(*probe, path, check=False).returncode for path in (sys.executable, STAND_IN)):
        pytest.skip("only root can read this Python or this checkout")
    shutil.chown(training.folder, "nobody")
    training.follow(stop("hardware", "n1"), stop("hardware", "n2"), FINISH)
    training.run("--nodes=2", user="nobody", code=0, **WITH_A_SPARE)
    assert training.placements == ["n1", "n2", "n3"]
    assert training.sdc.owner() == "nobody"


def test_the_same_failure_is_retried_twice_and_then_waits_for_a_person(training):
    training.follow(*(stop("hardware", node) | {"saves": 4} for node in ("n1", "n2", "n3")), FINISH)
    job = training.run("--nodes=1", code=86)
    assert (training.placements, job["Restarts"]) == (["n1", "n2", "n3"], "2")
    assert (
        "waiting for a person: training has stopped 3 times with no checkpoint beyond step 4" in training.log
    )

    # The next job of a chain is no person.
    training.run("--nodes=1", code=86)
    assert len(training.launches) == 3
    training.cluster.run("bash", "-c", training.log.split("`")[1])
    training.run("--nodes=1", code=0)
    assert len(training.launches) == 4


def test_progress_renews_the_retries(training):
    training.follow(*(stop("transport") | {"saves": step} for step in (1, 1, 2, 2, 3)), FINISH)
    training.run(code=0)
    assert training.placements == ["n1 n2 n3"] * 6


def test_a_marked_checkpoint_is_cured_by_a_restart_on_the_same_nodes(training):
    stand_in.save(training.checkpoints, 3)
    training.follow(stop("checkpoint", resume_from=3) | {"saves": 5, "marks": 5}, FINISH)
    training.run(code=0)
    assert training.placements == ["n1 n2 n3"] * 2


def test_candidates_are_not_excluded(training):
    training.follow(stop("inconclusive", "n1", "n2"))
    job = training.run("--nodes=4", code=86, **WITH_A_SPARE)
    assert (len(training.launches), job["ExcNodeList"]) == (1, "(null)")
    assert "no restart: it is not known which device is wrong" in training.log


@pytest.mark.parametrize("old", ["whole", "cut short"])
def test_another_failure_passes_through_an_old_verdict(training, old):
    stand_in.write_verdict(training.sdc, verdict="hardware", nodes=["n1"], launch="an earlier one")
    if old == "cut short":
        (training.sdc / "verdict.json").write_text('{"schema": 1, "verd')
    training.follow({"code": 17})
    training.run(code=17, SDC_RETRIES="0")
    assert len(training.launches) == 1


def test_crashes_share_the_retries_and_need_no_state_removed(training):
    hooked = training.note_hooks()
    crash = {"code": 17}
    training.follow(crash, crash, crash | {"saves": 2}, stop("transport"), crash, FINISH)
    training.run("--nodes=1", code=17)
    assert len(training.launches) == 5
    incident, waiting = hooked()
    assert (incident["verdict"], incident["dir"], waiting["kind"]) == (
        "transport",
        str(training.sdc),
        "waiting",
    )
    assert "stopped 3 times with no checkpoint beyond step 2" in waiting["text"] and "rm " not in training.log
    training.run("--nodes=1", code=0)


def test_the_spare_is_used_although_slurm_is_slow_to_answer(training):
    training.follow(stop("hardware", "n2") | {"touches": "slow"}, FINISH)
    failing = 'if rm slow 2>/dev/null; then echo "Socket timed out on send/recv operation" >&2; exit 1; fi'
    scontrol = write_program(
        training.folder / "bin" / "scontrol", failing, f'exec {shutil.which("scontrol")} "$@"'
    )
    training.run("--nodes=3", code=0, PATH=f"{scontrol.parent}:/usr/bin:/bin", **WITH_A_SPARE)
    assert [*map(training.by_rank, training.launches)] == ["n1 n2", "n1 n3"]
    assert not (training.folder / "slow").exists() and "as they were" not in training.log


@pytest.mark.parametrize("python", ["checkout", "one file"])
def test_the_supervisor_needs_no_install_and_only_python_3_10(training, python):
    scripts = LAUNCH_SCRIPTS
    if python == "one file":
        assert cli.main(["unpack", str(training.folder / "files")]) == 0
        scripts = training.folder / "files" / "launch_scripts"
    stand_in.quarantine(training.ledger, "n1")
    training.follow(stop("hardware", "n2") | {"saves": 3}, {"text": '{"schema": 1, "ranks": 7}'})
    hooked = training.note_hooks()
    host = write_program(training.folder / "host", f'exec {shlex.quote(outside.python_3_10())} -I "$@"')
    training.run(
        "--nodes=3", script=scripts / "gpt_bf16.sbatch", code=2, HOST_PYTHON=str(host), **WITH_A_SPARE
    )
    assert training.placements == ["n2 n3", "n1 n3"]
    assert "verdict.json has no valid" in hooked()[-1]["text"]


def test_the_verdict_of_another_launch_is_ignored(training):
    training.follow(stop("hardware", "n1", launch="another") | {"code": 0})
    training.run(code=0)
    assert len(training.launches) == 1


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (stop("hardware", "n4"), "names the node 'n4', which is not part of the job"),
        (stop("hardware", "n[1-2]"), "names the node 'n[1-2]', which is not part of the job"),
        ({"text": '{"schema": 1, "verd'}, "verdict.json is cut short"),
    ],
)
def test_a_bad_verdict_is_refused(training, outcome, message):
    training.follow(outcome)
    job = training.run(code=2)
    assert message in training.log
    assert (len(training.launches), job["ExcNodeList"]) == (1, "(null)")


def test_a_job_that_may_not_be_requeued_says_what_to_exclude(training):
    training.follow(stop("hardware", "n2"))
    training.run("--no-requeue", code=86)
    assert "Submit it with --exclude=n2" in training.log


def test_a_job_that_no_longer_fits_goes_on_when_its_exclusion_is_lifted(training):
    training.follow(stop("hardware", "n2"), FINISH)
    training.submit("--nodes=4")
    job = lambda: training.cluster.show("job", training.job)  # noqa: E731
    wait_until(lambda: job()["Reason"] == "BadConstraints", job)
    training.cluster.run("scontrol", "update", f"JobId={training.job}", "ExcNodeList=")
    training.wait(0)
    assert training.placements == ["n1 n2 n3 n4"] * 2


def test_a_replaced_node_is_let_in_again_at_the_next_requeue(training):
    training.follow(stop("hardware", "n1"), stop("hardware", "n2") | {"touches": "replaced"}, FINISH)
    booted = "[[ -e replaced ]] && edit=s/BootTime=[0-9]*/BootTime=2999/"
    scontrol = write_program(
        training.folder / "bin" / "scontrol", booted, f'{shutil.which("scontrol")} "$@" | sed "$edit"'
    )
    job = training.run("--nodes=3", code=0, PATH=f"{scontrol.parent}:/usr/bin:/bin")
    assert (training.placements, job["ExcNodeList"]) == (["n1 n2 n3", "n2 n3 n4", "n1 n3 n4"], "n2")


def test_an_excluded_node_that_has_left_the_cluster_does_not_cost_the_requeue(training):
    training.follow(stop("hardware", "n1"), stop("hardware", "n2") | {"touches": "removed"}, FINISH)
    missing = '[[ -e removed && $* == "show node n1" ]] && { echo "Node n1 not found"; exit 1; }'
    scontrol = write_program(
        training.folder / "bin" / "scontrol", missing, f'{shutil.which("scontrol")} "$@"'
    )
    training.run("--nodes=1", code=0, PATH=f"{scontrol.parent}:/usr/bin:/bin")
    assert training.placements == ["n1", "n2", "n3"]
    assert len({launch["env"]["MEGATRON_SDC_SUBMISSION"] for launch in training.launches}) == 1


def test_a_save_on_sigterm_is_no_success(training):
    training.follow({"asked": "exit"})
    training.submit("--nodes=1")
    wait_until((training.folder / "ready-0").exists, lambda: training.log)
    training.cluster.run("scancel", "--batch", "--signal=TERM", training.job)
    assert training.wait(75)["Restarts"] == "0"


def test_a_node_in_the_ledger_is_used_last(training):
    stand_in.quarantine(training.ledger, "n2")
    training.follow(stop("hardware", "n1"), FINISH)
    training.run("--nodes=4", code=0, **WITH_A_SPARE)
    assert training.placements == ["n1 n3 n4", "n2 n3 n4"]


def test_the_preflight_comes_before_each_launch_and_can_name_a_node(training):
    training.follow(stop("hardware", "n3", check="preflight", step=0), FINISH, FINISH)
    training.run("--nodes=4", code=0, SDC_PREFLIGHT="1", **WITH_A_SPARE)
    commands = [
        words[words.index("megatron_sdc") + 1] for words in (x["arguments"] for x in training.launches)
    ]
    assert commands == ["preflight", "preflight", "run"]
    assert training.placements == ["n1 n2 n3", "n1 n2 n4", "n1 n2 n4"]


@pytest.mark.parametrize("how", ["--batch --signal=TERM", "--batch --signal=USR2", ""])
def test_a_signal_reaches_training_and_causes_no_restart(training, how):
    training.follow(stop("hardware", "n1") | {"awaits_signal": True}, FINISH)
    training.submit("--nodes=1")
    wait_until((training.folder / "ready-0").exists, lambda: training.log)
    training.cluster.run("scancel", *how.split(), training.job)
    job = training.cluster.wait(training.job)
    assert (training.folder / "signalled-0").exists(), training.log
    assert (len(training.launches), job["Restarts"]) == (1, "0")
    assert "no restart, since the job was told to end" in training.log


def test_training_that_cannot_be_asked_gets_the_signal_through_torchrun(training):
    supervise = [sys.executable, "-m", "megatron_sdc", "supervise", "--dir=sdc", "--checkpoints=saved", "--"]
    command = shlex.join([*supervise, sys.executable, "-m", "torch.distributed.run", str(STAND_IN)])
    training.submit("--nodes=2", f"--wrap=exec {command}", script=None)
    wait_until(lambda: len([*training.folder.glob("ready-*")]) == 2, lambda: training.log)
    training.cluster.run("scancel", "--batch", "--signal=TERM", training.job)
    training.cluster.wait(training.job)
    assert sorted(path.name for path in training.folder.glob("signalled-*")) == ["signalled-0", "signalled-1"]
    assert training.log.count("supervisor: starting on") == 1


def warn_of_the_limit(training):
    wait_until((training.folder / "ready-0").exists, lambda: training.log)
    (training.folder / "ready-0").unlink()
    training.cluster.run("scancel", "--batch", "--signal=USR1", training.job)


def test_time_limits_without_progress_are_not_requeued_for_ever(training):
    training.follow({"asked": "exit", "saves": 4}, {"asked": "exit"})
    training.submit("--nodes=1", SDC_RETRIES="0")
    warn_of_the_limit(training)
    warn_of_the_limit(training)
    assert training.wait(75)["Restarts"] == "1"
    assert (
        "waiting for a person: training has stopped 1 times with no checkpoint beyond step 4" in training.log
    )


@pytest.mark.thorough
def test_a_save_that_outlasts_the_limit_is_requeued_all_the_same(training):
    training.follow({"asked": "hang"}, FINISH)
    training.submit("--nodes=1", "--time=1", "--signal=B:USR1@40")
    wait_until(lambda: len(training.launches) == 2, lambda: training.log)
    assert training.wait(0)["Restarts"] == "1"


def test_hyperpod_may_change_the_nodes_during_a_launch(training):
    """Its srun option, and the swap of n3 for n4, are imitated."""
    srun, scontrol, programs = shutil.which("srun"), shutil.which("scontrol"), training.folder / "bin"
    write_program(
        programs / "srun",
        'printf "%s\\n" "$@" >srun.txt',
        'for word; do shift; [[ $word == --auto-resume=1 ]] || set -- "$@" "$word"; done',
        f'exec {srun} "$@"',
    )
    swap = r"s/ NodeList=n\[1-3\]/ NodeList=n[1-2,4]/"
    write_program(
        programs / "scontrol", f"[[ -e swapped ]] && swap='{swap}'", f'{scontrol} "$@" | sed "$swap"'
    )
    training.follow(stop("hardware", "n4") | {"touches": "swapped"})
    script = LAUNCH_SCRIPTS / "gpt_hyperpod.sbatch"
    training.run("--no-requeue", script=script, code=86, PATH=f"{programs}:/usr/bin:/bin")
    assert "--exclude=n4" in training.log
    words = (training.folder / "srun.txt").read_text().splitlines()
    assert "--auto-resume=1" in words and not any(word.startswith("--nodelist") for word in words)


def test_scripts_find_the_core_from_a_folder_with_spaces_or_are_told(training):
    scripts = shutil.copytree(LAUNCH_SCRIPTS, training.folder / "launch scripts")
    training.follow(FINISH, FINISH)
    training.run(script="launch scripts/gpt_fp8.sbatch", arguments=["--seed", "a/b c" * 2000, ""], code=0)
    alone = shutil.copy(scripts / "gpt_fp16.sbatch", training.folder)
    training.run(script=alone, code=2)
    assert "set SDC_SCRIPTS" in training.log
    training.run(script=alone, code=0, SDC_SCRIPTS=str(scripts))
    assert ["--fp16" in launch["arguments"] for launch in training.launches] == [False, True]


def test_sbatch_names_windows_line_ends(training):
    script = training.folder / "edited.sbatch"
    script.write_bytes((LAUNCH_SCRIPTS / "gpt_bf16.sbatch").read_bytes().replace(b"\n", b"\r\n"))
    assert "DOS line breaks" in training.cluster.run("sbatch", script, check=False).stderr


def test_a_job_needs_a_node_to_train_on(training):
    training.follow()
    training.run(code=2, SDC_SPARE_NODES="3")
    assert "3 spare nodes leave none of the job's 3 to train on" in training.log


def test_one_task_of_an_array_is_requeued_alone(training):
    training.follow(stop("hardware", "n2"), FINISH)
    # The last task has the array's own id.
    script = shlex.quote(str(LAUNCH_SCRIPTS / "gpt_bf16.sbatch"))
    wrap = f'--wrap=[ "$SLURM_ARRAY_TASK_ID" = 0 ] && exec sleep infinity; exec {script}'
    training.submit("--array=0-1", "--nodes=1", "--exclusive", "--open-mode=append", wrap, script=None)
    assert training.cluster.wait(f"{training.job}_1")["ExitCode"] == "0:0", training.log
    assert training.placements == ["n2", "n3"]
    assert training.cluster.show("job", f"{training.job}_0")["Restarts"] == "0"
    assert json.loads((training.sdc / "supervisor.json").read_text())["job"] == f"{training.job}_1"
