"""The controller on Kubernetes, and the files in deploy/."""

import argparse
import json
import os
import re
import time
from pathlib import Path

import pytest
import yaml

from helpers import ROOT
from helpers.controller_servers import HEALTH, instance_id
from helpers.controller_site import HYPERPOD
from helpers.outside import require
from megatron_sdc import cli
from megatron_sdc.comm.identity import node_name
from megatron_sdc.errors import EXIT_BAD_SETUP, EXIT_INTERRUPTED, EXIT_STOPPED
from megatron_sdc.ops.controller import command

require("kubernetes", "boto3")

import kubernetes

NODES = [f"hyperpod-{instance_id(number)}" for number in (1, 2, 3)]
BAD = NODES[2]
APPLY = ("--scheduler=kubernetes", "--apply")
AUTO = (*APPLY, *HYPERPOD, "--auto-replace")
PATCH = ("", "nodes", "patch")


@pytest.fixture
def eks(site):
    site.aws.orchestrator = {"Eks": {"ClusterArn": "arn:aws:eks:us-west-2:123456789012:cluster/training"}}
    site.stop(BAD, job_nodes=NODES, slurm_job=None)
    return site


def manifests(name):
    return {found["kind"]: found for found in yaml.safe_load_all((ROOT / "deploy" / name).read_text())}


def health(site):
    return site.kubernetes.nodes[BAD]["metadata"]["labels"][HEALTH]


def test_the_node_is_cordoned_once_and_not_in_a_dry_run(eks):
    assert f"dry run: {BAD}: cordon" in eks.control("--scheduler=kubernetes")
    assert eks.kubernetes.cordoned() == []
    eks.control(*APPLY)
    eks.control(*APPLY)
    assert (eks.kubernetes.cordoned(), eks.kubernetes.calls.count(PATCH)) == ([BAD], 1)
    assert eks.request(BAD) in eks.kubernetes.nodes[BAD]["metadata"]["annotations"]["megatron-sdc/reason"]
    assert eks.aws.calls == []


def test_the_label_follows_the_cordon_and_the_approval(eks):
    flags = (*APPLY, *HYPERPOD, "--replace-by=scheduler")
    eks.control(*flags)
    assert (eks.kubernetes.cordoned(), health(eks)) == ([BAD], "Schedulable")
    eks.approve(eks.request(BAD))
    eks.control(*flags)
    del eks.kubernetes.nodes[NODES[0]]
    eks.control(*flags)
    assert health(eks) == "UnschedulablePendingReplacement"
    assert (eks.kubernetes.calls.count(PATCH), eks.aws.replaced) == (2, [])
    del eks.kubernetes.nodes[BAD], eks.aws.instances[instance_id(3)]
    eks.aws.launch(9, "ip-10-0-0-9", time.time())
    assert "for a successor" in eks.control(*flags)
    eks.kubernetes.join(f"hyperpod-{instance_id(9)}", time.time())
    assert f"{BAD}: replaced" in eks.control(*flags)


def test_nothing_is_replaced_until_the_cordon_holds(eks):
    eks.kubernetes.errors = {"patch": [403]}
    assert "Kubernetes answered 403 to patch_node: not now" in eks.control(*AUTO, code=1)
    assert eks.aws.replaced == []
    eks.control(*AUTO)
    assert eks.aws.replaced == [instance_id(3)]


def test_uncordoning_withdraws_the_request(eks):
    eks.control(*APPLY, *HYPERPOD)
    eks.kubernetes.nodes[BAD]["spec"] = {}
    assert "withdrawn" in eks.control(*AUTO)
    assert (eks.kubernetes.cordoned(), eks.aws.replaced) == ([], [])


def test_throttling_is_waited_out(eks):
    eks.kubernetes.errors = {"get": [429, 503], "patch": [429, 429]}
    eks.control(*APPLY)
    assert (eks.kubernetes.cordoned(), eks.kubernetes.calls.count(PATCH)) == ([BAD], 3)


def test_a_node_that_takes_the_name_just_before_the_patch_is_left_alone(eks):
    eks.kubernetes.before_patch = lambda: eks.kubernetes.join(BAD, time.time())
    assert "422" in eks.control(*APPLY, code=1)
    assert "stale: the node booted or joined" in eks.control(*APPLY)
    assert eks.kubernetes.cordoned() == []


