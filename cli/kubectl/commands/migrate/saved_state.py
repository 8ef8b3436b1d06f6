"""The state that a migration keeps in an annotation of its Node, so that it can be resumed or undone."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import MODE_LABEL
from gpuyard.api.names import DOMAIN
from gpuyard.kube.objects import Node
from gpuyard.vendors.registry import vendor_profiles

ANNOTATION = f"{DOMAIN}/before-migration"
VERSION = 1


@dataclass(frozen=True)
class SavedState:
    labels: dict[str, str | None]
    """The labels that `migrate back` restores. None means that the node did not have the label."""
    plugin_gone_at: int = 0
    """When the device plugin and its pods were first seen to have gone, in seconds since 1970."""

    @classmethod
    def of(cls, node: Node) -> Self | None:
        text = node["metadata"].get("annotations", {}).get(ANNOTATION)
        if not text:
            return None
        with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            stored = json.loads(text)
            if stored["version"] == VERSION:
                # Whoever can annotate the Node must not get other labels set with the rights of our user.
                restorable = (MODE_LABEL, *device_plugin_switch_labels())
                labels = {key: value for key, value in stored["labels"].items() if key in restorable}
                return cls(labels, int(stored.get("pluginGone", 0)))
        raise GpuyardError(
            f"the node's annotation {ANNOTATION} cannot be read; "
            "if you remove it, `migrate back` puts the node in dp mode"
        )


def device_plugin_switch_labels() -> list[str]:
    """Return the node labels by which the vendors' operators turn their device plugins on and off."""
    labels = (profile.upstream.device_plugin_switch_label for profile in vendor_profiles().values())
    return list(filter(None, labels))


def annotation_patch(state: SavedState | None) -> Json:
    """Return the annotations for a merge patch that stores the state or, for None, removes it."""
    if state is None:
        return {ANNOTATION: None}
    stored = {"version": VERSION, "labels": state.labels, "pluginGone": state.plugin_gone_at}
    return {ANNOTATION: json.dumps(stored)}
