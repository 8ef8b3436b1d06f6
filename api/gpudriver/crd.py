"""The models of a GPUDriver, and its CustomResourceDefinition."""

from typing import Annotated, Literal

from pydantic import Field

from gpuyard.api.eviction import EvictionRules
from gpuyard.api.fields import (
    SHORT_NAME_RULE,
    Conditions,
    CountOrPercent,
    Labels,
    Model,
    Name,
    PullPolicy,
    Reference,
    Seconds,
    Text,
    schema_extensions,
)
from gpuyard.api.json_types import Json
from gpuyard.api.schema import cluster_resource, resource_schema

MAX_LISTED_NODES = 256

_Selector = Annotated[str, Field(max_length=1024)]


class WaitForCompletion(Model):
    pod_selector: _Selector = ""
    """Pods that match this label selector may finish first. Empty waits for none."""
    timeout_seconds: Seconds = 0
    """Then it goes on. 0 waits for ever."""


class PodDeletion(EvictionRules):
    timeout_seconds: Seconds = 300
    """Then the node fails. 0 waits for ever."""


class Drain(PodDeletion):
    enable: bool = False
    """If `podDeletion` runs out of time, evict the node's other pods too, by these rules."""
    pod_selector: _Selector = ""
    """Only those of the others that match."""


class UpgradePolicy(Model):
    auto_upgrade: bool = False
    """Replace the driver on nodes that have another. Off ignores the rest."""
    paused: bool = False
    """Start on no further node."""
    canaries: int = Field(1, ge=0, le=1000)
    """How many nodes must pass validation before the others start."""
    max_parallel_upgrades: int = Field(1, ge=0)
    """0 is no limit. The policy's `disruption.maxUnavailable` holds as well."""
    max_unavailable: CountOrPercent = "25%"
    """Of this pool's nodes, counting those that are cordoned or not ready for any reason."""
    timeout_seconds: Annotated[Seconds, Field(ge=1)] = 1200
    """For the new driver to come up."""
    wait_for_completion: WaitForCompletion = WaitForCompletion()
    pod_deletion: PodDeletion = PodDeletion()
    drain: Drain = Drain()


class Variable(Model):
    name: Annotated[str, Field(max_length=253, pattern="^[A-Za-z_][A-Za-z0-9_]*$")]
    """Its name."""
    value: Annotated[str, Field(max_length=4096)] = ""
    """Not for secrets."""


class Rdma(Model):
    enabled: bool = False
    """Load `nvidia-peermem`, for GPUDirect RDMA. A node with a Mellanox device waits for OFED first."""
    use_host_mofed: bool = False
    """OFED is installed on the host. Otherwise NVIDIA's Network Operator must provide it."""

    @property
    def uses_host_ofed(self) -> bool:
        return self.enabled and self.use_host_mofed


class DriverSpec(Model):
    node_selector: Labels = Field({})
    """Of the nodes that have an NVIDIA GPU. The oldest pool that selects a node has it."""
    repository: Annotated[str, Field(max_length=253, pattern="^[A-Za-z0-9][A-Za-z0-9._:/-]*$")]
    """The image is `<repository>/<image>:<version>-<OS>`."""
    image: Annotated[str, Field(max_length=128, pattern="^[a-z0-9][a-z0-9._/-]*$")] = "driver"
    """Its name there."""
    version: Annotated[
        str, Field(max_length=71, pattern="^([A-Za-z0-9][A-Za-z0-9._-]{0,31}|sha256:[0-9a-f]{64})$")
    ]
    """A digest gets no suffix."""
    use_precompiled: bool = False
    """Put the kernel's version before the OS."""
    kernel_module_type: Literal["auto", "open", "proprietary"] = "auto"
    """For the image."""
    kernel_module_config: Reference | None = None
    """A ConfigMap of module parameters, with keys such as `nvidia.conf`. An edit of it is an upgrade."""
    repo_config: Reference | None = None
    """A ConfigMap of repository files for the image's package manager. A precompiled image ignores it."""
    cert_config: Reference | None = None
    """A ConfigMap of CA certificates for those repositories. A precompiled image ignores it."""
    rdma: Rdma = Rdma()
    env: list[Variable] = Field([], max_length=64, json_schema_extra=schema_extensions(keys=("name",)))
    """For the driver's container."""
    image_pull_policy: PullPolicy = "IfNotPresent"
    """Changing it restarts nothing."""
    image_pull_secrets: list[Name] = Field([], max_length=16)
    """In the controller's namespace."""
    upgrade_policy: UpgradePolicy = UpgradePolicy()


class NodeStep(Model):
    node: Text
    """Its name."""
    step: Text
    """One of maintenance's, or `Failed`, `Waiting`, `Installing`, `LeftAlone` or `Done`."""
    since: Text | None = None
    """When that began."""
    blocker: Annotated[str, Field(max_length=1024)] | None = None
    """What it waits for, or why it failed."""


class DriverStatus(Model):
    observed_generation: int = 0
    """The generation of the spec that the rest describes."""
    conditions: Conditions = Field([])
    """`Ready`."""
    desired: int | None = None
    """How many nodes get their driver from it."""
    current: int | None = None
    """How many of those run this one."""
    nodes: list[NodeStep] = Field([], max_length=MAX_LISTED_NODES)
    """Those that are not done come first."""


_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = (
    ("Version", "string", ".spec.version"),
    ("Ready", "string", f"{_READY}.status"),
    ("Reason", "string", f"{_READY}.reason"),
    ("Nodes", "integer", ".status.desired"),
    ("Current", "integer", ".status.current"),
    ("Age", "date", ".metadata.creationTimestamp"),
)


def definition() -> Json:
    schema = resource_schema(
        "NVIDIA's driver for a pool of nodes.", DriverSpec, DriverStatus, SHORT_NAME_RULE
    )
    names = {"kind": "GPUDriver", "plural": "gpudrivers"}
    return cluster_resource(names, schema, _COLUMNS, [("Message", "string", f"{_READY}.message")])
