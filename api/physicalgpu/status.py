"""The models of a PhysicalGPU's status. A value that is unknown is left out."""

from typing import Annotated, Literal

from pydantic import Field

from gpuyard.api.fields import Conditions, Model, Text
from gpuyard.api.health import MAX_EVIDENCE, MAX_FAULTS
from gpuyard.api.modes import MigStrategy
from gpuyard.api.physicalgpu.names import MAX_PROFILES, BindingMode, ManagementState, Phase

_Hex = Annotated[str, Field(max_length=4, pattern="^[0-9a-f]{4}$")]


class Notice(Model):
    reason: Text
    """The reason of the Event that reported this problem, such as `CDIDisabled`."""
    message: Annotated[str, Field(max_length=1024)]
    """What is missing, and how to fix it."""


class NodeInfo(Model):
    node_name: Text | None = None
    """The name of the node on which the GPU was found."""
    bare_metal: bool | None = None
    """Whether the node's CPU reports no hypervisor. It is absent where the agent cannot tell."""
    machine: Text | None = None
    """The product name of the node's hardware."""
    os: Text | None = None
    """The node's operating system, as `ID` and `VERSION_ID` from its os-release file, such as `ubuntu 24.04`.
    """
    kernel: Text | None = None
    """The release of the node's kernel."""
    boot_id: Text | None = Field(None, alias="bootID")
    """The ID of the node's boot in which the agent wrote this status."""
    notices: Annotated[list[Notice], Field(max_length=16)] | None = None
    """Features or settings that the agent needs, and that the node or the cluster lacks."""
    gpu_count: int | None = None
    """The number of PhysicalGPUs that the node has."""
    revision: Text | None = None
    """Identifies one update of the node's PhysicalGPUs. They all have the same value once the agent has
    written that update to each of them.
    """


class Identity(Model):
    of: Literal["Card", "Slot"] | None = None
    """`Card` if the GPU has a serial or a UUID. `Slot` if it has neither, in which case a swap for a card of
    the same model goes unnoticed.
    """
    serial: Text | None = None
    """The serial number of the board. Two GPUs on one board have the same serial."""
    chassis_serial: Text | None = None
    """The serial number of the chassis. Several nodes may be in one chassis."""


class PciClass(Model):
    code: _Hex | None = None
    """The PCI base class and subclass in hexadecimal, such as `0302`."""


class PciId(Model):
    id: _Hex | None = None
    """The PCI ID as four hexadecimal digits, without `0x`."""


class PciInfo(Model):
    address: Text | None = None
    """The GPU's PCI address, such as `0000:3b:00.0`."""
    class_: PciClass | None = Field(None, alias="class")
    """The GPU's PCI class."""
    vendor: PciId | None = None
    """The GPU's PCI vendor."""
    device: PciId | None = None
    """The GPU's PCI device, which identifies its model."""
    subsystem_vendor: PciId | None = None
    """The PCI subsystem vendor, which is the maker of the board."""
    subsystem_device: PciId | None = None
    """The PCI subsystem device, which identifies the board."""
    root: Text | None = None
    """The PCIe root complex that the GPU is attached to."""
    numa_node: int | None = None
    """The GPU's NUMA node, as the kernel numbers it."""


class Profile(Model):
    name: Text | None = None
    """The name of the partition profile, such as `1g.10gb` for MIG or `vf` for SR-IOV."""
    profile_id: int | None = Field(None, alias="profileID")
    """The driver's ID for this profile."""
    memory_mib: int | None = Field(None, alias="memoryMiB")
    """The memory of one instance of this profile, in MiB."""
    slice_count: int | None = None
    """The number of the GPU's compute slices that one instance of this profile takes."""
    max_instances: int | None = None
    """The largest number of instances of this profile that fit on one GPU."""
    resources: Annotated[dict[str, int], Field(max_length=32)] | None = None
    """The number of each hardware unit, such as `multiprocessors`, in one instance of this profile."""
    starts: Annotated[list[int], Field(max_length=64)] | None = None
    """The memory slices at which an instance of this profile can start."""
    size: int | None = None
    """The number of memory slices that one instance of this profile takes."""


