"""`make roles`: the verbs that the chart gives its daemons, and that a run of the tests has not used."""

import json
from pathlib import Path

import typer
import yaml

from e2e.sandbox import chart
from e2e.sandbox.commands import run_main
from gpuyard.api.errors import GpuyardError

# Only an access review or the kubelet asks about these, so no request names them.
_NOT_REQUESTS = ("physicalgpus/journal", "physicalgpus/metrics", "resourceclaims/binding", "nodes/pods")


def unused(folder: Path) -> None:
    """`folder` was AUDIT_DIR during the run."""
    used = {tuple(own) for file in folder.glob("*.json") for own in json.loads(file.read_text())}
    items = [item for item in yaml.safe_load_all(chart.render()) if item]
    rules = {(item["kind"], item["metadata"]["name"]): item.get("rules", ()) for item in items}
    granted = {
        (subject["name"], verb, resource)
        for binding in (item for item in items if "roleRef" in item)
        for subject in binding["subjects"]
        for rule in rules[binding["roleRef"]["kind"], binding["roleRef"]["name"]]
        for resource in rule["resources"]
        for verb in rule["verbs"]
        if resource not in _NOT_REQUESTS
    }
    if spare := sorted(granted - used):
        raise GpuyardError("no test used:\n" + "\n".join(map(" ".join, spare)))
    print(f"The tests used all {len(granted)} pairs of a verb and a resource")


if __name__ == "__main__":
    run_main(lambda: typer.run(unused))
