"""`make generate`: writes the CRDs, manifests, dashboards, alerts and reference pages from their sources."""

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from e2e.sandbox import programs
from e2e.sandbox.chart import CHART, render
from e2e.sandbox.commands import run_main
from e2e.sandbox.programs import PROJECT
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.crds import definitions
from gpuyard.controller.clusterpolicy.components import alerts
from hack import agent_settings
from hack.chart_vendors import chart_vendors
from hack.dashboards import dashboards
from hack.reference_pages import reference_pages

_NOTICE = "Made by `make generate`; do not edit."


def generate() -> None:
    programs.install()  # Rendering the chart needs Helm.
    for path, text in generated_files():
        path.write_text(text)


def generated_files() -> Iterator[tuple[Path, str]]:
    """Yield each file's path and text. The chart's own files come first, since the rendering reads them."""
    for definition in definitions().values():
        yield CHART / f"crds/{definition['spec']['names']['plural']}.yaml", _yaml(definition)
    yield CHART / "vendors.yaml", _yaml(chart_vendors())
    for name, dashboard in dashboards().items():
        text = json.dumps(dashboard | {"description": _NOTICE}, indent=1)
        yield CHART / f"dashboards/{name}.json", f"{text}\n"
    yield PROJECT / "deploy/gpuyard.yaml", f"# {_NOTICE}\n{render('--set=policy.create=false')}"
    default_policy = PolicySpec.model_validate({"resourceRegistration": "dra"})
    yield PROJECT / agent_settings.PATH, agent_settings.source(default_policy)
    groups = alerts.groups(default_policy)
    yield PROJECT / "deploy/prometheus/rules.yaml", _yaml({"groups": groups})
    for name, text in reference_pages():
        yield PROJECT / "docs/reference" / name, f"<!-- {_NOTICE} -->\n{text}"


def _yaml(document: object) -> str:
    return f"# {_NOTICE}\n{yaml.safe_dump(document, sort_keys=False, width=110)}"


if __name__ == "__main__":
    run_main(generate)
