"""A SageMaker HyperPod cluster, through boto3. deploy/iam-policy.json allows exactly these calls."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from megatron_sdc.errors import SDCError
from megatron_sdc.ops.controller.scheduler import Node, import_extra

_CLUSTER = re.compile(
    r"arn:aws[a-z-]*:sagemaker:([a-z0-9-]+):\d{12}:cluster/\w+|[a-zA-Z0-9][a-zA-Z0-9-]{0,62}"
)


@dataclass(frozen=True, kw_only=True)
class Instance:
    id: str
    host: str
    group: str
    launched: datetime
    status: str

    @property
    def is_settled(self) -> bool:
        """Returns whether HyperPod is leaving the instance alone. In any other status it is changing it."""
        return self.status in ("Running", "Failure")


class HyperPod:
    def __init__(self, cluster: str) -> None:
        if not (named := _CLUSTER.fullmatch(cluster)):
            raise SDCError(f"--hyperpod: {cluster!r} is neither the name nor the ARN of a cluster")
        boto3 = import_extra("boto3", "aws")
        self._errors = import_extra("botocore.exceptions", "aws")
        # This mode backs off and tries again when AWS throttles.
        config = import_extra("botocore.config", "aws").Config(
            retries={"mode": "standard", "total_max_attempts": 6}, connect_timeout=10, read_timeout=60
        )
        self._cluster = cluster
        with self._as_sdc_errors():
            self._client = boto3.Session(region_name=named[1]).client("sagemaker", config=config)
            model = self._client.meta.service_model
            if "PrivateDnsHostname" not in model.shape_for("ClusterNodeSummary").members:
                raise SDCError(f"boto3 {boto3.__version__} is too old for HyperPod's nodes; upgrade it")
            described = self._client.describe_cluster(ClusterName=cluster)
        self.arn: str = described["ClusterArn"]
        self.scheduler = "kubernetes" if "Eks" in described.get("Orchestrator", {}) else "slurm"
        self.recovers_nodes: bool = described.get("NodeRecovery") == "Automatic"
        self._listed: dict[str, Instance] | None = None

    def clear_cache(self) -> None:
        """Drops the cached list of instances, so that the next call fetches a fresh one."""
        self._listed = None

    def instances(self) -> dict[str, Instance]:
        if self._listed is None:
            with self._as_sdc_errors():
                pages = self._client.get_paginator("list_cluster_nodes").paginate(
                    ClusterName=self.arn, PaginationConfig={"PageSize": 100}
                )
                self._listed = {
                    summary["InstanceId"]: Instance(
                        id=summary["InstanceId"],
                        host=summary.get("PrivateDnsHostname", "").partition(".")[0],
                        group=summary["InstanceGroupName"],
                        launched=summary["LaunchTime"],
                        status=summary["InstanceStatus"]["Status"],
                    )
                    for page in pages
                    for summary in page["ClusterNodeSummaries"]
                    # One that is still being provisioned has no id or launch yet.
                    if summary.get("InstanceId") and summary.get("LaunchTime")
                    if summary["InstanceStatus"]["Status"] != "NotFound"
                }
        return self._listed

    def instance_of(self, node: Node) -> Instance | None:
        """Returns the newest instance with the node's name. One that is shutting down is still listed."""
        matches = [one for one in self.instances().values() if node.host in (one.host, f"hyperpod-{one.id}")]
        return max(matches, key=lambda one: one.launched, default=None)

    def replace(self, instance: str) -> None:
        """Replaces the instance with this id. No other ever has it, so a repeat cannot hit the successor."""
        with self._as_sdc_errors():
            reply = self._client.batch_replace_cluster_nodes(ClusterName=self.arn, NodeIds=[instance])
        if instance not in reply.get("Successful", []):
            causes = [f"{failed['ErrorCode']}: {failed['Message']}" for failed in reply.get("Failed", [])]
            raise SDCError(f"HyperPod did not replace {instance}: {'; '.join(causes) or 'it gave no cause'}")

    @contextlib.contextmanager
    def _as_sdc_errors(self) -> Iterator[None]:
        try:
            yield
        except self._errors.NoRegionError as error:
            raise SDCError("--hyperpod: give the cluster's ARN, or set AWS_DEFAULT_REGION") from error
        except (self._errors.BotoCoreError, self._errors.ClientError) as error:
            raise SDCError(f"HyperPod cluster {self._cluster}: {error}") from error
