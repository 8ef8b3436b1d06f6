"""A PhysicalGPU's status. What is unknown is absent."""

from typing import Annotated, Literal

from pydantic import Field

from gpuyard.api.fields import Conditions, Model, Text
from gpuyard.api.health import MAX_FAULTS
from gpuyard.api.physicalgpu.names import BindingMode, ManagementState, Phase
from gpuyard.domain.physicalgpu_status import MAX_PROFILES

_Hex = Annotated[str, Field(max_length=4, pattern="^[0-9a-f]{4}$")]


class Notice(Model):
    reason: Text
    """That of its Event."""
    message: Annotated[str, Field(max_length=1024)]
    """With the fix."""


class NodeInfo(Model):
    node_name: Text | None = None
    """Where the card was found."""
    bare_metal: bool | None = None
    """Whether the CPU shows no hypervisor. Absent where that cannot be told."""
    machine: Text | None = None
    """The computer's product name."""
    os: Text | None = None
    """`ID` and `VERSION_ID` from its os-release, as `ubuntu 24.04`."""
    kernel: Text | None = None
    """Its release."""
    notices: Annotated[list[Notice], Field(max_length=16)] | None = None
    """What the node or the cluster lacks."""
    gpu_count: int | None = None
    """How many PhysicalGPUs the node has."""
    revision: Text | None = None
    """The same on all of them once the agent has written a change to each."""


class Identity(Model):
    of: Literal["Card", "Slot"] | None = None
    """`Slot` if the card has neither serial nor UUID, so that a like-for-like swap goes unseen."""
    serial: Text | None = None
    """The board's. Two GPUs may share one."""
    chassis_serial: Text | None = None
    """Several nodes may share one."""


class PciClass(Model):
    code: _Hex | None = None
    """Base class and subclass, such as `0302`."""


class PciId(Model):
    id: _Hex | None = None
    """Without `0x`."""


class PciInfo(Model):
    address: Text | None = None
    """Such as `0000:3b:00.0`."""
    class_: PciClass | None = Field(None, alias="class")
    vendor: PciId | None = None
    device: PciId | None = None
    subsystem_vendor: PciId | None = None
    subsystem_device: PciId | None = None
    root: Text | None = None
    """The PCIe root complex."""
    numa_node: int | None = None
    """As the kernel numbers them."""


class Profile(Model):
    name: Text | None = None
    """Such as `1g.10gb`, or `vf` for SR-IOV."""
    profile_id: int | None = Field(None, alias="profileID")
    """The driver's."""
    memory_mib: int | None = Field(None, alias="memoryMiB")
    """Of one instance."""
    slice_count: int | None = None
    """How many slices one instance takes."""
    max_instances: int | None = None
    """On one card."""
    resources: Annotated[dict[str, int], Field(max_length=32)] | None = None
    """Counts, such as `multiprocessors`."""
    starts: Annotated[list[int], Field(max_length=64)] | None = None
    """The memory slices at which an instance can begin."""
    size: int | None = None
    """How many of those it takes."""


class PartitionSupport(Model):
    supported: bool
    """Also `false` while the card has never answered."""
    technology: Text | None = None
    """`MIG` or `SR-IOV`."""
    total_slices: int | None = None
    """On the whole card. For SR-IOV, the most virtual functions."""
    switchable: bool | None = None
    """Whether the mode changes without a reset."""
    profiles: Annotated[list[Profile], Field(max_length=MAX_PROFILES)] | None = None
    """Those that the driver lists."""


class Capabilities(Model):
    vendor: Text | None = None
    """`nvidia` or `intel`."""
    product_name: Text | None = None
    """As the driver spells it."""
    architecture: Text | None = None
    """Such as `Hopper`."""
    compute_api: Text | None = Field(None, alias="computeAPI")
    """`CUDA` or `oneAPI`."""
    compute_capability: Text | None = None
    """NVIDIA's only."""
    memory_mib: int | None = Field(None, alias="memoryMiB")
    """In all."""
    power_limit_min_w: int | None = None
    """The lowest that can be set."""
    power_limit_max_w: int | None = None
    """The highest."""
    partition_support: PartitionSupport | None = None


