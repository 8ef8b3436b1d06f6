"""The state that a migration keeps in an annotation of its Node, so that it can be resumed or undone."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import MODE_LABEL, OBSERVED_FOR_LABEL, Mode
from gpuyard.api.names import DOMAIN
from gpuyard.cli.kubectl.commands.migrate.offer import NodeOffer
from gpuyard.kube.objects import Node
from gpuyard.vendors.other_stacks import clashing_switch_labels

ANNOTATION = f"{DOMAIN}/before-migration"
VERSION = 2


class Step(StrEnum):
    """How far a node is. `migrate start` goes through the first three, and `migrate back` the others."""

    STOPPING = "stopping"
    """The other stack's components are being taken off the node."""
    STARTING = "starting"
    """The node has its new mode, and has not been checked yet."""
    DONE = "done"
    WITHDRAWING = "withdrawing"
    """The agent is withdrawing what it advertises."""
    RESTORED = "restored"
    """The node has its earlier labels, and has not been checked yet."""


class Source(StrEnum):
    """What served the node's GPUs before the migration."""

    DEVICE_PLUGIN = "devicePlugin"
    DRA_DRIVER = "draDriver"
    UNSPECIFIED = "unspecified"
    """The agent served them, or a plugin whose pod is not recognized. The saved mode tells which."""


def _no_offer() -> NodeOffer:
    return NodeOffer({}, {})


@dataclass(frozen=True)
class SavedState:
    """The defaults say what a state of version 1 meant."""

    labels: dict[str, str | None]
    """The labels that `migrate back` restores. None means that the node did not have the label."""
    plugin_gone_at: int = 0
    """When the device plugin and its pods were first seen to have gone, in seconds since 1970."""
    target: Mode = Mode.DRA
    step: Step = Step.STARTING
    source: Source = Source.UNSPECIFIED
    offer: NodeOffer = field(default_factory=_no_offer)
    """What the node offered before the migration."""
    required: NodeOffer = field(default_factory=_no_offer)
    """What the node must offer for the present move to count as finished."""
    partitions: str = ""
    """A digest of the partitions that the GPUs had, and of the label that asked for them."""

    @classmethod
    def of(cls, node: Node) -> Self | None:
        text = node["metadata"].get("annotations", {}).get(ANNOTATION)
        if not text:
            return None
        with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            return cls._from_json(json.loads(text))
        raise GpuyardError(
            f"the annotation {ANNOTATION} of {node['metadata']['name']} cannot be read; "
            "if you remove it, `migrate back` puts the node in dp mode"
        )

    @classmethod
    def _from_json(cls, stored: Json) -> Self:
        # Whoever can annotate the Node must not get other labels set with the rights of our user.
        restorable = (MODE_LABEL, OBSERVED_FOR_LABEL, *clashing_switch_labels())
        labels = {key: value for key, value in stored["labels"].items() if key in restorable}
        plugin_gone_at = int(stored.get("pluginGone", 0))
        if not all(isinstance(value, str | None) for value in labels.values()):
            raise TypeError
        if stored["version"] == 1:
            return cls(labels, plugin_gone_at)
        if stored["version"] != VERSION or stored["target"] == Mode.NONE:
            raise ValueError
        return cls(
            labels,
            plugin_gone_at,
            target=Mode(stored["target"]),
            step=Step(stored["step"]),
            source=Source(stored["source"]),
            offer=NodeOffer.from_json(stored["offer"]),
            required=NodeOffer.from_json(stored["required"]),
            partitions=str(stored["partitions"]),
        )

    def is_moving_to(self, target: Mode) -> bool:
        return self.target is target and self.step in (Step.STOPPING, Step.STARTING)


def annotation_patch(state: SavedState | None) -> Json:
    """Return the annotations for a merge patch that stores the state or, for None, removes it."""
    if state is None:
        return {ANNOTATION: None}
    stored = {
        "version": VERSION,
        "labels": state.labels,
        "pluginGone": state.plugin_gone_at,
        "target": state.target,
        "step": state.step,
        "source": state.source,
        "offer": state.offer.to_json(),
        "required": state.required.to_json(),
        "partitions": state.partitions,
    }
    return {ANNOTATION: json.dumps(stored, separators=(",", ":"))}
