"""The cluster at one moment, as the components see it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode, labelled_mode
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import AgentPod, CrdView, NodeView, RuntimePod, SliceView
from gpuyard.controller.clusterpolicy.references import References
from gpuyard.controller.config import AGENT_NAME, Installation
from gpuyard.controller.consumers import GpuConsumer
from gpuyard.controller.devices import device_classes
from gpuyard.controller.devices.counting import CountedDevice
from gpuyard.controller.devices.device_classes import DeviceClass, SelectorAttributes
from gpuyard.controller.devices.gpuclass_resolution import ResolvedGpuClass
from gpuyard.controller.kueue.config import KueueConfig
from gpuyard.domain.text import join_truncated
from gpuyard.kube.kinds import DAEMON_SET, Kind
from gpuyard.kube.taint_rules import TaintRule, TaintRuleListing
from gpuyard.vendors.exporter import VendorExporter
from gpuyard.vendors.profile import VendorProfile
from gpuyard.vendors.registry import vendor_exporters, vendor_profiles


@dataclass(frozen=True)
class Snapshot:
    spec: PolicySpec
    installation: Installation
    managed: Mapping[Kind, Sequence[Json]]
    """Our own objects. A kind is absent if the cluster does not serve it, or if it is unreadable."""
    unreadable: Mapping[Kind, str] = field(default_factory=dict)
    nodes: Mapping[str, NodeView] = field(default_factory=dict)
    slices: Sequence[SliceView] = ()
    taint_rules: TaintRuleListing = field(default_factory=TaintRuleListing)
    agents: Sequence[AgentPod] = ()
    runtime_pods: Sequence[RuntimePod] = ()
    runtime_holdup: str = ""
    """Why the next node's container runtime is not restarted yet."""
    crds: Mapping[str, CrdView] = field(default_factory=dict)
    namespace_labels: Mapping[str, str] = field(default_factory=dict)
    kueue_config: KueueConfig | None = None
    extended_resources: bool = False
    """Whether the API server keeps a DeviceClass's `extendedResourceName`."""
    foreign_classes: Mapping[str, str | None] = field(default_factory=dict)
    """The extended resource of each DeviceClass that gpuyard did not make, by the class's name."""
    physical_gpus: Sequence[PhysicalGpuView] | None = ()
    """The PhysicalGPUs, or None until they have been listed."""
    references: References = field(default_factory=dict)
    gpu_classes: Sequence[ResolvedGpuClass] | None = ()
    """None until they have been listed, as are the next two."""
    mps_claims: frozenset[tuple[str, str, str]] | None = frozenset()
    notices: Mapping[str, Mapping[str, str]] | None = field(default_factory=dict)
    """What agents say that they lack, by reason and node."""
    consumers: Sequence[GpuConsumer] = ()
    """Looked up only when an agent is about to be taken away."""

    def serves(self, *kinds: Kind) -> bool:
        return all(kind in self.managed or kind in self.unreadable for kind in kinds)

    def mode_of(self, node: NodeView) -> Mode:
        return labelled_mode(node.labels) or self.spec.resource_registration

    @property
    def agent_daemon_set(self) -> Json | None:
        """The agent's."""
        return next(
            (item for item in self.managed.get(DAEMON_SET, ()) if item["metadata"]["name"] == AGENT_NAME),
            None,
        )

    @property
    def agent_pod(self) -> Json | None:
        """The spec that the DaemonSet has now."""
        return self.agent_daemon_set and self.agent_daemon_set["spec"]["template"]["spec"]

    @property
    def placed_agents(self) -> list[tuple[AgentPod, NodeView]]:
        return [(pod, node) for pod in self.agents if (node := self.nodes.get(pod.node or ""))]

    @cached_property
    def modes(self) -> set[Mode]:
        return {self.spec.resource_registration, *map(self.mode_of, self.nodes.values())}

    @cached_property
    def profiles(self) -> list[VendorProfile]:
        return [dialect for vendor, dialect in vendor_profiles().items() if vendor in self.spec.vendors]

    @cached_property
    def exporters(self) -> dict[str, VendorExporter]:
        return vendor_exporters(self.spec, self.installation.kubelet_root)

    @cached_property
    def current_slices(self) -> list[SliceView]:
        """Those that the scheduler uses: of a pool's newest generation, and on a node that exists."""
        drivers = {dialect.driver for dialect in self.profiles}
        slices = [item for item in self.slices if item.driver in drivers and item.node in self.nodes]
        newest = {(s.driver, s.pool): s.generation for s in sorted(slices, key=lambda s: s.generation)}
        return [item for item in slices if item.generation == newest[item.driver, item.pool]]

    @cached_property
    def advertised(self) -> tuple[Counter[SelectorAttributes], Counter[SelectorAttributes]]:
        """Their devices, and their alternatives."""
        devices, alternatives = Counter[SelectorAttributes](), Counter[SelectorAttributes]()
        for item in map(self._under_taint_rules, self.current_slices):
            for totals, own in ((devices, item.devices), (alternatives, item.alternatives)):
                for traits, count in own.items():
                    totals[traits] += count
        return devices, alternatives

    @cached_property
    def plugin_gpus(self) -> dict[str, int]:
        """By resource."""
        names = [name for dialect in self.profiles for name in dialect.upstream.gpu_resources]
        found = {name for node in self.nodes.values() for name in node.plugin_gpus}
        names += [name for name in found for d in self.profiles if d.upstream.is_partition_resource(name)]
        return {name: sum(node.plugin_gpus.get(name, 0) for node in self.nodes.values()) for name in names}

    @cached_property
    def gpu_nodes(self) -> list[NodeView]:
        """Those with any GPU on offer."""
        sliced = {item.node for item in self.current_slices if item.devices or item.alternatives}
        return [n for n in self.nodes.values() if n.name in sliced or n.plugin_gpus.keys() & self.plugin_gpus]

    @property
    def gpu_count(self) -> int:
        return self.advertised[0].total() + sum(self.plugin_gpus.values())

    @property
    def count_caveat(self) -> str | None:
        """Why `on_offer` may have devices that the scheduler refuses."""
        if self.taint_rules.forbidden:
            return "the count ignores DeviceTaintRules, which the controller may not list"
        if names := [rule.name for rule in self.taint_rules.rules if not self._can_evaluate(rule)]:
            return f"the count ignores DeviceTaintRules that need CEL: {join_truncated(names, 5)}"
        return None

    @cached_property
    def _device_classes(self) -> dict[str, DeviceClass]:
        special = device_classes.partition_and_vfio_classes(
            self.spec.vendors, rebinding=self.spec.dra.manage_binding
        )
        generated = [made for resolved in self.gpu_classes or () for made in resolved.device_classes]
        return {
            made.name: made
            for made in (*device_classes.whole_gpu_classes(self.spec.vendors), *special, *generated)
        }

    def _can_evaluate(self, rule: TaintRule) -> bool:
        """The image has no CEL library, but the controller knows what its own classes select."""
        return not rule.expressions and (not rule.device_class or rule.device_class in self._device_classes)

    def _under_taint_rules(self, item: SliceView) -> SliceView:
        return item.without(is_tainted) if (is_tainted := self.taint_test(item)) else item

    def taint_test(self, item: SliceView) -> Callable[[CountedDevice], bool] | None:
        """Tells whether a DeviceTaintRule covers a device of the slice. It is None if no rule can."""
        rules = [
            rule
            for rule in self.taint_rules.rules
            if rule.covers_pool(item.driver, item.pool) and self._can_evaluate(rule)
        ]

        def is_tainted(offer: CountedDevice) -> bool:
            return any(
                rule.covers_device(offer.name)
                and (not rule.device_class or self._device_classes[rule.device_class].selects(offer.traits))
                for rule in rules
            )

        return is_tainted if rules else None
