"""Replacement on HyperPod with Slurm: approval, the cap, stale verdicts and crashes."""

import functools
import json
import shlex
import shutil
import time
from datetime import timedelta
from unittest import mock

import pytest

from helpers.controller_servers import instance_id
from helpers.controller_site import HYPERPOD
from helpers.outside import require
from megatron_sdc.ops.controller.state import StateFolder

require("boto3")

import botocore.session

APPLY = (*HYPERPOD, "--apply")
AUTO = (*APPLY, "--auto-replace")
BY_REASON = "--replace-by=scheduler"
REPLACE = "BatchReplaceClusterNodes"
# It is on the second page of the list.
THIRD = instance_id(3)


@pytest.fixture(scope="module", autouse=True)
def service_models_are_read_once():
    with mock.patch("botocore.session.create_loader", functools.cache(botocore.session.create_loader)):
        yield


def give_name_to_a_fresh_instance(site, *, is_old_listed=False):
    if not is_old_listed:
        del site.aws.instances[THIRD]
    site.aws.launch(9, "ip-10-0-0-3", time.time() - 60)


def test_a_replacement_waits_for_approval_and_happens_once(site):
    site.stop("n3")
    site.control(*APPLY)
    said = site.control(*APPLY)
    assert (site.updates(), site.aws.replaced) == ([("n3", "DRAIN")], [])
    assert f"n3 ({THIRD})  not approved  GPU-1 at step 5" in site.approve()
    command = said[said.index("megatron-sdc approve") : said.index(" (request")]
    assert site.run(*shlex.split(command)[1:]).code == 0
    assert "approved by ada" in site.approve()
    assert "as approved by ada" in site.control(*APPLY)
    site.control(*APPLY)
    give_name_to_a_fresh_instance(site)
    site.control(*APPLY)
    assert site.control(*AUTO) == "Nothing to do.\n"
    assert site.aws.replaced == [THIRD]
    expected = "accepted drain isolated waiting approved replace replacing waiting replaced"
    assert " ".join(site.events()) == expected
    assert site.approve() == "No replacement waits.\n"


def test_a_dry_run_only_reads(site):
    site.stop("n3")
    assert "dry run: n3: waiting: for approval" in site.control(*HYPERPOD)
    assert f"dry run: n3: replace: asking HyperPod to replace {THIRD}" in site.control(
        *HYPERPOD, "--auto-replace"
    )
    site.control(*HYPERPOD, "--auto-replace", BY_REASON)
    assert site.updates() == []
    assert REPLACE not in site.aws.calls


def test_the_job_gets_its_node_back_only_when_the_successor_is_up(site):
    site.stop("n3")
    site.control(*AUTO)
    with site.slurm() as cluster:
        cluster["jobs"]["7"][0] |= {"state": "PENDING", "excluded": "n3,n4"}
    del site.aws.instances[THIRD]
    assert "for a successor to come up" in site.control(*AUTO)
    site.aws.launch(9, "ip-10-0-0-3", time.time() - 60)
    for status, state in (("Pending", "IDLE+DRAIN"), ("Running", "DOWN+DRAIN")):
        site.aws.instances[instance_id(9)]["InstanceStatus"] = {"Status": status}
        site.set_node("n3", state=state)
        site.control(*AUTO)
        assert ("replaced" in site.events(), site.updates()) == (False, [("n3", "DRAIN")])
    site.set_node("n3", state="IDLE+DRAIN")
    assert f"{instance_id(9)} is up" in site.control(*AUTO)
    with site.slurm() as cluster:
        assert (cluster["jobs"]["7"][0]["excluded"], cluster["nodes"]["n3"]["state"]) == ("n4", "IDLE")


def test_an_approval_is_for_one_request(site):
    site.stop("n2", "n3")
    site.control(*APPLY)
    approved, other = site.request("n3"), site.request("n2")
    site.approve(approved)
    shutil.copy(site.state / "approvals" / f"{approved}.json", site.state / "approvals" / f"{other}.json")
    site.set_node("n3", state="IDLE", reason="")
    assert "n3: withdrawn" in site.control(*APPLY)
    site.stop("n3")
    assert site.control(*APPLY).count("for approval") == 2
    assert site.aws.replaced == []
    assert "put it back in service" in site.approve(approved, code=2)
    assert "there is no request" in site.approve("../lock", code=2)


