"""The models of a GPUFirmwareUpdate, and its CustomResourceDefinition. The fields are those of Intel's."""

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
"""While it runs. Changing one afterwards starts it anew."""
MAX_NODES = 5000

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
    """As `xpu-smi` names it."""
    filename: FileName
    """Under `/fwupdate`."""
    checksum: Annotated[str, Field(max_length=71, pattern="^sha256:[0-9a-f]{64}$")] | None = None
    """Checked before any node is touched, and again on each."""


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
    """With the files and `update.sh` under `/fwupdate`, and a shell."""
    files: list[File] = Field(
        min_length=1, max_length=16, json_schema_extra=schema_extensions(keys=("filename",))
    )
    """Flashed in this order."""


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
    """One node first, or as many at once as the budget allows."""
    updater_image: RequiredImage
    """With `xpu-smi`."""
    content: Content
    pci_device_id: DeviceId = Field(alias="pciDeviceID")
    """Only nodes that have such a card are touched."""
    node_selector: Labels = Field({})
    """Of those."""
    tolerations: list[Toleration] = Field([], max_length=64)
    """Accepted. The Jobs tolerate everything."""
    image_pull_secret: NameOrEmpty | None = None
    """In the controller's namespace."""
    update_taint: LabelKey = "gpufirmware-update"
    """Put on a node, with `NoSchedule`, beside the cordon."""
    amc_credentials_secret: NameOrEmpty | None = None
    """In the controller's namespace, with `username` and `password`."""
    hold_after_canary: bool = False
    """Wait after the canary, until this is set back."""
    insecure_skip_tls_verify: bool | None = Field(None, alias="insecureSkipTLSVerify")
    """Accepted. Images are pulled by the nodes, under their own settings."""
    pod_deletion: EvictionRules = EvictionRules()
    """What the evictions from a node may destroy."""
    drain_timeout_seconds: Seconds = 0
    """For a node's GPU pods to go. 0 waits for ever."""
    timeout_seconds: Annotated[Seconds, Field(ge=1)] = 3600
    """For a node's Job."""


class NodeInfos(Model):
    all_nodes: _Names = Field([])
    """Chosen once, at the start."""
    pending_nodes: _Names = Field([])
    """Not touched yet."""
    draining_nodes: _Names = Field([])
    """Cordoned."""
    updating_nodes: _Names = Field([])
    """Being flashed or validated."""
    completed_nodes: _Names = Field([])
    """Done."""
    error_nodes: _Names = Field([])
    """Failed, and uncordoned."""
    jobs: _Names = Field([])
    """They go with this object."""


class FirmwareStatus(Model):
    state: FirmwareState = FirmwareState.CHECKING
    """Empty while the content is checked."""
    revision: Text | None = None
    """Of the spec that the rest describes."""
    messages: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=50)
    """What blocks each node, and what has failed."""
    node_infos: NodeInfos = NodeInfos()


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
    idle = f"!(oldSelf.?status.?state.orValue('') in {_RUNNING})"
    fixed = [
        cel_rule(
            f"{idle} || {cel_unchanged(name)}",
            f"{name} cannot change while the update runs",
        )
        for name in IMMUTABLE_WHILE_RUNNING
    ]
    schema = resource_schema("A firmware update of Intel GPUs.", FirmwareSpec, FirmwareStatus, *fixed)
    names = {"kind": "GPUFirmwareUpdate", "plural": "gpufirmwareupdates", "shortNames": ["gpufw"]}
    return cluster_resource(names, schema, _COLUMNS, [("Message", "string", ".status.messages[0]")])
