"""The labels that the agent's namespace needs. Helm cannot put them on the one that holds its release."""

from collections.abc import Mapping

from gpuyard.api.attributes import DOMAIN
from gpuyard.kube.client import Json

_ADDED = f"{DOMAIN}/added-labels"


def label_patch(namespace: Json, wanted: Mapping[str, str]) -> Json | None:
    """A label that somebody else has set is neither changed nor, later, removed."""
    metadata = namespace["metadata"]
    labels, noted = metadata.get("labels", {}), metadata.get("annotations", {}).get(_ADDED, "")
    added = {key: value for key, _, value in (pair.partition("=") for pair in noted.split(",") if pair)}
    ours = {key for key, value in added.items() if labels.get(key) == value}
    kept = {key: value for key, value in wanted.items() if key in ours or key not in labels}
    if kept == added and kept.items() <= labels.items():
        return None
    note = ",".join(f"{key}={value}" for key, value in sorted(kept.items()))
    changes = {"labels": dict.fromkeys(ours) | kept, "annotations": {_ADDED: note or None}}
    return {"metadata": {"resourceVersion": metadata["resourceVersion"], **changes}}
