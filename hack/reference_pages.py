"""Writes the pages of docs/reference/ that follow from the CRDs, the metrics and the chart's schema."""

import json
from collections.abc import Iterator
from functools import reduce
from typing import Any

import yaml

from e2e.sandbox.chart import CHART
from gpuyard.api.clusterpolicy.spec import UNUSED_FIELDS
from gpuyard.api.crds import definitions
from gpuyard.api.json_types import Json
from gpuyard.api.schema import fields as fields_of
from gpuyard.kubeletplugin.metrics.gpu import GPU_METRICS

_GUIDES = {
    "ClusterPolicy": "[The ClusterPolicy](../concepts/cluster-policy.md)",
    "GPUClass": "[Pool GPUs with a GPUClass](../tasks/pool-gpus-with-a-gpuclass.md)",
    "GPUCordon": "[Cordon a GPU](../tasks/cordon-a-gpu.md)",
    "GPUDriver": "[Upgrade a driver](../tasks/upgrade-a-driver.md)",
    "GPUFirmwareUpdate": "[Maintenance](../concepts/maintenance.md)",
    "GPUHealthRecord": "[Health records](../concepts/health-records.md)",
    "GPUPartitionLayout": "[Partition a GPU](../tasks/partition-a-gpu.md)",
    "GPURecoveryPlan": "[Recover a GPU](../tasks/recover-a-gpu.md)",
    "GPURemediation": "[Remediation](../concepts/remediation.md)",
    "PhysicalGPU": "[Inventory](../concepts/inventory.md)",
}
"""The page that explains each kind. A kind that is not here gets a reference page with no such link."""

_TABLE_HEAD = "| Field | Type | Default | Meaning |\n|---|---|---|---|"
_LEFT_OUT = (
    # Kubernetes documents the fields inside these.
    "affinity.",
    "tolerations[].",
    "conditions[].",
    # These have the same fields as `otlp` and `otlp.http`, which the table lists.
    "xpu.otlp.",
    "otlp.grpc.",
)


def reference_pages() -> Iterator[tuple[str, str]]:
    """Yield the file name and the text of each page."""
    for definition in definitions().values():
        yield f"{definition['spec']['names']['kind'].lower()}.md", "\n".join(_resource_page(definition))
    yield "metric-list.md", "\n".join(_metrics_page())
    yield "chart-values.md", "\n".join(_chart_page())


def _resource_page(definition: Json) -> Iterator[str]:
    names = definition["spec"]["names"]
    kind = names["kind"]
    yield f"# {kind} reference\n"
    sentences = [f"A {kind} is a cluster-scoped resource of `gpuyard.dev/v1alpha1`."]
    if "shortNames" in names:
        sentences.append(f"Its short name is {' or '.join(map(_code, names['shortNames']))}.")
    if kind in _GUIDES:
        sentences.append(f"To learn how it is used, see {_GUIDES[kind]}.")
    yield " ".join(sentences) + "\n"

    schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    spec_paths = list(dict(fields_of(schema["spec"])))
    status_paths = list(dict(fields_of(schema["status"])))
    unused = [path for path in spec_paths if kind == "ClusterPolicy" and _is_unused(path)]
    if kind == "PhysicalGPU":  # Its many nested fields are listed only where the name does not say it all.
        status_paths = [path for path, field in fields_of(schema["status"]) if "description" in field]

    if spec_paths:
        yield "## Spec\n"
        yield from _table(schema["spec"], [path for path in spec_paths if path not in unused])
    yield "## Status\n"
    yield from _table(schema["status"], status_paths)
    if unused:
        yield "## Accepted, with no effect\n"
        yield (
            "These fields are accepted so that a policy written for Intel's operator applies unchanged. "
            "The API server validates them, and the controller lists them in `status.ignoredFields`.\n"
        )
        yield from _table(schema["spec"], unused)


def _is_unused(path: str) -> bool:
    return any(path == field or path.startswith(f"{field}.") for field in UNUSED_FIELDS)


def _table(root: Json, paths: list[str]) -> Iterator[str]:
    yield _TABLE_HEAD
    fields = dict(fields_of(root))
    for path in paths:
        if any(part in path for part in _LEFT_OUT):
            continue
        field = fields[path]
        parent_path, _, name = path.rpartition(".")
        parent = fields.get(parent_path.removesuffix("[]"), root)
        if name in parent.get("items", parent).get("required", ()):
            default = "required"
        else:
            default = _code(field["default"]) if "default" in field else ""
        yield f"| `{path}` | {_type(field)} | {default} | {_meaning(field)} |"
    yield ""


def _meaning(field: Json) -> str:
    """Return the field's description, followed by the messages of its validation rules."""
    rules = [
        f"`{rule['fieldPath'].removeprefix('.')}`: {rule['message']}"
        if "fieldPath" in rule
        else rule["message"]
        for rule in field.get("x-kubernetes-validations", ())
    ]
    checks = f" The API server checks: {'; '.join(rules)}." if rules else ""
    return f"{field.get('description', '')}{checks}".strip()


def _metrics_page() -> Iterator[str]:
    yield "# GPU metrics reference\n"
    yield "The agent serves these metrics. [Metrics](metrics.md) has the labels that all of them share.\n"
    yield "| Metric | More labels | Meaning |\n|---|---|---|"
    for metric in GPU_METRICS:
        labels = [
            f"`{name}`: {', '.join(map(_code, values))}" if values else _code(name)
            for name, values in metric.labels.items()
        ]
        yield f"| `{metric.name}` | {', '.join(labels)} | {metric.documentation} |"
    yield ""


def _chart_page() -> Iterator[str]:
    yield "# Chart values\n"
    yield "These are the values of `charts/gpuyard`. See also [Install](../getting-started/install.md).\n"
    yield _TABLE_HEAD
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    for path, field in fields_of(json.loads((CHART / "values.schema.json").read_text())):
        if "description" in field:
            default = reduce(dict.__getitem__, path.split("."), values)
            yield f"| `{path}` | {_type(field)} | {_code(default)} | {field['description']} |"
    yield ""


def _type(field: Json) -> str:
    if "enum" in field:
        return ", ".join(map(_code, field["enum"]))
    if field.get("x-kubernetes-int-or-string"):
        return "a number or a percentage"
    if "minimum" in field:
        return f"{field['minimum']} " + (f"to {field['maximum']}" if "maximum" in field else "or more")
    if "maxItems" in field:
        return f"list of {_type(field['items'])}; {field['maxItems']} at most"
    if "maxProperties" in field:
        return f"map; {field['maxProperties']} at most"
    return str(field["type"])


def _code(value: Any) -> str:
    """Return the value as Markdown code. Text is shown bare, and anything else as JSON."""
    return f"`{value if value and isinstance(value, str) else json.dumps(value)}`"
