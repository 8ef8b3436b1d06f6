"""What a claim's opaque config asks for, in vendor-neutral terms. It contains no path and no command."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntFlag, StrEnum

MPS_FOLDER = "/dev/shm/gpuyard-mps"
"""The host folder that the agent, each claim's MPS daemon and its clients share. It must be in memory."""
MPS_POD_FOLDER = "/mps"
"""Where an MPS pod sees its own claim's part of `MPS_FOLDER`."""
MPS_DEVICE_PREFIX = "mps-"
"""Followed by a claim's UID, this names the device that is allocated to that claim's MPS pod."""
MPS_NOT_ALLOWED = (
    "MPS is not allowed in this cluster; an administrator can set nvidia.allowMPS in the ClusterPolicy"
)


class DeviceKind(StrEnum):
    """The kind of device that a config applies to. The values are used in error messages."""

    WHOLE = "a GPU"
    PARTITION = "a partition"
    VFIO = "a VFIO device"


class VfioNodes(IntFlag):
    """Which VFIO device nodes a container gets. The numbers are stored in the checkpoint and in CDI names."""

    NONE = 0
    GROUP = 1
    CONTAINER = 2
    DEVICE = 4
    IOMMUFD = 8


@dataclass(frozen=True)
class MpsConfig:
    """The settings of NVIDIA's Multi-Process Service (MPS), with which a claim's containers share a GPU."""

    thread_percentage: int | None = None
    memory_mib: int | None = None
    device_memory_mib: Mapping[str, int] = field(default_factory=dict)
    """Memory limits for single devices, by UUID or by position among the claim's devices."""
    multi_user: bool = False


@dataclass(frozen=True)
class DeviceConfig:
    """One parsed opaque config."""

    kind: str = ""
    """The config's `kind`, as the vendor spells it."""
    form: DeviceKind | None = None
    time_slice: int = 0
    """The length of a time slice, as the driver numbers them. 0 is the driver's default."""
    mps: MpsConfig | None = None
    prefer_iommufd: bool = False
    api_device: bool = False


@dataclass(frozen=True)
class GpuSettings:
    """Settings of a whole GPU. None leaves a setting unchanged; 0 and False are the driver's defaults."""

    time_slice: int | None = None
    exclusive: bool | None = None
    """Whether only one process at a time may compute on the GPU."""