@pytest.mark.parametrize(("name", "cause"), [("gpt-2", "has no node"), ("../pods", "not the name")])
def test_a_name_that_is_no_node_is_refused(site, name, cause):
    site.stop(name, job_nodes=[name])
    assert cause in site.control(*APPLY, code=1)
    assert PATCH not in site.kubernetes.calls


@pytest.mark.parametrize("content", ["", "{", "[1]"])
def test_a_damaged_configuration_is_named(site, content):
    Path(os.environ["KUBECONFIG"]).write_text(content)
    assert "cannot load the Kubernetes configuration" in site.control(*APPLY, code=2)


def test_a_server_that_is_gone_is_named(eks):
    eks.kubernetes.close()
    assert "cannot reach Kubernetes" in eks.control(*APPLY, code=1)


def test_the_policy_and_the_role_allow_exactly_the_calls_made(eks):
    statements = json.loads((ROOT / "deploy" / "iam-policy.json").read_text())["Statement"]
    allowed = {one["Sid"]: set(one["Action"]) for one in statements if one["Effect"] == "Allow"}
    eks.control(*AUTO, "--replace-by=scheduler")
    assert {f"sagemaker:{call}" for call in eks.aws.calls} == allowed["FindTheInstance"]
    eks.stop(NODES[0], job_nodes=NODES)
    eks.control(*AUTO)
    assert {f"sagemaker:{call}" for call in eks.aws.calls} == set().union(*allowed.values())
    assert not any("*" in one["Resource"] for one in statements)
    (rule,) = manifests("rbac.yaml")["ClusterRole"]["rules"]
    assert set(eks.kubernetes.calls) == {(*rule["apiGroups"], *rule["resources"], v) for v in rule["verbs"]}


@pytest.mark.parametrize("name", ["rbac.yaml", "controller.yaml", "training-job.yaml"])
def test_manifests_fit_the_clients_models(name):
    for kind, manifest in manifests(name).items():
        model = getattr(kubernetes.client, f"V1{kind}").from_dict(manifest)
        assert kubernetes.client.ApiClient().sanitize_for_serialization(model) == manifest


def test_the_examples_fit_together():
    job = manifests("training-job.yaml")["Job"]["spec"]["template"]["spec"]["containers"][0]
    fields = {entry["name"]: entry["valueFrom"]["fieldRef"]["fieldPath"] for entry in job["env"]}
    assert node_name(fields) == "spec.nodeName"
    assert "--sdc" in job["args"]
    spec = manifests("controller.yaml")["Deployment"]["spec"]["template"]["spec"]
    assert spec["serviceAccountName"] == manifests("rbac.yaml")["ClusterRoleBinding"]["subjects"][0]["name"]
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    options = parser.parse_args(spec["containers"][0]["args"][1:])
    (folder,) = [word.partition("=")[2] for word in job["args"] if word.startswith("--sdc-dir=")]
    assert Path(folder).match(options.dirs[0])
    assert not options.apply
    documented = re.findall(r"^\| `(--[a-z-]+)", (ROOT / "docs" / "cluster.md").read_text(), re.M)
    assert {flag[2:].replace("-", "_") for flag in documented} == set(vars(options)) - {"dirs"}


def test_both_failure_policies_go_by_the_pods_exit_codes():
    kubeflow = manifests("kubeflow.yaml")
    (replicated,) = kubeflow["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"]
    plain = manifests("training-job.yaml")["Job"]["spec"]
    for job in (plain, replicated["template"]["spec"]):
        model = kubernetes.client.V1JobSpec.from_dict(job)
        assert kubernetes.client.ApiClient().sanitize_for_serialization(model) == job
        actions = {rule["action"]: rule["onExitCodes"]["values"] for rule in job["podFailurePolicy"]["rules"]}
        assert actions == {"FailJob": [EXIT_BAD_SETUP, EXIT_STOPPED], "Ignore": [EXIT_INTERRUPTED]}
    for container in (plain["template"]["spec"]["containers"][0], kubeflow["TrainJob"]["spec"]["trainer"]):
        options = cli.parse(container["command"][1:])
        assert {f"--sdc-dir={options.dir}", f"--save={options.checkpoints}"} < set(container["args"])
