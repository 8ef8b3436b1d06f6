"""How a node offers its GPUs."""

from collections.abc import Mapping
from enum import StrEnum

from gpuyard.api.names import DOMAIN

MODE_LABEL = f"{DOMAIN}/mode"


class Mode(StrEnum):
    DRA = "dra"
    DP = "dp"
    NONE = "none"


class ByPath(StrEnum):
    """Which of /dev/dri/by-path a container gets from the device plugin."""

    SINGLE = "single"
    ALL = "all"
    NONE = "none"


def labelled_mode(labels: Mapping[str, str]) -> Mode | None:
    """None if the node has no such label, or one that names no mode."""
    return Mode.__members__.get(labels[MODE_LABEL].upper()) if MODE_LABEL in labels else None


class MigStrategy(StrEnum):
    """What partitions are offered as in device plugin mode."""

    NONE = "none"
    SINGLE = "single"
    """Whole GPUs, if the node has no other kind of device."""
    MIXED = "mixed"
    """A resource for each profile."""
