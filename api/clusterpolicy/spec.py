"""A ClusterPolicy's spec. It accepts every field of the policy of Intel's operator, under the same name."""

from typing import Annotated, get_args

from pydantic import ConfigDict, Field

from gpuyard.api.clusterpolicy.disruption import Disruption
from gpuyard.api.clusterpolicy.for_agent import ForAgent
from gpuyard.api.clusterpolicy.health import Health
from gpuyard.api.clusterpolicy.inventory import Inventory
from gpuyard.api.clusterpolicy.kernel_module import KernelModule
from gpuyard.api.clusterpolicy.monitoring import DcgmExporter, Metrics, Prometheus, XpuManager
from gpuyard.api.clusterpolicy.otlp import Otlp
from gpuyard.api.clusterpolicy.runtime import Runtime
from gpuyard.api.clusterpolicy.scheduling import Affinity, Toleration
from gpuyard.api.clusterpolicy.validation import Validation
from gpuyard.api.fields import (
    DataKey,
    DeviceId,
    Image,
    Labels,
    Model,
    Name,
    NameOrEmpty,
    NamespaceName,
    Reference,
    cel_rule,
    schema_extensions,
)
from gpuyard.api.modes import ByPath, MigStrategy, Mode
from gpuyard.api.vendors import Vendor

UNUSED_FIELDS = ("dp.plugin", "dp.levelzero", "dra.image")
"""These fields are accepted only so that a policy of Intel's operator applies. They never have an effect."""

_LogLevel = Annotated[int, Field(ge=0, le=4)]


class IdFilter(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "size(self.?allowIDs.orValue([])) == 0 || size(self.?denyIDs.orValue([])) == 0",
                "cannot be combined with allowIDs",
                "denyIDs",
            )
        )
    )

    allow_ids: list[DeviceId] = Field([], max_length=128, alias="allowIDs")
    """Advertise only those of this vendor's GPUs that have one of these PCI device IDs, such as `0x56c0`.
    This applies in every mode.
    """
    deny_ids: list[DeviceId] = Field([], max_length=128, alias="denyIDs")
    """Do not advertise this vendor's GPUs that have one of these PCI device IDs. This cannot be combined with
    `allowIDs`.
    """


class Nvidia(IdFilter):
    allow_mps: Annotated[bool, ForAgent()] = Field(False, alias="allowMPS")
    """Let claims request NVIDIA's Multi-Process Service (MPS). The controller runs an MPS daemon pod for each
    such claim. Turning this off stops no daemon that is already running.
    """
    mig_on_demand: Annotated[bool, ForAgent()] = False
    """In `dra` mode, advertise every possible MIG instance of the GPUs that no layout selects, and create an
    instance when it is claimed. This needs the feature gate `DRAPartitionableDevices`.
    """
    mig_strategy: Annotated[MigStrategy, ForAgent()] = MigStrategy.SINGLE
    """The extended resources of MIG instances: `single` for `nvidia.com/gpu`, `mixed` for one resource for
    each profile, or `none`. A node's device plugin config may choose another strategy for that node.
    """
    reset_for_mig_mode: bool = False
    """If the agent cannot reset an idle GPU to change its MIG mode, try again as a node maintenance, which
    cordons the node and may evict that GPU's pods.
    """
    mig_config_map: NameOrEmpty | None = None
    """A ConfigMap whose key `config.yaml` defines more values for the node label `nvidia.com/mig.config`, in
    the format of NVIDIA's mig-parted.
    """
    device_plugin_config_map: NameOrEmpty | None = None
    """A ConfigMap in gpuyard's namespace that has one config of NVIDIA's device plugin under each key. A
    node follows the config that its label `nvidia.com/device-plugin.config` names, for its time slicing and
    its MIG strategy, in `dp` and `dra` mode.
    """
    default_device_plugin_config: Annotated[DataKey | None, ForAgent()] = None
    """The key in `devicePluginConfigMap` of the config for the nodes that do not have the label
    `nvidia.com/device-plugin.config`. Without it, those nodes follow no config.
    """


