"""The ways in which a node can advertise its GPUs."""

from collections.abc import Mapping
from enum import StrEnum

from gpuyard.api.names import DOMAIN

MODE_LABEL = f"{DOMAIN}/mode"
"""A node label that overrides the policy's `resourceRegistration` for that node."""
OBSERVED_FOR_LABEL = f"{DOMAIN}/observed-for"
"""Marks a mode label `none` as the controller's own. Its value is the vendor whose operator has the node."""


class Mode(StrEnum):
    """Whether a node advertises its GPUs through DRA, through device plugins, or not at all."""

    DRA = "dra"
    DP = "dp"
    NONE = "none"


class ByPath(StrEnum):
    """Which entries of /dev/dri/by-path a container gets from the device plugin."""

    SINGLE = "single"
    ALL = "all"
    NONE = "none"


def labelled_mode(labels: Mapping[str, str]) -> Mode | None:
    """Return the mode that a node's label asks for, or None if the label is absent or names no mode."""
    return Mode.__members__.get(labels[MODE_LABEL].upper()) if MODE_LABEL in labels else None


class MigStrategy(StrEnum):
    """The extended resources under which MIG instances are advertised in device plugin mode."""

    NONE = "none"
    SINGLE = "single"
    """Instances are advertised as whole GPUs, if the node has no other kind of device."""
    MIXED = "mixed"
    """Each MIG profile has its own extended resource."""
