"""What a claim's opaque config asks for, in no vendor's words. It holds no path and no command."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntFlag, StrEnum

MPS_FOLDER = "/dev/shm/gpuyard-mps"
MPS_POD_FOLDER = "/mps"
"""An MPS pod sees its claim's part of `MPS_FOLDER` here."""
MPS_DEVICE_PREFIX = "mps-"
"""With the UID of a claim after it, this names the device that the claim's MPS pod is allocated."""
MPS_NOT_ALLOWED = (
    "MPS is not allowed in this cluster; an administrator can set nvidia.allowMPS in the ClusterPolicy"
)
"""On the host, where the agent, each claim's MPS daemon and its containers meet. It has to be in memory."""


class DeviceKind(StrEnum):
    WHOLE = "a GPU"
    PARTITION = "a partition"
    VFIO = "a VFIO device"


class VfioNodes(IntFlag):
    """Which a container gets. The numbers are in the checkpoint and in CDI names."""

    NONE = 0
    GROUP = 1
    CONTAINER = 2
    DEVICE = 4
    IOMMUFD = 8


@dataclass(frozen=True)
class MpsConfig:
    thread_percentage: int | None = None
    memory_mib: int | None = None
    device_memory_mib: Mapping[str, int] = field(default_factory=dict)
    """By UUID, or by position among the devices."""
    multi_user: bool = False


@dataclass(frozen=True)
class DeviceConfig:
    kind: str = ""
    """The vendor's word for it."""
    form: DeviceKind | None = None
    time_slice: int = 0
    """0 is the driver's own."""
    mps: MpsConfig | None = None
    prefer_iommufd: bool = False
    api_device: bool = False


@dataclass(frozen=True)
class GpuSettings:
    """Settings of a whole card. None leaves one as it is, and 0 and False are the driver's own."""

    time_slice: int | None = None
    exclusive: bool | None = None
    """Whether only one process may compute on it."""
