"""A ClusterPolicy's spec. It has every field of Intel's policy, under the same names."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from gpuyard.api.clusterpolicy.disruption import Disruption
from gpuyard.api.clusterpolicy.health import Health
from gpuyard.api.clusterpolicy.inventory import Inventory
from gpuyard.api.clusterpolicy.kernel_module import KernelModule
from gpuyard.api.clusterpolicy.monitoring import DcgmExporter, Metrics, Prometheus, XpuManager
from gpuyard.api.clusterpolicy.otlp import Otlp
from gpuyard.api.clusterpolicy.runtime import Runtime
from gpuyard.api.clusterpolicy.scheduling import Affinity, Toleration
from gpuyard.api.clusterpolicy.validation import Validation
from gpuyard.api.fields import (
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

Vendor = Literal["nvidia", "intel"]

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
    """Of this vendor's GPUs, offer only those with these PCI device IDs, such as `0x56c0`. In every mode."""
    deny_ids: list[DeviceId] = Field([], max_length=128, alias="denyIDs")
    """Offer none with these IDs. Not together with `allowIDs`."""


class Nvidia(IdFilter):
    allow_mps: bool = Field(False, alias="allowMPS")
    """Let claims ask for MPS, for which the controller runs a pod beside each. Turning it off ends no
    daemon that runs."""
    mig_on_demand: bool = False
    """In `dra` mode, offer every MIG placement of the GPUs that no layout has, and make each when it is
    claimed. It needs the gate `DRAPartitionableDevices`."""
    mig_strategy: MigStrategy = MigStrategy.SINGLE
    """What MIG instances are offered as in `dp` mode."""
    reset_for_mig_mode: bool = False
    """When the agent cannot reset an idle GPU for a change of MIG mode, try again as a maintenance of its
    node, which cordons the node and may evict that GPU's pods."""
    mig_config_map: NameOrEmpty | None = None
    """A ConfigMap whose `config.yaml`, in mig-parted's format, has more names for `nvidia.com/mig.config`."""


class DevicePlugin(IdFilter):
    by_path_mode: ByPath = ByPath.SINGLE
    """What a container gets of `/dev/dri/by-path` in `dp` mode: its GPUs' entries, the folder, or none."""
    log_level: _LogLevel = 1
    """See `spec.logLevel`."""
    affinity: Affinity | None = None
    """A core/v1 Affinity for the agent, when `resourceRegistration` is `dp`."""
    plugin: Image | None = None
    """The image of Intel's device plugin."""
    levelzero: Image | None = None
    """An image that Intel no longer uses."""


class Dra(Model):
    log_level: _LogLevel = 0
    """See `spec.logLevel`."""
    pod_health_check: bool = True
    """Restart an agent that is stuck, in any mode."""
    affinity: Affinity | None = None
    """A core/v1 Affinity for the agent, when `resourceRegistration` is `dra`."""
    manage_binding: bool = False
    """Bind a GPU to VFIO for a claim, and back afterwards. Also take back one that is `Orphaned`."""
    orphan_after_seconds: int = Field(600, ge=1, le=30 * 86400)
    """How long a GPU may be bound to VFIO, with no claim, before it counts as `Orphaned`."""
    image: Image | None = None
    """The image of Intel's DRA driver."""


class LocalQueue(Model):
    name: Name
    """What a workload gives as `kueue.x-k8s.io/queue-name`."""
    namespace: NamespaceName
    """It is not made for you."""


class ClusterQueue(Model):
    name: Name
    """The ClusterQueue's name."""
    local_queues: list[LocalQueue] = Field(
        max_length=64, json_schema_extra=schema_extensions(keys=("namespace", "name"))
    )
    """The LocalQueues that lead to it."""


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
    """ClusterQueues that share the GPUs equally. Earlier ones get the remainder."""