def test_a_damaged_approval_approves_nothing(site):
    assert "no controller's folder" in site.approve(code=2)
    site.stop("n3")
    site.control(*APPLY)
    site.approve(site.request("n3"))
    (path,) = (site.state / "approvals").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert "is cut short" in site.control(*APPLY, code=1)
    assert site.aws.replaced == []


def test_the_slurm_reason_is_exact(site):
    site.stop("n3")
    site.set_node("n3", state="ALLOCATED")
    for _ in range(2):
        site.control(*AUTO, BY_REASON)
    assert site.updates() == [("n3", "DRAIN"), ("n3", "FAIL")]
    assert json.loads(site.slurm_file.read_text())["nodes"]["n3"]["reason"] == "Action:Replace"
    assert REPLACE not in site.aws.calls


def test_the_api_waits_until_no_job_is_on_the_node(site):
    site.stop("n3")
    site.set_node("n3", state="MIXED")
    assert "for the jobs on it to end" in site.control(*AUTO)
    assert site.aws.replaced == []
    site.set_node("n3", state="IDLE+DRAIN")
    site.control(*AUTO)
    assert site.aws.replaced == [THIRD]


@pytest.mark.parametrize("method", ["--replace-by=api", BY_REASON])
@pytest.mark.parametrize("is_old_listed", [False, True])
@pytest.mark.parametrize("was_approved", [False, True])
def test_the_fresh_instance_with_the_same_name_is_left_alone(site, method, is_old_listed, was_approved):
    site.stop("n3")
    if was_approved:
        site.control(*APPLY)
        site.approve(site.request("n3"))
    give_name_to_a_fresh_instance(site, is_old_listed=is_old_listed)
    assert "n3: stale" in site.control(*AUTO, method)
    # Our own drain is lifted, once the faulty machine is gone.
    updates = [("n3", "DRAIN"), *[("n3", "RESUME")] * (not is_old_listed)]
    assert (site.updates(), site.aws.replaced) == (updates * was_approved, [])


def test_a_name_that_changes_hands_during_a_pass_is_not_marked(site, monkeypatch):
    site.stop("n3")
    monkeypatch.setattr(StateFolder, "approver", lambda *_: give_name_to_a_fresh_instance(site) or "ada")
    assert "n3: stale" in site.control(*APPLY, BY_REASON)
    assert site.updates() == [("n3", "DRAIN")]


def test_two_verdicts_on_one_instance_replace_it_once(site):
    site.stop("n3")
    site.stop("n3")
    site.control(*AUTO)
    site.control(*AUTO)
    assert (site.updates(), site.aws.replaced) == ([("n3", "DRAIN")], [THIRD])


def test_a_replacement_that_was_called_off_does_not_stand_in_for_the_next(site):
    site.stop("n3")
    site.control(*AUTO, BY_REASON)
    site.set_node("n3", state="IDLE", reason="")
    assert "withdrawn" in site.control(*AUTO, BY_REASON)
    site.stop("n3")
    site.control(*AUTO, BY_REASON)
    assert site.updates() == [("n3", "DRAIN"), ("n3", "FAIL")] * 2


def test_hyperpods_own_recovery_is_not_disturbed(site):
    site.stop("n2", "n3")
    site.set_node("n2", state="IDLE+FAIL", reason="Action:Reboot")
    site.set_node("n3", state="DOWN", reason="Action:Replace")
    site.control(*AUTO)
    assert (site.updates(), site.aws.replaced) == ([], [])
    site.set_node("n2", state="IDLE", reason="", boot=int(time.time()))
    site.control(*AUTO)
    assert site.aws.replaced == [instance_id(2)]


