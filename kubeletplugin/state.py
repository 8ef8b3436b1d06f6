"""What the agent knows about its node, as one immutable value, and the store that holds the current one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, NamedTuple, ParamSpec

from gpuyard.api.errors import GpuyardError
from gpuyard.api.health import MAX_FAULTS
from gpuyard.api.modes import Mode
from gpuyard.api.physicalgpu.names import EXCLUDE_LABEL, BindingMode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.cordon import Cordon, cordon_targets
from gpuyard.domain.gpu import RELEASED, Gpu
from gpuyard.domain.gpuclass_membership import GpuClass
from gpuyard.domain.health import CardFault, HealthFault, affects_device
from gpuyard.domain.partitions.layouts import Layout
from gpuyard.domain.partitions.names import device_name, gpu_name_of
from gpuyard.domain.physicalgpu_status import binding_mode
from gpuyard.domain.plugin_config import PluginConfig
from gpuyard.kubeletplugin.allocations import (
    ClaimKey,
    ExternalAllocation,
    KubeletUsage,
    PodDevice,
    PodInfo,
    PreparedClaim,
)
from gpuyard.vendors.registry import VENDORS
from gpuyard.vendors.running_operators import RunningOperators

Fields = ParamSpec("Fields")


class PublishedDevice(NamedTuple):
    """A device in one of our ResourceSlices."""

    device: str
    gpu_address: str
    """The PCI address of the whole GPU that it belongs to."""
    tainted: bool


class PhysicalGpuLabels(NamedTuple):
    """What people and the controller have written on a GPU's PhysicalGPU."""

    labels: Mapping[str, str]
    orphaned: bool = False


