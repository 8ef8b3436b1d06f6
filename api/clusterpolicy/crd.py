"""The CustomResourceDefinition of a ClusterPolicy."""

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.clusterpolicy.status import PolicyStatus
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.api.schema import cluster_resource, openapi

KIND = "ClusterPolicy"
PLURAL = "clusterpolicies"
NAME = f"{PLURAL}.{DOMAIN}"

_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = (
    ("Mode", "string", ".spec.resourceRegistration"),
    ("Ready", "string", f"{_READY}.status"),
    ("Reason", "string", f"{_READY}.reason"),
    ("DRA", "string", ".status.draStatus"),
    ("DP", "string", ".status.devicePluginStatus"),
    ("GPUs", "integer", ".status.gpus"),
    ("Age", "date", ".metadata.creationTimestamp"),
)


def definition() -> Json:
    schema = {
        "description": "Configures how gpuyard runs the cluster's GPUs. Only the oldest policy is in force.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "spec": openapi(PolicySpec),
            # Tools that wait for a resource would treat one that has no status as finished.
            "status": openapi(PolicyStatus) | {"default": {"observedGeneration": 0}},
        },
    }
    names = {"kind": KIND, "plural": PLURAL, "shortNames": ["gpupolicy"]}
    return cluster_resource(names, schema, _COLUMNS, [("Message", "string", f"{_READY}.message")])