class DevicePlugin(IdFilter):
    by_path_mode: ByPath = ByPath.SINGLE
    """What a container with Intel GPUs gets of `/dev/dri/by-path` in `dp` mode: the entries of its own GPUs
    (`single`), the whole directory (`all`), or nothing (`none`).
    """
    log_level: _LogLevel = 1
    """Raises the agent's log level above `spec.logLevel`, if it is set higher than its default."""
    affinity: Affinity | None = None
    """A core/v1 Affinity for the agent's pods. It applies when `resourceRegistration` is `dp`."""
    plugin: Image | None = None
    """The image of Intel's device plugin. It is ignored, because gpuyard's agent replaces that plugin."""
    levelzero: Image | None = None
    """The image of a sidecar that Intel no longer uses. It is ignored."""


class Dra(Model):
    log_level: _LogLevel = 0
    """Raises the agent's log level above `spec.logLevel`, if it is set higher than its default."""
    pod_health_check: bool = True
    """Give the agent's pods a liveness probe, so that a stuck agent is restarted. This applies in every mode.
    """
    affinity: Affinity | None = None
    """A core/v1 Affinity for the agent's pods. It applies when `resourceRegistration` is `dra`."""
    manage_binding: Annotated[bool, ForAgent()] = False
    """Let the agent bind a GPU to VFIO for a claim, and back to its host driver afterwards. The agent then
    also rebinds a GPU that is `Orphaned`.
    """
    orphan_after_seconds: int = Field(600, ge=1, le=30 * 86400)
    """How long a GPU may stay bound to VFIO with no claim before it counts as `Orphaned`."""
    image: Image | None = None
    """The image of Intel's DRA driver. It is ignored, because gpuyard's agent replaces that driver."""


class LocalQueue(Model):
    name: Name
    """The name of the LocalQueue, which a workload gives in its label `kueue.x-k8s.io/queue-name`."""
    namespace: NamespaceName
    """The namespace of the LocalQueue, which must already exist."""


class ClusterQueue(Model):
    name: Name
    """The name of the ClusterQueue."""
    local_queues: list[LocalQueue] = Field(
        max_length=64, json_schema_extra=schema_extensions(keys=("namespace", "name"))
    )
    """The LocalQueues that submit workloads to this ClusterQueue."""


class Kueue(Model):
    equal_resources: list[ClusterQueue] = Field(
        [],
        max_length=32,
        json_schema_extra=schema_extensions(
            cel_rule(
                "self.all(a, a.localQueues.all(queue, self.exists_one(b, queue in b.localQueues)))",
                "a LocalQueue may be in the localQueues of only one ClusterQueue",
            ),
            keys=("name",),
        ),
    )
    """The ClusterQueues that get equal shares of the cluster's GPUs. If the GPUs do not divide evenly, the
    earlier queues get the remainder.
    """