class PartitionSupport(Model):
    supported: bool
    """Whether the GPU can be partitioned. It is also `false` until the GPU has first responded."""
    technology: Text | None = None
    """How the GPU is partitioned: `MIG` or `SR-IOV`."""
    total_slices: int | None = None
    """The number of compute slices in the whole GPU. For SR-IOV, the largest number of virtual functions."""
    switchable: bool | None = None
    """Whether partitioning can be turned on and off without a reset of the GPU."""
    profiles: Annotated[list[Profile], Field(max_length=MAX_PROFILES)] | None = None
    """The partition profiles that the driver lists for this GPU."""


class Capabilities(Model):
    vendor: Text | None = None
    """The GPU's vendor, such as `nvidia` or `intel`."""
    product_name: Text | None = None
    """The GPU's product name, as the driver spells it."""
    architecture: Text | None = None
    """The GPU's architecture, such as `Hopper`."""
    compute_api: Text | None = Field(None, alias="computeAPI")
    """The API through which programs compute on the GPU, such as `CUDA` or `oneAPI`."""
    compute_capability: Text | None = None
    """The CUDA compute capability. Only NVIDIA GPUs have one."""
    memory_mib: int | None = Field(None, alias="memoryMiB")
    """The GPU's total memory, in MiB."""
    power_limit_min_w: int | None = None
    """The lowest power limit that can be set, in watts."""
    power_limit_max_w: int | None = None
    """The highest power limit that can be set, in watts."""
    partition_support: PartitionSupport | None = None
    """Whether and how the GPU can be partitioned."""


class Instance(Model):
    profile: Text
    """The name of the instance's MIG profile."""
    start: int
    """The first memory slice of the instance."""
    uuid: Text | None = None
    """The UUID of the MIG device. It is absent while the instance is only partly created."""
    compute_slices: int | None = None
    """The number of compute slices of this device. It is set only if the instance was split by hand into
    several devices.
    """
    in_use: bool | None = None
    """Whether a pod is using this instance."""


class Partition(Model):
    mode: Text | None = None
    """`MIG` or `SR-IOV` if partitioning is turned on, and otherwise `None`."""
    instances: Annotated[list[Instance], Field(max_length=64)] | None = None
    """The MIG instances that exist on the GPU."""
    virtual_functions: Annotated[list[Text], Field(max_length=256)] | None = None
    """The PCI addresses of the GPU's SR-IOV virtual functions."""
    layout: Text | None = None
    """The name of the GPUPartitionLayout that the GPU follows, or the node label that it follows, as
    `key=value`.
    """
    layout_generation: int | None = None
    """The `metadata.generation` of the GPUPartitionLayout that the GPU follows."""


class Sharing(Model):
    shares: int | None = None
    """The number of claims that can use each device, if the GPU is shared by count."""
    memory_mib: int | None = Field(None, alias="memoryMiB")
    """The memory of one share in MiB, if the GPU's layout shares it by memory."""
    by_device_plugin_config: bool | None = None
    """Whether the node's device plugin config asks for the sharing, and not a GPUPartitionLayout. If that
    config shares the GPU's MIG instances unequally, `shares` is the number for the first shared one.
    """


class DevicePluginConfig(Model):
    name: Text
    """The config's key in the ConfigMap that the policy's `nvidia.devicePluginConfigMap` names."""
    mig_strategy: MigStrategy | None = None
    """The node's MIG strategy. It is absent if the config leaves that to the policy."""
    replicas: Annotated[dict[str, int], Field(max_length=64)] | None = None
    """The number of replicas of each device, by the extended resource that it would have unshared."""
    rename_by_default: bool | None = None
    """Whether `.shared` is appended to the names of the shared resources."""
    fail_requests_greater_than_one: bool | None = None
    """Whether a container that asks for more than one replica is refused."""
    packed: bool | None = None
    """Whether the device plugin prefers the replicas of the most used device, and not of the least used."""