@dataclass(frozen=True)
class NodeState:
    """What has not been read yet is absent or None, so that nothing is published on a guess."""

    config: AgentConfig = field(default_factory=AgentConfig)
    mode: Mode | None = None
    gpus: Mapping[str, Sequence[Gpu]] = field(default_factory=dict)
    """The GPUs of each vendor."""
    faults: Mapping[str, Sequence[HealthFault]] = field(default_factory=dict)
    """The faults of each GPU, by PCI address."""
    warnings: Mapping[str, Sequence[HealthFault]] = field(default_factory=dict)
    """The warnings of each GPU, by PCI address."""
    card_faults: Mapping[str, Sequence[CardFault]] | None = field(default_factory=dict)
    """The faults that the cluster's records hold against cards, by UUID or else serial."""
    cordons: Sequence[Cordon] | None = None
    """All of the cluster's GPUCordons."""
    layouts: Sequence[Layout] | None = None
    classes: Sequence[GpuClass] | None = None
    physical_gpus: Mapping[str, PhysicalGpuLabels] | None = None
    """The node's PhysicalGPUs, by PCI address. Only the leader reads them."""
    custom_labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The labels that people last put on each PhysicalGPU, by PCI address. They apply while it is missing."""
    on_demand_partitions: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The names of the partitions that were created for claims, by vendor."""
    mig_config: bytes | GpuyardError | None = None
    """The content of the file that --mig-config names, or why it cannot be read."""
    plugin_configs: Mapping[str, bytes] | str | None = None
    """The text of each device plugin config by its name, or why they cannot be read. None if the agent was
    given no folder of them.
    """
    last_plugin_config: PluginConfig | None = None
    """The config that the node last followed. It applies while the one that is asked for is unusable."""
    partition_failures: Mapping[str, str] = field(default_factory=dict)
    """Why the last attempt to apply a layout failed, by PCI address."""
    reset_failures: Mapping[str, str] = field(default_factory=dict)
    """Why the last reset for a layout failed, by PCI address."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The Node's labels."""
    operators: RunningOperators = field(default_factory=RunningOperators)
    """The vendors' operators that ran in the cluster when the agent was started."""
    runtime: str | None = None
    """The Node's container runtime, such as `containerd://1.7.24`."""
    capability_warnings: Mapping[str, str] = field(default_factory=dict)
    """A message for each thing that the node or the cluster lacks, by Event reason."""
    claims: Sequence[PreparedClaim] = ()
    """The prepared claims when the checkpoint was last read. Only the checkpoint may refuse a claim."""
    stale_claims: frozenset[ClaimKey] | None = frozenset()
    """The prepared claims that are no longer allocated to their devices."""
    external_allocations: Sequence[ExternalAllocation] | None = None
    uncontested_drivers: frozenset[str] = frozenset()
    """The driver names that no other plugin serves."""
    served_drivers: frozenset[str] = frozenset()
    """The driver names under which the kubelet can reach this agent."""
    drivers_with_slices: Collection[str] | None = None
    """The drivers that have ResourceSlices for this node, whoever created them."""
    published: Mapping[str, frozenset[PublishedDevice]] = field(default_factory=dict)
    """The devices that our slices were last known to have, by vendor."""
    allocatable_resources: frozenset[str] = frozenset()
    """The GPU resources of device plugins of which the Node shows any as allocatable."""
    is_leader: bool = False
    """Whether this is the one agent on the node that publishes. Two agents overlap during an update."""
    name: str = ""
    uid: str | None = None
    """The Node's UID."""
    machine: str | None = None
    """The cloud provider's ID for the node."""
    boot_id: str | None = None
    host_port: int | None = None
    """The port that the agent listens on, if it runs on the host and not in a pod."""
    usage: KubeletUsage | None = None
    unlisted_devices: frozenset[PodDevice] = frozenset()
    """The devices of our prepared claims that the kubelet does not list."""
    pods: Mapping[str, PodInfo] = field(default_factory=dict)
    """The pods with GPUs that have been looked up since `usage` last changed, by `namespace/name`."""

    @property
    def scanned(self) -> bool:
        return len(self.gpus) == len(VENDORS)

    @property
    def whole_gpus(self) -> list[Gpu]:
        """Every vendor's GPUs, without virtual functions."""
        return [gpu for _, gpus in sorted(self.gpus.items()) for gpu in gpus if gpu.type == "gpu"]

    @property
    def presumed_mode(self) -> Mode:
        """The mode until the Node has been read. Beside a vendor's operator, the node may not be ours."""
        return Mode.NONE if self.operators.advertise_gpus else self.config.mode

    @property
    def observing(self) -> bool:
        """Whether the mode is `none`."""
        return (self.mode or self.presumed_mode) is Mode.NONE

    @property
    def has_synced(self) -> bool:
        """Whether everything has been read that could keep a GPU from being advertised."""
        return None not in (
            self.external_allocations,
            self.card_faults,
            self.cordons,
            self.layouts,
            self.classes,
            self.physical_gpus,
            self.stale_claims,
        )

    def physical_gpu(self, gpu: Gpu) -> PhysicalGpuLabels:
        address = gpu.parent or gpu.address
        stored = (self.physical_gpus or {}).get(address)
        return stored or PhysicalGpuLabels(self.custom_labels.get(address, {}))

    def allows(self, gpu: Gpu) -> bool:
        """Return whether neither an ID filter nor the exclude label rules the GPU out."""
        is_excluded = self.physical_gpu(gpu).labels.get(EXCLUDE_LABEL, "").lower() == "true"
        return not is_excluded and self.config.allows(gpu)

    def mode_of(self, vendor: str) -> Mode | None:
        return self.mode if vendor in self.config.vendors else Mode.NONE

    def faults_of(self, gpu: Gpu) -> list[HealthFault]:
        """A virtual function has its parent's faults too. A partition has none of another partition's."""
        faults = [*self.faults.get(gpu.address, ()), *self.faults.get(gpu.parent or "", ())]
        if self.card_faults and gpu.on_bus:
            known = {fault.key for fault in faults}
            faults += [fault for fault in self._faults_of_card(gpu) if fault.key not in known]
            del faults[MAX_FAULTS:]
        if not gpu.partition:
            return faults
        return [
            fault
            for fault in faults
            if affects_device(fault.device, gpu, device_name(gpu_name_of(fault.device or ""), gpu.partition))
        ]

    def _faults_of_card(self, gpu: Gpu) -> list[HealthFault]:
        address = gpu.parent or gpu.address
        card = next((other for other in self.gpus.get(gpu.vendor, ()) if other.address == address), gpu)
        held = (self.card_faults or {}).get(card.uuid or card.serial or "", ())
        return [entry.fault for entry in held if (entry.node, entry.slot) != (self.name, address)]

    def warnings_of(self, gpu: Gpu) -> list[HealthFault]:
        return [*self.warnings.get(gpu.address, ()), *self.warnings.get(gpu.parent or "", ())]

    def cordons_on(self, gpu: Gpu) -> list[Cordon]:
        if not self.cordons:
            return []
        targets = set(cordon_targets(self.name, gpu))
        for other in self.gpus.get(gpu.vendor, ()):
            if other.address == gpu.parent:
                targets.update(cordon_targets(self.name, other))
        return [cordon for cordon in self.cordons if cordon.target in targets]

    def health_problems(self, gpu: Gpu, device: str = "") -> dict[str, str]:
        """Return the health problems of the GPU, or of one of its devices, by kind.

        Partitioning, a binding to VFIO and a release for maintenance are not problems.
        """
        problems: dict[str, str] = {}
        for fault in self.faults_of(gpu):
            if affects_device(fault.device, gpu, device):
                problems[fault.kind] = "; ".join(filter(None, (problems.get(fault.kind), fault.message)))
        if (
            gpu.problem
            and gpu.problem != RELEASED
            and not gpu.responsive
            and binding_mode(gpu) is not BindingMode.PASSTHROUGH
            and gpu.problem.message not in problems.values()
        ):
            problems[gpu.problem.kind] = gpu.problem.message
        return problems


View = Callable[[NodeState], object]


def _takes_fields_of(
    _: Callable[Fields, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate["StateStore", Fields], None]]:
    """Give a method the parameters of a dataclass, so that mypy checks its callers' names and types."""
    return lambda method: method


class StateStore:
    """Holds the current NodeState, and notifies subscribers when it changes."""

    def __init__(self, name: str, config: AgentConfig) -> None:
        self.name = name
        self.state = NodeState(config, name=name)
        self._subscribers: list[tuple[Callable[[], None], View]] = []
        self._last_views: dict[int, object] = {}
        """Each subscriber's view of the current state, by its position."""

    def subscribe(self, notify: Callable[[], None], view: View = lambda state: state) -> None:
        """Call `notify` whenever the part of the state that `view` returns has changed."""
        self._subscribers.append((notify, view))

    @_takes_fields_of(NodeState)
    def update(self, **changes: Any) -> None:
        before = self.state
        self.state = replace(before, **changes)
        if self.state == before:
            return
        for position, (notify, view) in enumerate(self._subscribers):
            last_view = self._last_views[position] if position in self._last_views else view(before)
            self._last_views[position] = view(self.state)
            if self._last_views[position] != last_view:
                notify()