class PolicySpec(Model):
    """How gpuyard runs the cluster's GPUs."""

    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "!has(self.otlp) || !has(self.xpu) || !has(self.xpu.otlp)",
                "cannot be combined with xpu.otlp",
                "otlp",
            )
        )
    )

    resource_registration: Annotated[Mode, ForAgent("mode")]
    """How nodes advertise their GPUs: through DRA (`dra`), through device plugins (`dp`), or not at all
    (`none`), which is for running beside a vendor's own stack. The node label `gpuyard.dev/mode` overrides
    this for one node.
    """
    vendors: list[Vendor] = Field(
        list(get_args(Vendor)),
        min_length=1,
        max_length=16,
        json_schema_extra={"x-kubernetes-list-type": "set"},
    )
    """The vendors whose GPUs gpuyard manages. If this is unset, it manages all. Other vendors' GPUs are left
    to their own stack.
    """
    node_selector: Labels = Field({})
    """The labels that a node must have to run the agent. Labels that exist only while a GPU driver is loaded
    are ignored.
    """
    tolerations: list[Toleration] = Field([], max_length=64)
    """A list of core/v1 Tolerations for the agent's pods. If this is unset, they tolerate every taint. They
    always tolerate `NoExecute`, because evicted pods need the agent in order to terminate.
    """
    pull_secret: Reference | None = None
    """An image pull Secret for the agent and the other pods that the controller creates, in addition to the
    chart's `imagePullSecrets`.
    """
    log_level: _LogLevel = 2
    """The agent's log level: 0 is warnings, 1 and 2 are info, and 3 and 4 are debug. `dp.logLevel` and
    `dra.logLevel` raise it if they are set higher than their defaults.
    """
    use_nfd_labeling: bool = Field(False, alias="useNFDLabeling")
    """Create a NodeFeatureRule, and run the agent only on the nodes where Node Feature Discovery finds a GPU
    on the PCI bus.
    """
    resource_monitoring: Annotated[bool, ForAgent()] = False
    """In `dp` mode, advertise the extended resources that give a monitoring pod every GPU.
    `xpu` and `dcgmExporter` also need this to be on.
    """
    prometheus_integration: bool = False
    """Create ServiceMonitors and alerts for the Prometheus Operator."""
    prometheus: Prometheus = Prometheus()
    """Settings for the objects that `prometheusIntegration` creates."""
    enable_kueue: bool = False
    """Create the Kueue queues that `spec.kueue` lists."""
    kueue: Kueue = Kueue()
    """The Kueue queues that `enableKueue` creates."""
    inventory: Inventory = Inventory()
    """Settings for node labels, pod annotations, the history of the GPUs, and the export of their serial
    numbers.
    """
    nvidia: Nvidia = Nvidia()
    """Settings that apply only to NVIDIA GPUs."""
    dp: DevicePlugin = DevicePlugin()
    """Settings under the names that Intel's operator uses for its device plugin. The device ID filters and
    `byPathMode` apply only to Intel GPUs.
    """
    dra: Dra = Dra()
    """Settings under the names that Intel's operator uses for its DRA driver. They apply to every vendor's
    GPUs.
    """
    health: Health = Health()
    """When a GPU counts as unhealthy, and what happens then."""
    disruption: Disruption = Disruption()
    """The one disruption budget that node maintenance and automatic evictions share."""
    validation: Validation = Validation()
    """Settings for the pod that tests each node's GPUs."""
    runtime: Runtime = Runtime()
    """Whether and how gpuyard configures the nodes' container runtimes."""
    metrics: Metrics = Metrics()
    """Which vendors' metric names the agent serves in addition to its own."""
    otlp: Otlp | None = None
    """The OpenTelemetry (OTLP) receiver to which the agents push metrics and logs."""
    dcgm_exporter: DcgmExporter = DcgmExporter()
    """Settings for deploying NVIDIA's DCGM Exporter."""
    xpu: XpuManager = XpuManager()
    """Settings for deploying Intel's XPU Manager."""
    kernel_module: KernelModule | None = None
    """An out-of-tree Intel GPU driver, which Kernel Module Management (KMM) loads on the nodes."""

    @property
    def agent_log_level(self) -> int:
        """The agent's log level, from the three fields that can set it.

        The API server stores a default as if the user had set it, so a default must not raise the level.
        """
        level = self.log_level
        for section, defaults in ((self.dp, DevicePlugin()), (self.dra, Dra())):
            if section.log_level > defaults.log_level:
                level = max(level, section.log_level)
        return level

    @property
    def effective_otlp(self) -> Otlp | None:
        """The OTLP settings that apply, from either of the two fields that can hold them."""
        return self.otlp or (self.xpu.otlp if self.resource_monitoring else None)

    @property
    def affinity(self) -> Affinity | None:
        """The agent's affinity. One DaemonSet serves both modes, so only the policy's own mode decides."""
        return {Mode.DP: self.dp.affinity, Mode.DRA: self.dra.affinity}.get(self.resource_registration)
