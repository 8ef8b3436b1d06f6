"""The labels that the agent's namespace needs. Helm cannot put them on the one that holds its release."""

import json
from collections.abc import Mapping
from contextlib import suppress

from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN

_ADDED = f"{DOMAIN}/added-labels"
_VERSION = 1


def label_patch(namespace: Json, wanted: Mapping[str, str]) -> Json | None:
    """A label that somebody else has set is neither changed nor, later, removed."""
    metadata = namespace["metadata"]
    labels, added = metadata.get("labels", {}), _added(metadata.get("annotations", {}).get(_ADDED, ""))
    ours = {key for key, value in added.items() if labels.get(key) == value}
    kept = {key: value for key, value in wanted.items() if key in ours or key not in labels}
    if kept == added and kept.items() <= labels.items():
        return None
    note = json.dumps({"version": _VERSION, "labels": kept}, sort_keys=True) if kept else None
    changes = {"labels": dict.fromkeys(ours) | kept, "annotations": {_ADDED: note}}
    return {"metadata": {"resourceVersion": metadata["resourceVersion"], **changes}}


def _added(note: str) -> dict[str, str]:
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        return {**json.loads(note)["labels"]}
    return {}
