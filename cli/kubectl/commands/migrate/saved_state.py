"""What a migration keeps on its Node, so that it can be run again or undone."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import MODE_LABEL
from gpuyard.api.names import DOMAIN

ANNOTATION = f"{DOMAIN}/before-migration"
VERSION = 1
OPERATORS_SWITCH = "nvidia.com/gpu.deploy.device-plugin"


@dataclass(frozen=True)
class SavedState:
    labels: dict[str, str | None]
    """Those that the way back restores."""
    plugin_gone: int = 0
    """When the plugin and its pods were first seen to have gone, in seconds since 1970."""

    @classmethod
    def of(cls, node: Json) -> Self | None:
        if not (text := node["metadata"].get("annotations", {}).get(ANNOTATION)):
            return None
        with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            if (noted := json.loads(text))["version"] == VERSION:
                labels = {
                    key: own for key, own in noted["labels"].items() if key in (MODE_LABEL, OPERATORS_SWITCH)
                }
                return cls(labels, int(noted.get("pluginGone", 0)))
        raise GpuyardError(
            f"its annotation {ANNOTATION} cannot be read; without it, the way back is to dp mode"
        )


def annotation_patch(note: SavedState | None) -> Json:
    """As a patch."""
    return {
        ANNOTATION: note
        and json.dumps({"version": VERSION, "labels": note.labels, "pluginGone": note.plugin_gone})
    }
