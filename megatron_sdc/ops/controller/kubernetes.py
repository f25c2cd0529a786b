"""Kubernetes' nodes, through the official client. deploy/rbac.yaml allows exactly these calls."""

import json
import os
import re
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.ops.controller.scheduler import Node, RefusedError, import_extra
from megatron_sdc.ops.controller.verdicts import HardwareVerdict

_HEALTH_LABEL = "sagemaker.amazonaws.com/node-health-status"
_REPLACE, _REBOOT = "UnschedulablePendingReplacement", "UnschedulablePendingReboot"
_REASON_ANNOTATION = "megatron-sdc/reason"
_NODE_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_SECONDS_TO_ANSWER = 30


class KubernetesScheduler:
    name = "kubernetes"
    isolation = "cordon"

    def __init__(self) -> None:
        self._library = import_extra("kubernetes", "kubernetes")
        self._urllib3 = import_extra("urllib3", "kubernetes")
        self._configuration()

    def job_nodes(self, verdict: HardwareVerdict) -> list[str] | None:
        return None

    def node(self, name: str) -> Node | None:
        if not _NODE_NAME.fullmatch(name):
            raise RefusedError(f"{name!r} is not the name of a Kubernetes node")
        found = self._call("read_node", name)
        if found is None:
            return None
        health = (found.metadata.labels or {}).get(_HEALTH_LABEL)
        return Node(
            name=name,
            host=name,
            since=found.metadata.creation_timestamp,
            is_isolated=bool(found.spec and found.spec.unschedulable),
            is_being_replaced=health == _REPLACE,
            is_being_rebooted=health == _REBOOT,
            uid=found.metadata.uid,
        )

    def isolate(self, node: Node, reason: str) -> None:
        self._patch(node, {"annotations": {_REASON_ANNOTATION: reason}}, spec={"unschedulable": True})

    def mark_for_replacement(self, node: Node) -> None:
        self._patch(node, {"labels": {_HEALTH_LABEL: _REPLACE}})

    def readmit(self, name: str, reason: str, job: str) -> None:
        """Does nothing, since a new machine is a new node."""

    def _patch(self, node: Node, metadata: dict[str, Any], **rest: Any) -> None:
        # A uid cannot be changed, so the server rejects this if another node has taken the name.
        if self._call("patch_node", node.name, {"metadata": {"uid": node.uid, **metadata}, **rest}) is None:
            raise SDCError(f"Kubernetes no longer has the node {node.name}")

    def _call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the core API, and returns its reply, or None if there is no such node."""
        client = self._library.client
        try:
            # Each call gets a new client, since a token for EKS lapses within minutes.
            with client.ApiClient(self._configuration()) as connection:
                call = getattr(client.CoreV1Api(connection), method)
                return call(*arguments, _request_timeout=_SECONDS_TO_ANSWER)
        except client.ApiException as error:
            if error.status == 404:
                return None
            raise SDCError(f"Kubernetes answered {error.status} to {method}: {_message(error)}") from error
        except self._urllib3.exceptions.HTTPError as error:
            raise SDCError(f"cannot reach Kubernetes: {error}") from error

    def _configuration(self) -> Any:
        configuration = self._library.client.Configuration()
        path = os.environ.get("KUBECONFIG")
        try:
            if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
                self._library.config.load_incluster_config(client_configuration=configuration)
            else:
                self._library.config.load_kube_config(
                    path or "~/.kube/config", client_configuration=configuration, persist_config=False
                )
        except Exception as error:  # The loader passes on whatever a damaged file makes its parsers raise.
            raise SDCError(f"cannot load the Kubernetes configuration (KUBECONFIG): {error}") from error
        # Both patches are safe to repeat.
        configuration.retries = self._urllib3.Retry(
            total=4,
            backoff_factor=0.5,
            status_forcelist=(429, 500, 502, 503, 504),
            allowed_methods=("GET", "PATCH"),
            raise_on_status=False,
        )
        return configuration


def _message(error: Any) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (TypeError, ValueError, KeyError):
        return str(error.reason)
