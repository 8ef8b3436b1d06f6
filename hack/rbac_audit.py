"""`make roles`: finds the verbs that the chart grants its daemons, and that no test has used."""

import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import typer
import yaml

from e2e.sandbox import chart
from e2e.sandbox.commands import run_main
from gpuyard.api.errors import GpuyardError

# These exist only for access reviews and for the kubelet's authorizer, so no request to the API names them.
_NOT_REQUESTS = ("physicalgpus/journal", "physicalgpus/metrics", "resourceclaims/binding", "nodes/pods")


def check_roles(folder: Path) -> None:
    """Fail if a granted verb is in none of the audit files in `folder`, the AUDIT_DIR of a test run."""
    used = {tuple(request) for file in folder.glob("*.json") for request in json.loads(file.read_text())}
    granted = set(_granted())
    unused = sorted(granted - used)
    if unused:
        lines = "\n".join(map(" ".join, unused))
        raise GpuyardError(f"the chart grants these, and no test has used them:\n{lines}")
    print(f"The tests used all {len(granted)} pairs of a verb and a resource")


def _granted() -> Iterator[tuple[str, str, str]]:
    """Yield each account, verb and resource that the chart's bindings grant."""
    items = [item for item in yaml.safe_load_all(chart.render()) if item]
    rules = {(item["kind"], item["metadata"]["name"]): item.get("rules", ()) for item in items}
    for binding in (item for item in items if "roleRef" in item):
        accounts = [subject["name"] for subject in binding["subjects"]]
        for rule in rules[binding["roleRef"]["kind"], binding["roleRef"]["name"]]:
            resources = [resource for resource in rule["resources"] if resource not in _NOT_REQUESTS]
            yield from product(accounts, rule["verbs"], resources)


if __name__ == "__main__":
    run_main(lambda: typer.run(check_roles))