class CurrentState(Model):
    gpu_uuid: Text | None = Field(None, alias="gpuUUID")
    """The GPU's UUID, as the driver reports it."""
    driver_version: Text | None = None
    """The version of the GPU's driver, as the driver spells it."""
    compute_api_version: Text | None = Field(None, alias="computeAPIVersion")
    """The highest version of the compute API, such as CUDA, that the driver supports."""
    power_limit_current_w: int | None = None
    """The power limit that has been set, in watts."""
    power_limit_enforced_w: int | None = None
    """The power limit that the GPU enforces, in watts."""
    partition: Partition | None = None
    """How the GPU is partitioned now."""
    sharing: Sharing | None = None
    """How the GPU is shared among claims. It is absent if the GPU is not shared."""
    device_plugin_config: DevicePluginConfig | None = None
    """The device plugin config that the node follows. While the one that the node's label names is unusable,
    this is the last usable one, and `nodeInfo.notices` says why.
    """
    passthrough_only: bool | None = None
    """Whether the GPU's layout reserves it for passthrough to virtual machines."""
    firmware: Annotated[dict[str, Text], Field(max_length=32)] | None = None
    """The version of each firmware component: `vbios`, `inforom` and `gsp` for NVIDIA, and `gsc` for Intel.
    """
    host_driver: bool | None = None
    """Whether NVIDIA's user-space driver is installed on the host itself, as opposed to in a driver
    container.
    """
    link_group: Text | None = None
    """An ID that is the same on all the GPUs that NVLink connects to each other."""
    fabric_clique: Text | None = None
    """The clique of the NVLink fabric that the GPU belongs to, if it is on a fabric."""
    virtual: bool | None = None
    """Whether the GPU is a virtual GPU (vGPU)."""


class DriverBinding(Model):
    driver: Text | None = None
    """The kernel driver that is bound to the GPU. It is empty if none is bound."""
    mode: BindingMode | None = None
    """What the bound kernel driver is for. This does not say how a pod gets the GPU."""
    management_state: ManagementState | None = None
    """Whether gpuyard manages the GPU. It names no pod or claim."""


class FaultStatus(Model):
    id: Text
    """The ID of the fault. To clear the fault, put this ID in the annotation `gpuyard.dev/clear-faults`."""
    kind: Text
    """The kind of fault, such as `Xid` or `CoreTemperature`."""
    xid: int | None = None
    """The number of the NVIDIA Xid error, if the fault's kind is `Xid`."""
    device: Text | None = None
    """The one MIG device that the fault affects. It is absent if the fault affects the whole GPU."""
    message: Annotated[str, Field(max_length=1024)]
    """A description of the fault, for a person to read."""
    since: Text
    """When the fault was first seen."""
    action: Text | None = None
    """The advised action: `Validate`, `Inspect`, `Reset`, `Reboot`, `Reflash`, `Replace` or `None`."""
    evidence: Annotated[str, Field(max_length=MAX_EVIDENCE)] | None = None
    """The kernel's line or the readings that show the fault. It names no process."""
    origin: Annotated[str, Field(max_length=320)] | None = None
    """The `node/slot` in which the fault began, if it has followed its card here."""


class PhysicalGpuStatus(Model):
    """What the node's agent has found in this PCI slot. A value that is unknown is left out."""

    phase: Phase | None = None
    """A one-word summary of the GPU's state, which the controller derives from the conditions."""
    message: Annotated[str, Field(max_length=1024)] | None = None
    """An explanation of the phase, for a person to read. Programs must not parse it."""
    conditions: Conditions = Field([])
    """The GPU's state in detail, as a list of meta/v1 Conditions."""
    faults: Annotated[list[FaultStatus], Field(max_length=MAX_FAULTS)] | None = None
    """The GPU's current faults, oldest first. A GPU that is lost or hung shows that only in its conditions.
    """
    warnings: Annotated[list[FaultStatus], Field(max_length=MAX_FAULTS)] | None = None
    """The GPU's current warnings, oldest first. A GPU with warnings stays in service, and is offered last."""
    node_info: NodeInfo | None = None
    """Facts about the node that the GPU is in."""
    identity: Identity | None = None
    """The serial numbers by which the GPU can be recognized."""
    pci_info: PciInfo | None = None
    """Where the GPU is on the PCI bus, and its PCI IDs."""
    capabilities: Capabilities | None = None
    """What the GPU is, and what it can do."""
    current_state: CurrentState | None = None
    """How the GPU is configured now. If the GPU does not respond, this is its last known state."""
    driver_binding: DriverBinding | None = None
    """Which kernel driver is bound to the GPU, and whether gpuyard manages it."""
