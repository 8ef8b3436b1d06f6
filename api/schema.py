"""CustomResourceDefinitions, from the models."""

from collections.abc import Iterator, Sequence

from gpuyard.api.fields import Model, schema_extensions
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN

Column = tuple[str, str, str]
"""Name, type and JSON path."""

VERSION = "v1alpha1"


def cluster_resource(
    names: Json, schema: Json, columns: Sequence[Column], wide: Sequence[Column], **more: object
) -> Json:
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
    properties = {"spec": openapi(spec), "status": openapi(status)}
    return {
        "description": description,
        "type": "object",
        "required": ["spec"],
        **schema_extensions(*rules),
        "properties": properties,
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
