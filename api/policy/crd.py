"""The CustomResourceDefinition, from the models."""

from collections.abc import Iterator
from typing import Any

from gpuyard.api.attributes import DOMAIN
from gpuyard.api.policy.fields import Model
from gpuyard.api.policy.spec import PolicySpec
from gpuyard.api.policy.status import PolicyStatus

Json = dict[str, Any]

KIND, PLURAL, VERSION = "ClusterPolicy", "clusterpolicies", "v1alpha1"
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
_WIDE_COLUMN = {"name": "Message", "type": "string", "jsonPath": f"{_READY}.message", "priority": 1}


def definition() -> Json:
    schema = {
        "description": "How the cluster's GPUs are run. Only the oldest one counts.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "spec": openapi(PolicySpec),
            # Tools that wait for a resource take one with no status for finished.
            "status": openapi(PolicyStatus) | {"default": {"observedGeneration": 0}},
        },
    }
    columns = [{"name": name, "type": type_, "jsonPath": path} for name, type_, path in _COLUMNS]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": NAME},
        "spec": {
            "group": DOMAIN,
            "scope": "Cluster",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["gpupolicy"]},
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": [*columns, _WIDE_COLUMN],
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def field_paths(crd: Json) -> frozenset[str]:
    versions = [version for version in crd["spec"]["versions"] if version["name"] == VERSION]
    return frozenset(path for v in versions for path, _ in fields(v["schema"]["openAPIV3Schema"]))


def fields(schema: Json, prefix: str = "") -> Iterator[tuple[str, Json]]:
    for name, inner in schema.get("properties", {}).items():
        yield prefix + name, inner
        yield from fields(inner.get("items", inner), f"{prefix}{name}{'[]' if 'items' in inner else ''}.")


def openapi(model: type[Model]) -> Json:
    schema = model.model_json_schema()
    return _structural(schema, schema.pop("$defs", {}))


def _structural(schema: Json, named: Json) -> Json:
    """Kubernetes takes no references and no nulls."""
    node = dict(schema)
    if "anyOf" in node:
        (only,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        node = only | node
    if "$ref" in node:
        target = named[node.pop("$ref").rpartition("/")[2]]
        node = {key: value for key, value in target.items() if key != "description"} | node
    node.pop("title", None)
    # A stored list or section would pass for the user's choice, and stay when a later release has more.
    if not isinstance(node.get("default"), str | int):
        node.pop("default", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if node.get("additionalProperties") is True:
        del node["additionalProperties"]
    for key in node.keys() & {"items", "additionalProperties"}:
        node[key] = _structural(node[key], named)
    nested = {name: _structural(inner, named) for name, inner in node.pop("properties", {}).items()}
    return dict(sorted(node.items())) | ({"properties": nested} if nested else {})
