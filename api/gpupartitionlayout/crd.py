"""The models of a GPUPartitionLayout, and its CustomResourceDefinition."""

from typing import Annotated

from pydantic import ConfigDict, Field

from gpuyard.api.clusterpolicy.spec import Vendor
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
    """How many claims can have each device at once."""
    memory_mib: Annotated[int, Field(ge=1, le=2**24)] | None = Field(None, alias="memoryMiB")
    """Share by memory. A claim that names no amount gets this much, and a replica always does."""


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
    """Only this vendor's cards."""
    indexes: Annotated[list[Annotated[int, Field(ge=0, le=127)]], Field(max_length=128)] | None = None
    """Only the cards at these places among their vendor's, in PCI order from 0."""
    slots: Annotated[list[PciAddress], Field(max_length=128)] | None = None
    """Only those at these PCI addresses."""
    device_ids: Annotated[list[DeviceId], Field(max_length=128)] | None = Field(None, alias="deviceIDs")
    """Only those with these PCI device IDs, such as `0x2330`."""
    mig_profiles: _Profiles | None = None
    """For NVIDIA's cards: how many of each. Empty turns MIG on, with no instance."""
    virtual_functions: Annotated[int, Field(ge=1, le=255)] | None = None
    """For Intel's cards: how many."""
    whole: bool | None = None
    """MIG off, and no virtual function."""
    sharing: Sharing | None = None
    """Of the card, or of each of its partitions. By itself, it leaves the partitions as they are."""
    passthrough: bool | None = None
    """Offer the card, or its virtual functions, only through VFIO. It needs `dra.manageBinding`."""


class LayoutSpec(Model):
    node_selector: Labels
    """The labels that a node must have. Empty selects every node."""
    gpus: list[GpuGroup] = Field(min_length=1, max_length=16)
    """A card follows the first group that selects it. One that none selects is left alone."""


class GpuStep(Model):
    node: Text
    """Where it is."""
    slot: Text
    """Its PCI address."""
    step: Text
    """`Settled`, `Partitioning`, `Resetting`, `Blocked`, `ModeChangePending`, `Impossible`, `Failing` or
    `Waiting`."""
    message: Annotated[str, Field(max_length=1024)] | None = None
    """What blocks it."""


class LayoutStatus(Model):
    observed_generation: int = 0
    """The generation of the spec that the rest describes."""
    conditions: Conditions = Field([])
    """`Ready`."""
    selected: int | None = None
    """How many cards follow this layout."""
    settled: int | None = None
    """How many of those have its shape."""
    gpus: list[GpuStep] = Field([], max_length=MAX_LISTED)
    """Those that are not settled come first."""


_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = (
    ("Ready", "string", f"{_READY}.status"),
    ("Reason", "string", f"{_READY}.reason"),
    ("GPUs", "integer", ".status.selected"),
    ("Settled", "integer", ".status.settled"),
    ("Age", "date", ".metadata.creationTimestamp"),
)


def definition() -> Json:
    about = "How some nodes' GPUs are partitioned and shared. Its partitions outlive it."
    schema = resource_schema(about, LayoutSpec, LayoutStatus)
    names = {"kind": KIND, "plural": PLURAL, "shortNames": ["gpulayout"]}
    return cluster_resource(names, schema, _COLUMNS, [("Message", "string", f"{_READY}.message")])
