"""Local HTTP servers that play SageMaker and Kubernetes for the real clients."""

import functools
import json
import re
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

ARN = "arn:aws:sagemaker:us-west-2:123456789012:cluster/abcdefghijkl"
HEALTH = "sagemaker.amazonaws.com/node-health-status"


def instance_id(number):
    return f"i-{number:017x}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
            status, reply = self.server.answer(self, body)
        except Exception as error:
            self.server.mistakes.append(error)
            status, reply = 400, {}
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PATCH = do_GET

    def log_message(self, *_):
        pass


class Server(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls, self.mistakes = [], []
        self.errors = {}
        """For a call, the errors that it gets before it succeeds."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()
        assert self.mistakes == []


@functools.cache
def service_model():
    import botocore.session

    return botocore.session.Session().get_service_model("sagemaker")


def conform(value, shape):
    """botocore checks names, types and required members. This adds the patterns, choices and maxima."""
    from botocore.validate import validate_parameters

    limits = shape.metadata
    if shape.type_name == "structure":
        validate_parameters(value, shape)
        for name, member in value.items():
            conform(member, shape.members[name])
    elif shape.type_name == "list":
        assert len(value) <= limits.get("max", len(value))
        for item in value:
            conform(item, shape.member)
    elif shape.type_name == "string":
        assert re.fullmatch(limits.get("pattern", ".*"), value)
        assert value in limits.get("enum", [value])
    elif shape.type_name == "integer":
        assert value <= limits.get("max", value)


class SageMaker(Server):
    """Every request and reply is held to botocore's service model. A page has two nodes."""

    def __init__(self, launched):
        super().__init__()
        self.instances, self.replaced, self.failing = {}, [], {}
        self.orchestrator, self.recovery = {}, "Automatic"
        for number in range(1, 5):
            self.launch(number, f"ip-10-0-0-{number}", launched)

    def launch(self, number, host, time):
        self.instances[instance_id(number)] = {
            "InstanceGroupName": "workers",
            "InstanceId": instance_id(number),
            "InstanceType": "ml.p5.48xlarge",
            "LaunchTime": int(time),
            "InstanceStatus": {"Status": "Running"},
            "PrivateDnsHostname": f"{host}.us-west-2.compute.internal",
        }

    def answer(self, request, body):
        name = request.headers["X-Amz-Target"].removeprefix("SageMaker.")
        operation = service_model().operation_model(name)
        conform(body, operation.input_shape)
        assert "Credential=dummy/" in request.headers["Authorization"]
        self.calls.append(name)
        if self.errors.get(name):
            return 400, {"__type": self.errors[name].pop(0), "message": "not now"}
        if body["ClusterName"] not in (ARN, "training"):
            return 400, {"__type": "ResourceNotFound", "message": "no such cluster"}
        reply = getattr(self, name)(body)
        conform(reply, operation.output_shape)
        return 200, reply

    def DescribeCluster(self, _):
        fixed = {"ClusterArn": ARN, "ClusterStatus": "InService", "InstanceGroups": []}
        return {**fixed, "NodeRecovery": self.recovery, "Orchestrator": self.orchestrator}

    def ListClusterNodes(self, body):
        start, everything = int(body.get("NextToken", 0)), list(self.instances.values())
        more = {"NextToken": str(start + 2)} if start + 2 < len(everything) else {}
        return {"ClusterNodeSummaries": everything[start : start + 2], **more}

    def BatchReplaceClusterNodes(self, body):
        (node,) = body["NodeIds"]
        if node in self.failing:
            return {"Failed": [{"NodeId": node, "ErrorCode": self.failing[node], "Message": "it is busy"}]}
        self.replaced.append(node)
        self.instances[node]["InstanceStatus"] = {"Status": "ShuttingDown"}
        return {"Successful": [node]}


class Kubernetes(Server):
    def __init__(self, created):
        super().__init__()
        self.nodes, self.before_patch = {}, lambda: None
        for number in range(1, 5):
            self.join(f"hyperpod-{instance_id(number)}", created)

    def join(self, name, time):
        stamp = datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        metadata = {"name": name, "uid": f"uid-{name}-{time}", "creationTimestamp": stamp}
        metadata |= {"labels": {HEALTH: "Schedulable"}, "annotations": {}}
        self.nodes[name] = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {}}

    def cordoned(self):
        return [name for name, node in self.nodes.items() if node["spec"].get("unschedulable")]

    def answer(self, request, body):
        assert request.headers["Authorization"] == "Bearer dummy"
        resource, name = re.fullmatch(r"/api/v1/(\w+)/([^/?]+)", request.path).groups()
        verb = request.command.lower()
        self.calls.append(("", resource, verb))
        if self.errors.get(verb):
            return self.errors[verb].pop(0), {"kind": "Status", "message": "not now"}
        if name not in self.nodes:
            return 404, {"kind": "Status", "reason": "NotFound"}
        if verb == "patch":
            assert request.headers["Content-Type"].endswith("merge-patch+json")
            self.before_patch()
            metadata = self.nodes[name]["metadata"]
            if body["metadata"].pop("uid", metadata["uid"]) != metadata["uid"]:
                return 422, {"kind": "Status", "message": "metadata.uid: field is immutable"}
            for part, values in body["metadata"].items():
                metadata[part] |= values
            self.nodes[name]["spec"] |= body.get("spec", {})
        return 200, self.nodes[name]
