"""The state of the cluster at one moment, which is all that a component gets to see."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gpuyard.allocator.device_classes import DeviceClass, partition_and_vfio_classes, whole_gpu_classes
from gpuyard.allocator.kueue.config import KueueConfig
from gpuyard.allocator.resource_classes import ResourceClasses, needed_resources, resource_classes
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import Mode, labelled_mode
from gpuyard.api.names import DOMAIN
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import AgentPod, CrdView, NodeView, RuntimePod, SliceView
from gpuyard.controller.clusterpolicy.references import References
from gpuyard.controller.config import AGENT_NAME, Installation
from gpuyard.controller.devices.counting import CountedDevice, TaintTest
from gpuyard.controller.devices.gpuclass_resolution import ResolvedGpuClass
from gpuyard.domain.text import join_truncated
from gpuyard.kube.consumers import GpuConsumer
from gpuyard.kube.kinds import DAEMON_SET, DEVICE_CLASS, Kind
from gpuyard.kube.objects import DaemonSet, ObjectT, PodSpec
from gpuyard.kube.taint_rules import TaintRule, TaintRuleListing
from gpuyard.vendors.exporter import VendorExporter
from gpuyard.vendors.profile import VendorProfile
from gpuyard.vendors.registry import vendor_exporters, vendor_profiles, vendor_settings
from gpuyard.vendors.running_operators import RunningOperators

_MAX_NAMED_RULES = 5


@dataclass(frozen=True)
class Snapshot:
    """A field that is None has not been listed yet."""

    spec: PolicySpec
    installation: Installation
    managed: Mapping[Kind[Any], Sequence[Any]]
    """The objects that the controller created. A kind is absent if it is not served or is `unreadable`."""
    unreadable: Mapping[Kind[Any], str] = field(default_factory=dict)
    """The error for each kind that cannot be listed."""
    nodes: Mapping[str, NodeView] = field(default_factory=dict)
    slices: Sequence[SliceView] = ()
    taint_rules: TaintRuleListing = field(default_factory=TaintRuleListing)
    agents: Sequence[AgentPod] = ()
    runtime_pods: Sequence[RuntimePod] = ()
    runtime_holdup: str = ""
    """Why the next node's container runtime has not been restarted yet."""
    crds: Mapping[str, CrdView] = field(default_factory=dict)
    namespace_labels: Mapping[str, str] = field(default_factory=dict)
    kueue_config: KueueConfig | None = None
    """Here None means that Kueue's ConfigMap does not exist."""
    extended_resources: bool = False
    """Whether the API server keeps a DeviceClass's `extendedResourceName`."""
    foreign_classes: Mapping[str, str | None] = field(default_factory=dict)
    """The extended resource of each DeviceClass that gpuyard did not create, by the class's name."""
    foreign_runtime_classes: frozenset[str] = frozenset()
    """The names of the RuntimeClasses that gpuyard did not create."""
    has_gpu_operator: bool | None = False
    """Whether the cluster has a ClusterPolicy of NVIDIA's GPU Operator."""
    operators: RunningOperators = field(default_factory=RunningOperators)
    """The components of the vendors' operators that the agent has to stay clear of."""
    physical_gpus: Sequence[PhysicalGpuView] | None = ()
    references: References = field(default_factory=dict)
    gpu_classes: Sequence[ResolvedGpuClass] | None = ()
    mps_claims: frozenset[tuple[str, str, str]] | None = frozenset()
    """The UID, the driver and the node of each allocated claim that requests MPS."""
    notices: Mapping[str, Mapping[str, str]] | None = field(default_factory=dict)
    """The agents' messages about what their nodes lack, by reason and then by node."""
    consumers: Sequence[GpuConsumer] = ()
    """The pods that have claims. They are looked up only when an agent is about to be removed."""

    def serves(self, *kinds: Kind[Any]) -> bool:
        return all(kind in self.managed or kind in self.unreadable for kind in kinds)

    def mode_of(self, node: NodeView) -> Mode:
        return labelled_mode(node.labels) or self.spec.resource_registration

    def objects(self, kind: Kind[ObjectT]) -> Sequence[ObjectT]:
        """Return the objects of that kind which the controller has created."""
        return self.managed.get(kind, ())

    def daemon_set(self, name: str) -> DaemonSet | None:
        for item in self.objects(DAEMON_SET):
            if item["metadata"]["name"] == name:
                return item
        return None

    @property
    def agent_daemon_set(self) -> DaemonSet | None:
        return self.daemon_set(AGENT_NAME)

    @property
    def agent_pod(self) -> PodSpec | None:
        """The pod spec that the agent's DaemonSet has now."""
        daemon_set = self.agent_daemon_set
        return daemon_set["spec"]["template"]["spec"] if daemon_set else None

    @property
    def placed_agents(self) -> list[tuple[AgentPod, NodeView]]:
        """Each agent pod that is on an existing node, with that node."""
        return [(pod, self.nodes[pod.node]) for pod in self.agents if pod.node and pod.node in self.nodes]

    @cached_property
    def modes(self) -> set[Mode]:
        """The policy's mode, and the mode of every node."""
        return {self.spec.resource_registration, *map(self.mode_of, self.nodes.values())}

    @cached_property
    def profiles(self) -> list[VendorProfile]:
        """The profiles of the vendors that the policy manages."""
        return [profile for vendor, profile in vendor_profiles().items() if vendor in self.spec.vendors]

    @cached_property
    def exporters(self) -> dict[str, VendorExporter]:
        """The vendors' exporters that the policy deploys, by vendor."""
        return vendor_exporters(self.spec, self.installation.kubelet_root)

    @cached_property
    def builtin_device_classes(self) -> list[DeviceClass]:
        vendors = self.spec.vendors
        rebinding = self.spec.dra.manage_binding
        fixed = [*whole_gpu_classes(vendors), *partition_and_vfio_classes(vendors, rebinding=rebinding)]
        return self.resource_classes.added_to(fixed)

    @cached_property
    def resource_classes(self) -> ResourceClasses:
        """The DeviceClasses that serve the resources of partitions and renamed shares."""
        if not (self.extended_resources and Mode.DRA in self.modes):
            return ResourceClasses((), {})
        needed = needed_resources({attributes for item in self.current_slices for attributes in item.devices})
        # A config may rename shares at any time, and a waiting pod would take one before we could react.
        settings = vendor_settings(self.spec)
        expected = {p.upstream.class_resource for p in self.profiles if settings[p.vendor].plugin_config_map}
        suffixes = tuple(f".{profile.vendor}.{DOMAIN}" for profile in self.profiles)
        names = [item["metadata"]["name"] for item in self.objects(DEVICE_CLASS)]
        ours = [name for name in names if name.endswith(suffixes)]
        found = resource_classes(needed | expected, ours, self.foreign_classes, self.kueue_config)
        return replace(
            found, obstacles={name: why for name, why in found.obstacles.items() if name in needed}
        )

    @cached_property
    def generated_device_classes(self) -> list[DeviceClass]:
        """The DeviceClasses of the GPUClasses."""
        return [generated for resolved in self.gpu_classes or () for generated in resolved.device_classes]

    @cached_property
    def current_slices(self) -> list[SliceView]:
        """The slices that the scheduler uses: those of a pool's newest generation, on a node that exists."""
        drivers = {profile.driver for profile in self.profiles}
        slices = [item for item in self.slices if item.driver in drivers and item.node in self.nodes]
        newest: dict[tuple[str, str], int] = {}
        for item in slices:
            pool = item.driver, item.pool
            newest[pool] = max(item.generation, newest.get(pool, item.generation))
        return [item for item in slices if item.generation == newest[item.driver, item.pool]]

    @cached_property
    def plugin_gpus(self) -> dict[str, int]:
        """The number of GPUs that device plugins advertise, by extended resource."""
        totals = Counter[str]()
        for node in self.nodes.values():
            totals.update(node.plugin_gpus)
        return {
            resource: count
            for resource, count in totals.items()
            if any(profile.upstream.is_served_resource(resource) for profile in self.profiles)
        }

    @cached_property
    def gpu_nodes(self) -> list[NodeView]:
        """The nodes that advertise any GPU."""
        with_devices = {item.node for item in self.current_slices if item.devices or item.alternatives}
        return [
            node
            for node in self.nodes.values()
            if node.name in with_devices or node.plugin_gpus.keys() & self.plugin_gpus
        ]

    @cached_property
    def gpu_count(self) -> int:
        """The number of GPUs that the nodes advertise, in either mode."""
        in_slices = sum(sum(self.after_taint_rules(item).devices.values()) for item in self.current_slices)
        return in_slices + sum(self.plugin_gpus.values())

    @property
    def count_caveat(self) -> str | None:
        """Why `gpu_count` may include devices that the scheduler does not allocate."""
        if self.taint_rules.forbidden:
            return "the count ignores DeviceTaintRules, which the controller may not list"
        names = [rule.name for rule in self.taint_rules.rules if not self._can_evaluate(rule)]
        if names:
            listed = join_truncated(names, _MAX_NAMED_RULES)
            return f"the count ignores DeviceTaintRules that need CEL: {listed}"
        return None

    def after_taint_rules(self, item: SliceView) -> SliceView:
        """Return the slice without the devices that a DeviceTaintRule taints."""
        is_tainted = self.taint_test(item)
        return item.without(is_tainted) if is_tainted else item

    def taint_test(self, item: SliceView) -> TaintTest | None:
        """Return a test of whether a DeviceTaintRule taints a device of the slice, or None if no rule can."""
        rules = [
            rule
            for rule in self.taint_rules.rules
            if rule.covers_pool(item.driver, item.pool) and self._can_evaluate(rule)
        ]

        def is_tainted(device: CountedDevice) -> bool:
            return any(self._taints(rule, device) for rule in rules)

        return is_tainted if rules else None

    @cached_property
    def _classes_by_name(self) -> dict[str, DeviceClass]:
        return {known.name: known for known in (*self.builtin_device_classes, *self.generated_device_classes)}

    def _can_evaluate(self, rule: TaintRule) -> bool:
        """The image has no CEL library, but the controller knows what its own classes select."""
        return not rule.expressions and (not rule.device_class or rule.device_class in self._classes_by_name)

    def _taints(self, rule: TaintRule, device: CountedDevice) -> bool:
        if not rule.covers_device(device.name):
            return False
        return not rule.device_class or self._classes_by_name[rule.device_class].selects(device.attributes)
