"""Keeps the labels that the agent needs on its namespace. Helm cannot label the namespace of its release."""

import json
from collections.abc import Mapping
from contextlib import suppress

from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.kube.objects import KubeObject

_ADDED_ANNOTATION = f"{DOMAIN}/added-labels"
"""Records the labels that the controller has added, so that it removes only those."""
_ANNOTATION_VERSION = 1


def label_patch(namespace: KubeObject, wanted: Mapping[str, str]) -> Json | None:
    """Return the merge patch that gives the namespace the wanted labels, or None if there is nothing to do.

    A label that somebody else has set is never changed or removed.
    """
    metadata = namespace["metadata"]
    labels = metadata.get("labels", {})
    added = _added_labels(metadata.get("annotations", {}).get(_ADDED_ANNOTATION, ""))
    still_ours = {key for key, value in added.items() if labels.get(key) == value}
    to_set = {key: value for key, value in wanted.items() if key in still_ours or key not in labels}
    if to_set == added and to_set.items() <= labels.items():
        return None
    record = json.dumps({"version": _ANNOTATION_VERSION, "labels": to_set}, sort_keys=True)
    return {
        "metadata": {
            "resourceVersion": metadata["resourceVersion"],
            "labels": dict.fromkeys(still_ours) | to_set,
            "annotations": {_ADDED_ANNOTATION: record if to_set else None},
        }
    }


def _added_labels(annotation: str) -> dict[str, str]:
    """An annotation that is absent or damaged records no label."""
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        return {**json.loads(annotation)["labels"]}
    return {}
