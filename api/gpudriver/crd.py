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
    """The pods that match this label selector may finish before anything is evicted. If it is empty, no pod
    is waited for.
    """
    timeout_seconds: Seconds = 0
    """How long to wait for those pods. The upgrade then goes on. 0 waits for ever."""


class PodDeletion(EvictionRules):
    timeout_seconds: Seconds = 300
    """How long the evicted pods have to end. 0 waits for ever."""


class Drain(PodDeletion):
    enable: bool = False
    """If `podDeletion` times out, evict the node's other pods too, under these settings. Otherwise the node's
    upgrade fails then.
    """
    pod_selector: _Selector = ""
    """Of the node's other pods, evict only those that match this label selector."""


class UpgradePolicy(Model):
    auto_upgrade: bool = False
    """Replace the driver on the nodes that run another one. If it is off, the other fields here have no
    effect.
    """
    paused: bool = False
    """Start the upgrade on no further node. The nodes in progress go on."""
    canaries: int = Field(1, ge=0, le=1000)
    """How many nodes must pass validation before the others start."""
    max_parallel_upgrades: int = Field(1, ge=0)
    """How many nodes are upgraded at a time. 0 is no limit. The ClusterPolicy's `disruption.maxUnavailable`
    applies as well.
    """
    max_unavailable: CountOrPercent = "25%"
    """How many of this pool's nodes may be cordoned or not ready, for any reason, before no further upgrade
    starts.
    """
    timeout_seconds: Annotated[Seconds, Field(ge=1)] = 1200
    """How long a node's new driver pod has to become ready."""
    wait_for_completion: WaitForCompletion = WaitForCompletion()
    """The pods that may finish before a node's GPUs are drained."""
    pod_deletion: PodDeletion = PodDeletion()
    """How the pods that use a node's GPUs are evicted."""
    drain: Drain = Drain()
    """Whether and how the node's other pods are evicted too."""


class Variable(Model):
    name: Annotated[str, Field(max_length=253, pattern="^[A-Za-z_][A-Za-z0-9_]*$")]
    """The name of the environment variable."""
    value: Annotated[str, Field(max_length=4096)] = ""
    """The variable's value. Do not put a secret here."""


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
    """Selects among the nodes that have an NVIDIA GPU. A node belongs to the oldest GPUDriver that selects
    it.
    """
    repository: Annotated[str, Field(max_length=253, pattern="^[A-Za-z0-9][A-Za-z0-9._:/-]*$")]
    """The registry and path of the driver image, which is `<repository>/<image>:<version>-<OS>`."""
    image: Annotated[str, Field(max_length=128, pattern="^[a-z0-9][a-z0-9._/-]*$")] = "driver"
    """The name of the image in that repository."""
    version: Annotated[
        str, Field(max_length=71, pattern="^([A-Za-z0-9][A-Za-z0-9._-]{0,31}|sha256:[0-9a-f]{64})$")
    ]
    """The driver's version, or an image digest. A digest gets no suffix for the OS."""
    use_precompiled: bool = False
    """Use an image that was built for the node's kernel. Its tag is `<version>-<kernel>-<OS>`."""
    kernel_module_type: Literal["auto", "open", "proprietary"] = "auto"
    """Which kind of kernel module the image installs."""
    kernel_module_config: Reference | None = None
    """A ConfigMap of module parameters, with keys such as `nvidia.conf`. Editing it upgrades the nodes."""
    repo_config: Reference | None = None
    """A ConfigMap of repository files for the image's package manager. A precompiled image ignores it."""
    cert_config: Reference | None = None
    """A ConfigMap of CA certificates for those repositories. A precompiled image ignores it."""
    rdma: Rdma = Rdma()
    """The settings for GPUDirect RDMA."""
    env: list[Variable] = Field([], max_length=64, json_schema_extra=schema_extensions(keys=("name",)))
    """Environment variables for the driver's container."""
    image_pull_policy: PullPolicy = "IfNotPresent"
    """The pull policy of the driver image. Changing it restarts no driver."""
    image_pull_secrets: list[Name] = Field([], max_length=16)
    """The Secrets, in the controller's namespace, with which the image is pulled."""
    upgrade_policy: UpgradePolicy = UpgradePolicy()
    """How the nodes that run another driver are upgraded."""


class NodeStep(Model):
    node: Text
    """The node's name."""
    step: Text
    """The step of the node's maintenance, or `Failed`, `Waiting`, `Installing`, `LeftAlone` or `Done`."""
    since: Text | None = None
    """When the step began."""
    blocker: Annotated[str, Field(max_length=1024)] | None = None
    """What the node waits for, or why it failed."""


class DriverStatus(Model):
    observed_generation: int = 0
    """The generation of the spec that this status describes."""
    conditions: Conditions = Field([])
    """The condition `Ready`, which is true once every node runs this driver."""
    desired: int | None = None
    """How many nodes get their driver from this GPUDriver."""
    current: int | None = None
    """How many of those nodes run the driver that the spec describes."""
    nodes: list[NodeStep] = Field([], max_length=MAX_LISTED_NODES)
    """The step of each node. The nodes that are not done come first."""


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