class PolicySpec(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "!has(self.otlp) || !has(self.xpu) || !has(self.xpu.otlp)",
                "cannot be combined with xpu.otlp",
                "otlp",
            )
        )
    )

    resource_registration: Mode
    """How GPUs are offered: through DRA, through device plugins, or not at all, beside another stack.
    The node label `gpuyard.dev/mode` overrides it."""
    vendors: list[Vendor] = Field(
        ["nvidia", "intel"], min_length=1, max_length=16, json_schema_extra={"x-kubernetes-list-type": "set"}
    )
    """Whose GPUs are managed. Unset means all. The others' are left to their own stack."""
    node_selector: Labels = Field({})
    """Where the agent runs. Labels that depend on a loaded driver are left out."""
    tolerations: list[Toleration] = Field([], max_length=64)
    """A list of core/v1 Toleration for the agent. Unset tolerates every taint. `NoExecute` is always
    tolerated, since evicted pods need the agent to end."""
    pull_secret: Reference | None = None
    """For the agent's image, after the installation's own."""
    log_level: _LogLevel = 2
    """0 is warnings, 1 and 2 info, 3 and 4 debug. `dp.logLevel` and `dra.logLevel` raise it where they are
    above their defaults."""
    use_nfd_labeling: bool = Field(False, alias="useNFDLabeling")
    """Make a NodeFeatureRule, and run the agent only where NFD finds a GPU on the bus."""
    resource_monitoring: bool = False
    """In `dp` mode, offer the monitoring resources. It is also needed for `prometheusIntegration`, `xpu`
    and `dcgmExporter`."""
    prometheus_integration: bool = False
    """Make ServiceMonitors and alerts for the Prometheus Operator."""
    prometheus: Prometheus = Prometheus()
    """Settings for `prometheusIntegration`."""
    enable_kueue: bool = False
    """Make the queues in `kueue`."""
    kueue: Kueue = Kueue()
    """Settings for `enableKueue`."""
    inventory: Inventory = Inventory()
    """Labels, annotations, history and export."""
    nvidia: Nvidia = Nvidia()
    """For NVIDIA's GPUs."""
    dp: DevicePlugin = DevicePlugin()
    """The filters and `byPathMode` are for Intel's GPUs only."""
    dra: Dra = Dra()
    """The fields of Intel's DRA section."""
    health: Health = Health()
    """When a GPU is unhealthy, and what follows."""
    disruption: Disruption = Disruption()
    """The one budget for maintenance, and for evictions that nobody has asked for by name."""
    validation: Validation = Validation()
    """Tests of each node's GPUs from a pod."""
    runtime: Runtime = Runtime()
    """The nodes' container runtimes."""
    metrics: Metrics = Metrics()
    """The agent's."""
    otlp: Otlp | None = None
    """Where the agents push metrics and logs."""
    dcgm_exporter: DcgmExporter = DcgmExporter()
    """NVIDIA's DCGM Exporter."""
    xpu: XpuManager = XpuManager()
    """Intel's XPU Manager."""
    kernel_module: KernelModule | None = None
    """An out-of-tree Intel driver."""

    @property
    def id_filters(self) -> dict[Vendor, IdFilter]:
        return {"nvidia": self.nvidia, "intel": self.dp}

    @property
    def agent_log_level(self) -> int:
        """The API server stores a default as if it had been set, so a default must raise nothing."""
        raised = (part.log_level for part in (self.dp, self.dra) if part.log_level > type(part)().log_level)
        return max([self.log_level, *raised])

    @property
    def by_path_modes(self) -> dict[Vendor, ByPath]:
        return {"intel": self.dp.by_path_mode}

    @property
    def effective_otlp(self) -> Otlp | None:
        return self.otlp or (self.xpu.otlp if self.resource_monitoring else None)

    @property
    def daemons(self) -> dict[Vendor, DcgmExporter | XpuManager]:
        """Those of the vendors' own that are to run."""
        sections: dict[Vendor, DcgmExporter | XpuManager] = {"nvidia": self.dcgm_exporter, "intel": self.xpu}
        wanted = self.vendors if self.resource_monitoring else ()
        return {vendor: section for vendor, section in sections.items() if section.image and vendor in wanted}

    @property
    def with_vendor_metrics(self) -> list[Vendor]:
        """The vendors whose names were asked for outright. Only those are served in the mode `none`."""
        return [vendor for vendor, on in self._asked_vendor_metrics().items() if on]

    def _asked_vendor_metrics(self) -> dict[Vendor, bool | None]:
        return {"nvidia": self.metrics.dcgm_names, "intel": self.metrics.xpu_names}

    @property
    def without_vendor_metrics(self) -> list[Vendor]:
        """Beside the vendor's own exporter, every GPU would be counted twice."""
        asked = self._asked_vendor_metrics()
        return [vendor for vendor, on in asked.items() if (vendor in self.daemons if on is None else not on)]

    @property
    def affinity(self) -> Affinity | None:
        """One DaemonSet serves both modes, so only one of the two can hold."""
        return {Mode.DP: self.dp.affinity, Mode.DRA: self.dra.affinity}.get(self.resource_registration)