@pytest.mark.parametrize("method", ["--replace-by=api", BY_REASON])
@pytest.mark.parametrize("event", ["drain", "isolated", "replace", "replacing"])
def test_a_crash_on_either_side_of_an_action_repeats_nothing(site, monkeypatch, method, event):
    log = StateFolder.log

    def log_or_die(state, request, logged, *rest, **options):
        if logged == event:
            raise SystemExit(137)
        log(state, request, logged, *rest, **options)

    site.stop("n3")
    with monkeypatch.context() as patch:
        patch.setattr(StateFolder, "log", log_or_die)
        site.control(*AUTO, method, code=137)
    site.stop("n2")
    assert "n2: waiting: to drain it" in site.control(*AUTO, method, "--daily-cap=1")
    expected = ([("n3", "FAIL")], []) if method == BY_REASON else ([], [THIRD])
    assert (site.updates()[1:], site.aws.replaced) == expected
    give_name_to_a_fresh_instance(site)
    site.set_node("n3", state="IDLE", reason="")
    assert "n3: replaced" in site.control(*AUTO, method, "--daily-cap=1")
    assert [site.events().count(action) for action in ("drain", "replace")] == [1, 1]


def test_the_cap_also_holds_for_approved_replacements(site):
    site.stop("n2", "n3")
    site.control(*APPLY)
    for node in ("n2", "n3"):
        site.approve(site.request(node))
    for _ in range(2):
        assert "to replace it, since --daily-cap 1" in site.control(*APPLY, "--daily-cap=1")
    assert len(site.aws.replaced) == 1
    site.let_pass(timedelta(hours=25))
    site.control(*APPLY, "--daily-cap=1")
    assert len(site.aws.replaced) == 2


def test_an_approval_lapses_with_its_request(site):
    site.stop("n3")
    site.control(*APPLY)
    site.approve(site.request("n3"))
    site.let_pass(timedelta(days=8))
    assert "n3: expired" in site.control(*APPLY, code=1)
    assert site.aws.replaced == []


def test_throttling_is_waited_out(site):
    site.stop("n3")
    site.aws.errors = {name: ["ThrottlingException"] * 3 for name in ("ListClusterNodes", REPLACE)}
    site.control(*AUTO)
    assert (site.aws.calls.count(REPLACE), site.aws.replaced) == (4, [THIRD])


@pytest.mark.parametrize("call", ["ListClusterNodes", REPLACE])
@pytest.mark.parametrize("errors", [["ThrottlingException"] * 50, ["AccessDeniedException"] * 50])
def test_a_lasting_error_is_named_and_the_next_pass_goes_on(site, call, errors):
    site.stop("n3")
    site.aws.errors = {call: list(errors)}
    assert errors[0] in site.control(*AUTO, code=1)
    site.aws.errors = {}
    site.control(*AUTO)
    assert site.aws.replaced == [THIRD]


def test_a_failure_inside_a_successful_reply(site):
    site.stop("n2", "n3")
    site.aws.failing = {instance_id(2): "InstanceIdInUse"}
    assert "n2: failed: HyperPod did not replace" in site.control(*AUTO, code=1)
    assert site.aws.replaced == [THIRD]
    assert any("InstanceIdInUse: it is busy" in entry["text"] for entry in site.log())
    site.aws.failing = {}
    site.control(*AUTO)
    assert site.aws.replaced == [THIRD, instance_id(2)]


def test_a_node_outside_the_hyperpod_cluster_is_refused(site):
    site.stop("n3")
    del site.aws.instances[THIRD]
    assert "'n3' is no instance of arn:" in site.control(*AUTO, code=1)
    assert site.updates() == []


def test_a_request_is_left_to_the_cluster_that_it_is_for(site):
    site.stop("n3")
    site.control(*APPLY)
    assert "give each cluster its own --state" in site.control("--apply", code=1)
    assert "not approved" in site.approve()


def test_a_bad_set_up_is_named_at_once(site, monkeypatch):
    assert "set AWS_DEFAULT_REGION" in site.control("--hyperpod=training", code=2)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    assert "no such cluster" in site.control("--hyperpod=other", code=2)
    assert "needs --scheduler slurm" in site.control("--hyperpod=training", "--scheduler=kubernetes", code=2)
    site.aws.recovery = "None"
    assert "needs automatic node recovery" in site.control(*HYPERPOD, BY_REASON, code=2)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "Unable to locate credentials" in site.control(*HYPERPOD, code=2)
