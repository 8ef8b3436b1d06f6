"""The models of a GPUPartitionLayout, and its CustomResourceDefinition."""

from typing import Annotated

from pydantic import ConfigDict, Field

from gpuyard.api.fields import (
    Conditions,
    DeviceId,
    Labels,
    Model,
    PciAddress,
    Text,
    cel_rule,
    schema_extensions,
)
from gpuyard.api.gpupartitionlayout.names import KIND, PLURAL
from gpuyard.api.json_types import Json
from gpuyard.api.limits import MAX_SHARES
from gpuyard.api.schema import cluster_resource, resource_schema
from gpuyard.api.vendors import Vendor

MAX_LISTED = 256

_PROFILE = "^[0-9]{1,2}g[.][0-9]{1,4}gb([+-][a-z.]{1,8})?$"
_Profiles = Annotated[
    dict[str, Annotated[int, Field(ge=0, le=64)]],
    Field(
        max_length=16,
        json_schema_extra=schema_extensions(
            cel_rule(
                f"self.all(name, name.matches('{_PROFILE}'))", "every key must be a profile such as 1g.10gb"
            )
        ),
    ),
]


_SHAPES = "[has(self.migProfiles), has(self.virtualFunctions), self.?whole.orValue(false)]"
_PASSED = "self.?passthrough.orValue(false)"


class Sharing(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule("has(self.shares) != has(self.memoryMiB)", "set shares or memoryMiB")
        )
    )

    shares: Annotated[int, Field(ge=2, le=MAX_SHARES)] | None = None
    """Share by count: the number of claims that can use each device at the same time."""
    memory_mib: Annotated[int, Field(ge=1, le=2**24)] | None = Field(None, alias="memoryMiB")
    """Share by memory: the MiB that a claim gets if it requests no amount. Where a shared device is
    advertised as replicas, each replica always gets this amount.
    """


class GpuGroup(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                f"size({_SHAPES}.filter(given, given)) < 2",
                "set only one of migProfiles, virtualFunctions and whole",
            ),
            cel_rule(
                f"true in {_SHAPES} || has(self.sharing) || {_PASSED}",
                "set migProfiles, virtualFunctions, whole, sharing or passthrough",
            ),
            cel_rule(
                f"!{_PASSED} || !has(self.migProfiles) && !has(self.sharing)",
                "cannot be combined with migProfiles or sharing",
                "passthrough",
            ),
        )
    )

    vendor: Vendor | None = None
    """Select only this vendor's GPUs."""
    indexes: Annotated[list[Annotated[int, Field(ge=0, le=127)]], Field(max_length=128)] | None = None
    """Select only the GPUs with these indexes. Each vendor's GPUs on a node are numbered from 0, in PCI
    order.
    """
    slots: Annotated[list[PciAddress], Field(max_length=128)] | None = None
    """Select only the GPUs at these PCI addresses."""
    device_ids: Annotated[list[DeviceId], Field(max_length=128)] | None = Field(None, alias="deviceIDs")
    """Select only the GPUs with these PCI device IDs, such as `0x2330`."""
    mig_profiles: _Profiles | None = None
    """The number of MIG instances of each profile to create on each selected NVIDIA GPU. An empty map turns
    MIG on and creates no instance.
    """
    virtual_functions: Annotated[int, Field(ge=1, le=255)] | None = None
    """The number of SR-IOV virtual functions to create on each selected Intel GPU."""
    whole: bool | None = None
    """Keep each selected GPU unpartitioned, with MIG off and no virtual functions."""
    sharing: Sharing | None = None
    """Let several claims use each selected GPU, or each of its partitions. A group that sets only `sharing`
    leaves the existing partitions as they are.
    """
    passthrough: bool | None = None
    """Advertise each selected GPU, or its virtual functions, only for passthrough with VFIO. This needs
    `dra.manageBinding` in the ClusterPolicy.
    """


class LayoutSpec(Model):
    """Which GPUs the layout applies to, and how they are to be partitioned and shared."""

    node_selector: Labels
    """The labels that a node must have for this layout to apply. An empty map selects every node."""
    gpus: list[GpuGroup] = Field(min_length=1, max_length=16)
    """Groups of GPUs, each with the partitions that its GPUs should have. A GPU follows the first group that
    selects it, and a GPU that no group selects is left alone.
    """


class GpuStep(Model):
    node: Text
    """The name of the GPU's node."""
    slot: Text
    """The GPU's PCI address."""
    step: Text
    """How far the GPU is in following the layout: `Settled`, `Partitioning`, `Resetting`, `Blocked`,
    `ModeChangePending`, `Impossible`, `Failing` or `Waiting`.
    """
    message: Annotated[str, Field(max_length=1024)] | None = None
    """What keeps the GPU from following the layout."""


class LayoutStatus(Model):
    """How far the selected GPUs are in following the layout."""

    observed_generation: int = 0
    """The `metadata.generation` that this status describes."""
    conditions: Conditions = Field([])
    """The condition `Ready` is true once every selected GPU is partitioned as the layout asks."""
    selected: int | None = None
    """The number of GPUs that this layout applies to."""
    settled: int | None = None
    """The number of selected GPUs that are partitioned as the layout asks."""
    gpus: list[GpuStep] = Field([], max_length=MAX_LISTED)
    """The progress of each selected GPU, for 256 GPUs at most. GPUs that are not settled come first."""


_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = (
    ("Ready", "string", f"{_READY}.status"),
    ("Reason", "string", f"{_READY}.reason"),
    ("GPUs", "integer", ".status.selected"),
    ("Settled", "integer", ".status.settled"),
    ("Age", "date", ".metadata.creationTimestamp"),
)


def definition() -> Json:
    about = "Says how the GPUs of some nodes are partitioned and shared. Deleting it keeps the partitions."
    schema = resource_schema(about, LayoutSpec, LayoutStatus)
    names = {"kind": KIND, "plural": PLURAL, "shortNames": ["gpulayout"]}
    return cluster_resource(names, schema, _COLUMNS, [("Message", "string", f"{_READY}.message")])