class Instance(Model):
    profile: Text
    """Its name."""
    start: int
    """Its first memory slice."""
    uuid: Text | None = None
    """Absent while it is half made."""
    compute_slices: int | None = None
    """Only for one of several devices into which an instance was split by hand."""
    in_use: bool | None = None
    """Whether a pod has it."""


class Partition(Model):
    mode: Text | None = None
    """The technology if it is on, or else `None`."""
    instances: Annotated[list[Instance], Field(max_length=64)] | None = None
    """MIG's."""
    virtual_functions: Annotated[list[Text], Field(max_length=256)] | None = None
    """Their PCI addresses."""
    layout: Text | None = None
    """The GPUPartitionLayout that it follows, or the node label as `key=value`."""
    layout_generation: int | None = None
    """The generation of that layout."""


class Sharing(Model):
    shares: int | None = None
    """Of each device, if its layout shares it by count."""
    memory_mib: int | None = Field(None, alias="memoryMiB")
    """Of one share, if by memory."""


class CurrentState(Model):
    gpu_uuid: Text | None = Field(None, alias="gpuUUID")
    """The driver's."""
    driver_version: Text | None = None
    """As the driver spells it."""
    compute_api_version: Text | None = Field(None, alias="computeAPIVersion")
    """The highest that the driver supports."""
    power_limit_current_w: int | None = None
    """The one that is set."""
    power_limit_enforced_w: int | None = None
    """The one in effect."""
    partition: Partition | None = None
    sharing: Sharing | None = None
    passthrough_only: bool | None = None
    """Whether its layout keeps it for virtual machines."""
    firmware: Annotated[dict[str, Text], Field(max_length=32)] | None = None
    """Versions by part: `vbios`, `inforom` and `gsp`, or Intel's `gsc`."""
    host_driver: bool | None = None
    """Whether the host itself has NVIDIA's user-space driver installed."""
    link_group: Text | None = None
    """The same on the GPUs that NVLink connects."""
    fabric_clique: Text | None = None
    """On an NVLink fabric."""
    virtual: bool | None = None
    """Whether it is a vGPU."""


class DriverBinding(Model):
    driver: Text | None = None
    """The kernel driver that is bound, or empty."""
    mode: BindingMode | None = None
    """What that driver is for. It does not say how a pod reaches the GPU."""
    management_state: ManagementState | None = None
    """Who has it, without naming them."""


class FaultStatus(Model):
    id: Text
    """What the annotation `gpuyard.dev/clear-faults` takes."""
    kind: Text
    """Such as `Xid` or `CoreTemperature`."""
    xid: int | None = None
    """Its number, for an Xid."""
    device: Text | None = None
    """The one MIG device that it concerns. Absent if it concerns the whole card."""
    message: Annotated[str, Field(max_length=1024)]
    """For a person."""
    since: Text
    """When it was first seen."""


class PhysicalGpuStatus(Model):
    phase: Phase | None = None
    """It follows from the conditions."""
    message: Annotated[str, Field(max_length=1024)] | None = None
    """The phase, for a person. Programs must not read it."""
    conditions: Conditions = Field([])
    """A list of meta/v1 Condition."""
    faults: Annotated[list[FaultStatus], Field(max_length=MAX_FAULTS)] | None = None
    """Oldest first. That a card is lost or hung is only in the conditions."""
    node_info: NodeInfo | None = None
    identity: Identity | None = None
    pci_info: PciInfo | None = None
    capabilities: Capabilities | None = None
    """What the card can do."""
    current_state: CurrentState | None = None
    """How it runs now or, if it does not answer, how it last did."""
    driver_binding: DriverBinding | None = None
