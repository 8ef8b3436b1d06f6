"""The models of a GPUFirmwareUpdate and its CustomResourceDefinition, with the fields of Intel's operator."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from gpuyard.api.clusterpolicy.scheduling import Toleration
from gpuyard.api.eviction import EvictionRules
from gpuyard.api.fields import (
    DeviceId,
    Image,
    LabelKey,
    Labels,
    Model,
    NameOrEmpty,
    Seconds,
    Text,
    cel_rule,
    cel_unchanged,
    schema_extensions,
)
from gpuyard.api.json_types import Json
from gpuyard.api.schema import cluster_resource, resource_schema

FileName = Annotated[str, Field(max_length=253, pattern="^[a-zA-Z0-9_][a-zA-Z0-9._-]*$")]
RequiredImage = Annotated[Image, Field(min_length=1)]

IMMUTABLE_WHILE_RUNNING = (
    "updateMethod",
    "nodeSelector",
    "updaterImage",
    "pciDeviceID",
    "content",
    "amcCredentialsSecret",
    "updateTaint",
)
"""Changing one of these fields after an update has ended starts the update anew."""
MAX_NODES = 5000
MAX_MESSAGES = 50

_Names = Annotated[list[Text], Field(max_length=MAX_NODES)]


class FirmwareState(StrEnum):
    CHECKING = ""
    DRAINING = "draining"
    UPDATING = "updating"
    CANARY_DONE = "canary_done"
    CLEANUP = "cleanup"
    ERROR_CLEANUP = "error_cleanup"
    COMPLETED = "completed"
    ERROR = "error"


class File(Model):
    type: Literal[
        "GFX",
        "GFX_DATA",
        "GFX_CODE_DATA",
        "GFX_PSCBIN",
        "AMC",
        "FAN_TABLE",
        "VR_CONFIG",
        "OPROM_CODE",
        "OPROM_DATA",
    ]
    """The kind of firmware, as `xpu-smi` names it."""
    filename: FileName
    """The file's name under `/fwupdate` in the content image."""
    checksum: Annotated[str, Field(max_length=71, pattern="^sha256:[0-9a-f]{64}$")] | None = None
    """The file's SHA-256. It is checked before any node is touched, and again on each node."""


class Content(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "self.containerImage.contains('@sha256:') || self.files.all(file, !has(file.checksum))",
                "must be pinned by digest if any file has a checksum",
                "containerImage",
            )
        )
    )

    container_image: RequiredImage
    """An image that has a shell, and the files and `update.sh` under `/fwupdate`."""
    files: list[File] = Field(
        min_length=1, max_length=16, json_schema_extra=schema_extensions(keys=("filename",))
    )
    """The files to flash, in this order."""


class FirmwareSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "self.?amcCredentialsSecret.orValue('') != '' || self.content.files.all(f, f.type != 'AMC')",
                "is needed for a file of type AMC",
                "amcCredentialsSecret",
            )
        )
    )

    update_method: Literal["canary", "direct"]
    """`canary` flashes one node first. `direct` starts on as many nodes as the disruption budget allows."""
    updater_image: RequiredImage
    """An image that has `xpu-smi`."""
    content: Content
    """The firmware to flash."""
    pci_device_id: DeviceId = Field(alias="pciDeviceID")
    """The PCI device ID of the GPUs to flash. Only nodes that have such a GPU are touched."""
    node_selector: Labels = Field({})
    """Of the nodes that have such a GPU, flash only those with these labels."""
    tolerations: list[Toleration] = Field([], max_length=64)
    """This field is accepted and has no effect, because the Jobs tolerate every taint."""
    image_pull_secret: NameOrEmpty | None = None
    """A Secret, in the controller's namespace, with which the images are pulled."""
    update_taint: LabelKey = "gpufirmware-update"
    """The key of a `NoSchedule` taint that a node has, beside its cordon, while it is updated."""
    amc_credentials_secret: NameOrEmpty | None = None
    """A Secret, in the controller's namespace, with the `username` and `password` of the card's management
    controller (AMC).
    """
    hold_after_canary: bool = False
    """Wait after the canary node, until this is set back to false."""
    insecure_skip_tls_verify: bool | None = Field(None, alias="insecureSkipTLSVerify")
    """This field is accepted and has no effect, because the nodes pull the images under their own settings.
    """
    pod_deletion: EvictionRules = EvictionRules()
    """Which of the pods that use a node's GPUs may be evicted."""
    drain_timeout_seconds: Seconds = 0
    """How long those pods have to end. The node's update then fails. 0 waits for ever."""
    timeout_seconds: Annotated[Seconds, Field(ge=1)] = 3600
    """How long the Job that flashes a node may run."""


class NodeInfos(Model):
    all_nodes: _Names = Field([])
    """The nodes of the update. They are chosen once, at its start."""
    pending_nodes: _Names = Field([])
    """The nodes that have not been touched yet."""
    draining_nodes: _Names = Field([])
    """The nodes that are cordoned, and whose GPUs are being drained."""
    updating_nodes: _Names = Field([])
    """The nodes that are being flashed or validated."""
    completed_nodes: _Names = Field([])
    """The nodes that are done."""
    error_nodes: _Names = Field([])
    """The nodes whose update has failed. They have been uncordoned."""
    jobs: _Names = Field([])
    """The Jobs that flash the nodes. They are deleted with this object."""


class FirmwareStatus(Model):
    state: FirmwareState = FirmwareState.CHECKING
    """How far the update is. It is empty while the content is checked."""
    revision: Text | None = None
    """A digest of the spec that this status describes."""
    messages: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=MAX_MESSAGES)
    """What blocks each node, and what has failed."""
    node_infos: NodeInfos = NodeInfos()
    """The update's nodes, by how far they are."""


_RUNNING = [
    state.value
    for state in FirmwareState
    if state not in (FirmwareState.CHECKING, FirmwareState.COMPLETED, FirmwareState.ERROR)
]
_COLUMNS = (
    ("Device", "string", ".spec.pciDeviceID"),
    ("Method", "string", ".spec.updateMethod"),
    ("State", "string", ".status.state"),
    ("Age", "date", ".metadata.creationTimestamp"),
)


def definition() -> Json:
    is_idle = f"!(oldSelf.?status.?state.orValue('') in {_RUNNING})"
    immutable = [
        cel_rule(
            f"{is_idle} || {cel_unchanged(name)}",
            f"{name} cannot change while the update runs",
        )
        for name in IMMUTABLE_WHILE_RUNNING
    ]
    schema = resource_schema("A firmware update of Intel GPUs.", FirmwareSpec, FirmwareStatus, *immutable)
    names = {"kind": "GPUFirmwareUpdate", "plural": "gpufirmwareupdates", "shortNames": ["gpufw"]}
    return cluster_resource(names, schema, _COLUMNS, [("Message", "string", ".status.messages[0]")])
