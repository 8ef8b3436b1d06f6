"""`make generate`: the files that follow from the models and the chart."""

import json
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from e2e.sandbox import programs
from e2e.sandbox.chart import CHART, render
from e2e.sandbox.commands import run_main
from e2e.sandbox.programs import PROJECT
from gpuyard.api.clusterpolicy import crd
from gpuyard.api.clusterpolicy.spec import UNUSED_FIELDS, PolicySpec
from gpuyard.api.crds import definitions
from gpuyard.api.gpuclass import crd as gpuclass
from gpuyard.api.gpucordon import crd as cordon
from gpuyard.api.gpudriver import crd as driver
from gpuyard.api.gpufirmwareupdate import crd as firmware
from gpuyard.api.gpupartitionlayout import crd as layout
from gpuyard.api.gpurecoveryplan import crd as recovery
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu import crd as physical
from gpuyard.api.schema import fields as fields_of
from gpuyard.controller.clusterpolicy.components import alerts
from gpuyard.kubeletplugin.metrics import gpu
from hack.chart_vendors import chart_vendors
from hack.dashboards import dashboards

_NOTICE = "Made by `make generate`; do not edit."
_HEAD = "| Field | Type | Default | Meaning |\n|---|---|---|---|"
# Kubernetes documents the insides of these.
_STANDARD = ("affinity.", "tolerations[].", "conditions[].")
# These are as their likes elsewhere in the table.
_REPEATED = ("xpu.otlp.", "otlp.grpc.")


def generate() -> None:
    programs.install()
    for path, text in generated_files():
        path.write_text(text)


def generated_files() -> Iterator[tuple[Path, str]]:
    for definition in definitions().values():
        text = yaml.safe_dump(definition, sort_keys=False, width=110)
        yield CHART / f"crds/{definition['spec']['names']['plural']}.yaml", f"# {_NOTICE}\n{text}"
    yield CHART / "vendors.yaml", f"# {_NOTICE}\n{yaml.safe_dump(chart_vendors(), sort_keys=False)}"
    yield PROJECT / "deploy/gpuyard.yaml", f"# {_NOTICE}\n{render('--set=policy.create=false')}"
    for name, dashboard in dashboards().items():
        yield (
            CHART / f"dashboards/{name}.json",
            json.dumps(dashboard | {"description": _NOTICE}, indent=1) + "\n",
        )
    groups = alerts.groups(PolicySpec.model_validate({"resourceRegistration": "dra"}))
    rules = yaml.safe_dump({"groups": groups}, sort_keys=False, width=110)
    yield PROJECT / "deploy/prometheus/rules.yaml", f"# {_NOTICE}\n{rules}"
    for module, page in (
        (cordon, "[Cordon a GPU](../tasks/cordon-a-gpu.md)"),
        (gpuclass, "[Pool GPUs with a GPUClass](../tasks/pool-gpus-with-a-gpuclass.md)"),
        (driver, "[Upgrade a driver](../tasks/upgrade-a-driver.md)"),
        (firmware, "[Maintenance](../concepts/maintenance.md)"),
        (recovery, "[Recover a GPU](../tasks/recover-a-gpu.md)"),
        (layout, "[Partition a GPU](../tasks/partition-a-gpu.md)"),
    ):
        definition = module.definition()
        name = definition["spec"]["names"]["kind"].lower()
        yield PROJECT / f"docs/reference/{name}.md", "\n".join(_reference(definition, page))
    yield PROJECT / "docs/reference/metric-list.md", "\n".join(_metrics_reference())
    yield PROJECT / "docs/reference/clusterpolicy.md", "\n".join(_policy_reference())
    yield PROJECT / "docs/reference/physicalgpu.md", "\n".join(_physical_reference())
    yield PROJECT / "docs/reference/chart-values.md", "\n".join(_chart_reference())


def _policy_reference() -> Iterator[str]:
    yield f"<!-- {_NOTICE} -->\n# ClusterPolicy reference\n"
    yield "`gpuyard.dev/v1alpha1`, cluster-scoped, short name `gpupolicy`. See [The policy](../concepts/cluster-policy.md).\n"
    schema = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    fields = {part: dict(fields_of(schema[part])) for part in ("spec", "status")}
    idle = {path for path in fields["spec"] if any(f"{path}.".startswith(f"{p}.") for p in UNUSED_FIELDS)}
    yield from _table("Spec", schema["spec"], {p: f for p, f in fields["spec"].items() if p not in idle})
    yield from _table("Status", schema["status"], fields["status"])
    yield from _table(
        "Accepted, with no effect",
        schema["spec"],
        {path: field for path, field in fields["spec"].items() if path in idle},
        "They are checked, so that a policy of Intel's applies, and are named in `status.ignoredFields`.\n",
    )


def _physical_reference() -> Iterator[str]:
    yield f"<!-- {_NOTICE} -->\n# PhysicalGPU reference\n"
    yield "`gpuyard.dev/v1alpha1`, cluster-scoped, short name `pgpu`. See [Inventory](../concepts/inventory.md).\n"
    status = physical.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
    yield from _table("Status", status, {path: f for path, f in fields_of(status) if "description" in f})


def _reference(definition: Json, page: str) -> Iterator[str]:
    yield f"<!-- {_NOTICE} -->\n# {definition['spec']['names']['kind']} reference\n"
    yield f"`gpuyard.dev/v1alpha1`, cluster-scoped. See {page}.\n"
    schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    for part in ("spec", "status"):
        yield from _table(part.title(), schema[part], dict(fields_of(schema[part])))


def _metrics_reference() -> Iterator[str]:
    yield f"<!-- {_NOTICE} -->\n# GPU metrics reference\n\nSee [Metrics](metrics.md).\n"
    yield "| Metric | More labels | Meaning |\n|---|---|---|"
    labels = {family: ", ".join(map(_code, names)) for family, names in gpu.DERIVED.items()}
    for family, source in gpu.MEASURED.items():
        labels[family] = (
            f"`{source[0]}`: {', '.join(map(_code, source[1]))}" if isinstance(source, tuple) else ""
        )
    yield from (f"| `{family.name}` | {more} | {family.help} |" for family, more in labels.items())
    yield ""


def _table(title: str, root: Json, fields: dict[str, Json], *lead: str) -> Iterator[str]:
    yield from (f"## {title}\n", *lead, _HEAD)
    everything = dict(fields_of(root))
    for path, field in fields.items():
        if not any(part in path for part in (*_STANDARD, *_REPEATED)):
            parent_path, _, name = path.rpartition(".")
            parent = everything.get(parent_path.removesuffix("[]"), root)
            required = name in parent.get("items", parent).get("required", ())
            default = "required" if required else _code(field["default"]) if "default" in field else ""
            rules = field.get("x-kubernetes-validations", ())
            said = [
                f"`{r['fieldPath'][1:]}`: {r['message']}" if "fieldPath" in r else r["message"] for r in rules
            ]
            meaning = field.get("description", "") + (f" Checked: {'; '.join(said)}." if said else "")
            yield f"| `{path}` | {_type(field)} | {default} | {meaning.strip()} |"
    yield ""


def _chart_reference() -> Iterator[str]:
    yield f"<!-- {_NOTICE} -->\n# Chart values\n"
    yield f"For `charts/gpuyard`. See [Installing](../getting-started/install.md).\n\n{_HEAD}"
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
    return f"`{value if value and isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    run_main(generate)
