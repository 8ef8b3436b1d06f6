"""Builds CustomResourceDefinitions from pydantic models."""

from collections.abc import Iterator, Sequence

from gpuyard.api.fields import Model, schema_extensions
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN

Column = tuple[str, str, str]
"""A column of `kubectl get`: its name, its type and its JSON path."""

VERSION = "v1alpha1"


def cluster_resource(
    names: Json, schema: Json, columns: Sequence[Column], wide: Sequence[Column], **more: object
) -> Json:
    """Return the CRD of a cluster-scoped resource. The `wide` columns show only with `-o wide`."""
    printed = [
        {"name": name, "type": type_, "jsonPath": path, **priority}
        for group, priority in ((columns, {}), (wide, {"priority": 1}))
        for name, type_, path in group
    ]
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": printed,
        **more,
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{DOMAIN}"},
        "spec": {
            "group": DOMAIN,
            "scope": "Cluster",
            "names": names | {"singular": names["kind"].lower()},
            "versions": [version],
        },
    }


def resource_schema(description: str, spec: type[Model], status: type[Model], *rules: dict[str, str]) -> Json:
    """Return the schema of a resource that has a required spec and a status."""
    properties = {"spec": openapi(spec), "status": openapi(status)}
    return {
        "description": description,
        "type": "object",
        "required": ["spec"],
        **schema_extensions(*rules),
        "properties": properties,
    }


def field_paths(crd: Json) -> frozenset[str]:
    """Return the dotted path of every field that a CRD declares."""
    versions = [version for version in crd["spec"]["versions"] if version["name"] == VERSION]
    return frozenset(path for v in versions for path, _ in fields(v["schema"]["openAPIV3Schema"]))


def fields(schema: Json, prefix: str = "") -> Iterator[tuple[str, Json]]:
    """Yield the dotted path and the schema of every field under `schema`. List items add `[]` to a path."""
    for name, inner in schema.get("properties", {}).items():
        yield prefix + name, inner
        yield from fields(inner.get("items", inner), f"{prefix}{name}{'[]' if 'items' in inner else ''}.")


def openapi(model: type[Model]) -> Json:
    """Return a model's schema in the form that a CRD accepts."""
    schema = model.model_json_schema()
    return _structural(schema, schema.pop("$defs", {}))


def _structural(schema: Json, named: Json) -> Json:
    """Inline references and drop nulls, because a structural schema may have neither."""
    node = dict(schema)
    if "anyOf" in node:
        (only,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        node = only | node
    if "$ref" in node:
        target = named[node.pop("$ref").rpartition("/")[2]]
        node = {key: value for key, value in target.items() if key != "description"} | node
    node.pop("title", None)
    # Only scalars get a default. The API server would store a default list or section as if the user had
    # chosen it, and it would then not follow a later release's default.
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
