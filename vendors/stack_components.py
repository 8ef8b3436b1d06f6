"""Describes the components that a vendor's operator, a vendor's chart or a cloud runs on a GPU node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

SWITCHED_ON = "true"
SWITCHED_OFF = "false"
ADVERTISES_GPUS = "advertises the same GPUs, so the agent advertises none"
"""How every other device plugin and DRA driver clashes with the agent."""
_PAUSED = "paused-for-"


class Role(StrEnum):
    """What a component does. The value is its name in a sentence."""

    DEVICE_PLUGIN = "device plugin"
    DRA_DRIVER = "DRA driver"
    COMPUTE_DOMAIN_DRIVER = "compute domain driver"
    MPS_DAEMON = "MPS daemon"
    FEATURE_DISCOVERY = "feature discovery"
    MIG_MANAGER = "MIG manager"
    DCGM = "DCGM host engine"
    EXPORTER = "metrics exporter"
    VALIDATOR = "validator"
    NODE_STATUS_EXPORTER = "node status exporter"
    TOOLKIT = "container toolkit"
    DRIVER = "driver"
    SANDBOX_DEVICE_PLUGIN = "sandbox device plugin"
    SANDBOX_VALIDATOR = "sandbox validator"
    VFIO_MANAGER = "VFIO manager"
    VGPU_MANAGER = "vGPU manager"
    VGPU_DEVICE_MANAGER = "vGPU device manager"
    KATA_MANAGER = "Kata manager"
    CC_MANAGER = "confidential computing manager"

    @property
    def advertises_gpus(self) -> bool:
        return self in (Role.DEVICE_PLUGIN, Role.DRA_DRIVER)


@dataclass(frozen=True)
class StackComponent:
    """One kind of per-node pod of another GPU stack."""

    role: Role
    name_pattern: str
    """Is found, by a search, in the name of its DaemonSet, of one of its containers, or of an image."""
    switch_label: str | None = None
    """The node label by which the vendor's operator runs it on a node. Two components may share one."""
    app: str | None = None
    """The label `app` of the operator's pods, which finds them even after their DaemonSet has gone."""
    clash: str | None = None
    """What goes wrong beside our agent, as a clause that follows `it`. None means that it may stay."""
    only_container: str | None = None
    """If this is given, the component's pods have one container, with this name."""

    def is_switched_on(self, node_labels: Mapping[str, str]) -> bool:
        """Return whether the node's label lets the operator run the component, now or after a pause.

        The label stays on the node when the operator is removed, so it does not show that anything runs.
        """
        value = node_labels.get(self.switch_label or "", "")
        return value == SWITCHED_ON or value.startswith(_PAUSED)


@dataclass(frozen=True)
class OperatorConventions:
    """How a vendor's operator decides on which nodes it turns its switch labels on."""

    api_group: str
    """The group of the resources that own the operator's DaemonSets."""
    gpu_node_labels: Sequence[str]
    """It takes a node as soon as Node Feature Discovery has set one of these labels to `true`."""
    opt_out_label: str
    """It leaves a node alone on which this label is `false`."""
