"""The cluster before and after a move, with the cure for each thing that a moved node would lose."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import cast

from gpuyard.allocator import device_classes
from gpuyard.allocator.device_plugins import gpu_resources, vendor_of
from gpuyard.allocator.resource_classes import needed_resources, resource_classes
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.modes import Mode, labelled_mode
from gpuyard.cli.kubectl.commands.migrate.offer import NodeOffer, is_discovered_label, offer_of
from gpuyard.cli.kubectl.commands.migrate.planning.cluster_view import ClusterView, Nodes
from gpuyard.cli.kubectl.commands.migrate.planning.inputs import Inputs
from gpuyard.cli.kubectl.commands.migrate.planning.observed_gpus import staleness
from gpuyard.cli.kubectl.commands.migrate.planning.prediction import IMPORT_CURE, NodePrediction, Predictor
from gpuyard.cli.kubectl.commands.migrate.selection import uses_device_plugin
from gpuyard.cli.kubectl.shared import feature_gates
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.objects import DeviceClass, KubeObject, Node, ResourceSlice
from gpuyard.kube.pods import extended_resources
from gpuyard.kube.scheduling import runs_kubelet_1_34
from gpuyard.vendors.registry import vendor_profiles, vendor_settings

_AGENT_LABELS = {"app.kubernetes.io/name": "gpuyard-agent"}
_NEWEST = "9999"
"""The creation time of a class that the move would create. It sorts after every real one."""


class Forecast:
    def __init__(self, inputs: Inputs, targets: Mapping[str, Mode]) -> None:
        self.inputs = inputs
        self.targets = targets
        self.moved: Nodes = frozenset(targets)
        spec = inputs.spec_or_default
        profiles = [profile for vendor, profile in vendor_profiles().items() if vendor in spec.vendors]
        self.gpu_drivers = frozenset(profile.driver for profile in vendor_profiles().values())
        self.lacking_drivers = frozenset(
            name for each in profiles for name in each.upstream.other_dra_drivers
        )
        self._replaced_drivers = self.lacking_drivers | {profile.driver for profile in profiles}
        self._spec = spec
        self._predictor = Predictor(inputs, spec)
        self._gpus: dict[str, list[PhysicalGpu]] = defaultdict(list)
        for physical in inputs.gpus:
            self._gpus[physical.node].append(physical)
        self._slices: dict[str, list[ResourceSlice]] = defaultdict(list)
        for item in inputs.slices:
            self._slices[item["spec"].get("nodeName", "")].append(item)
        self._predict = cache(self._predict_in)
        self.nodes_with_several_replicas = cache(self._find_nodes_with_several_replicas)
        self._obstacles: Mapping[str, str] = {}

        self.stale = self._find_stale_nodes()
        """Why a node's PhysicalGPUs cannot be relied on, by node."""
        self.unpredicted: Nodes = frozenset(self.stale) if inputs.can_predict else self.moved
        """These nodes are left as they are in `after`, and nothing that may run on them is passed."""
        self.predictions = {
            name: self._predict(name, targets[name])
            for name in sorted(self.moved - self.unpredicted)
            if not self._has_arrived(name)
        }
        classes = {item["metadata"]["name"]: item for item in inputs.device_classes}
        self.before = ClusterView(self._snapshot(classes, inputs.nodes, inputs.slices))
        self.after = self._build_after(classes)
        self.offers: dict[str, tuple[NodeOffer, NodeOffer]] = {
            name: (offer_of(self.before.snapshot, name), offer_of(self.after.snapshot, name))
            for name in targets
        }
        """What each moved node offers before and after."""
        self.cut: Nodes = frozenset(
            name for name, (old, new) in self.offers.items() if new.missing_resources(old)
        )

    def mode_of(self, node: str) -> Mode | None:
        default = self.inputs.spec.resource_registration if self.inputs.spec else None
        return labelled_mode(self.inputs.nodes[node]["metadata"].get("labels", {})) or default

    @cached_property
    def taken_over(self) -> Nodes:
        """The moved nodes that another stack serves, or is still being taken off."""
        return frozenset(
            node
            for node in self.predictions
            if self.mode_of(node) not in (Mode.DP, Mode.DRA) or self._has_operators_toolkit(node)
        )

    @cached_property
    def with_our_toolkit(self) -> Nodes:
        runtime = self._spec.runtime
        if not (runtime.configure and runtime.toolkit_image):
            return frozenset()
        return self.after.selected_by(runtime.node_selector, [])

    @cached_property
    def plugin_pods(self) -> Counter[str]:
        """How many pods have GPUs from a device plugin, by node."""
        on_moved = (pod for pod in self.inputs.pods or () if pod["spec"].get("nodeName") in self.moved)
        return Counter(pod["spec"]["nodeName"] for pod in on_moved if uses_device_plugin(pod))

    @cached_property
    def held_by_plugin_pods(self) -> Nodes:
        """The nodes on which DRA withholds more than the device plugin's pods have, until those end."""
        return frozenset(
            node
            for node, prediction in self.predictions.items()
            if self.targets[node] is Mode.DRA
            and self.plugin_pods[node]
            and (prediction.is_divided or runs_kubelet_1_34(self.inputs.nodes[node]))
        )

    def one_per_container(self, resource: str) -> Nodes:
        """Return the nodes on which gpuyard's device plugin would refuse a container several replicas."""
        return frozenset(
            node
            for node, prediction in self.predictions.items()
            if prediction.one_per_container and resource in prediction.plugin_resources
        )

    def _find_nodes_with_several_replicas(self, resource: str) -> Nodes:
        """Return the nodes on which a pod has more than one of the resource now."""
        specs = (pod["spec"] for pod in self.inputs.pods or () if pod["spec"].get("nodeName") in self.moved)
        return frozenset(spec["nodeName"] for spec in specs if extended_resources(spec).get(resource, 0) > 1)

    def resource_cure(self, node: str, resource: str) -> str:
        if node not in self.predictions:
            return "edit the manifest"
        as_plugin = self.predictions[node].plugin_resources.get(resource, 0)
        if self.targets[node] is Mode.DRA and as_plugin > self.after.counts(resource)[node]:
            if resource in self._obstacles:
                return f"use --to dp; under DRA, {self._obstacles[resource]}"
            vendor = vendor_of(resource)
            domain = vendor and vendor_profiles()[vendor].upstream.class_resource.partition("/")[0]
            if not self.inputs.has_extended_resources and resource.startswith(f"{domain}/"):
                return f"use --to dp, or turn the feature gate {feature_gates.EXTENDED_RESOURCE} on"
            return "use --to dp, since no DeviceClass serves this resource, or use a claim"
        return self.claim_cure(node) or IMPORT_CURE

    def claim_cure(self, node: str) -> str | None:
        """Return the cure for whatever is known to take devices from the node."""
        prediction = self.predictions.get(node)
        cures = [*prediction.problems.values(), *prediction.withheld.values()] if prediction else []
        return next(iter(cures), None)

    def label_cure(self, node: str, key: str) -> str:
        old, new = self.before.labels(node).get(key), self.after.labels(node).get(key)
        if not is_discovered_label(key) or node not in self.predictions:
            return "select on another label"
        if not self._spec.inventory.node_labels:
            return "turn inventory.nodeLabels on in the policy"
        if self.targets[node] is Mode.DRA and self._predict(node, Mode.DP).labels.get(key) == old:
            return f"use --to dp, or turn the feature gate {feature_gates.EXTENDED_RESOURCE} on"
        if node in self.cut:
            return self.claim_cure(node) or IMPORT_CURE
        return "select on another label" if new is None else "edit the selector"

    def _predict_in(self, node: str, mode: Mode) -> NodePrediction:
        return self._predictor.predict(self.inputs.nodes[node], mode, self._gpus[node], self._slices[node])

    def _find_stale_nodes(self) -> dict[str, str]:
        pods = self.inputs.pods
        with_agent = {
            pod["spec"].get("nodeName")
            for pod in pods or ()
            if _AGENT_LABELS.items() <= pod["metadata"].get("labels", {}).items()
            and is_condition_true(pod, "Ready")
        }
        reasons = {
            name: staleness(
                self.inputs.nodes[name], self._gpus[name], has_agent_pod=pods is None or name in with_agent
            )
            for name in self.targets
        }
        return {name: reason for name, reason in reasons.items() if reason}

    def _has_arrived(self, node: str) -> bool:
        """A node that gpuyard already serves through DRA needs no prediction, as its slices tell more."""
        is_in_dra = self.mode_of(node) is self.targets[node] is Mode.DRA
        return (
            is_in_dra
            and any(map(_is_ours, self._slices[node]))
            and not gpu_resources(self.inputs.nodes[node])
        )

    def _has_operators_toolkit(self, node: str) -> bool:
        facts = self.inputs.runtime_classes
        return bool(facts and facts.runs_operators_toolkit(self.inputs.nodes[node]))

    def _build_after(self, classes: Mapping[str, DeviceClass]) -> ClusterView:
        nodes = dict(self.inputs.nodes)
        lingering = {}
        slices = [
            item
            for item in self.inputs.slices
            if not (
                item["spec"].get("nodeName") in self.predictions
                and item["spec"]["driver"] in self._replaced_drivers
            )
        ]
        for name, prediction in self.predictions.items():
            node = nodes[name]
            allocatable = node.get("status", {}).get("allocatable", {})
            # `migrate start` waits for the old plugin's resources to go, and removes what 1.34 leaves.
            resources = {key: amount for key, amount in allocatable.items() if not vendor_of(key)}
            if self.targets[name] is Mode.DP:
                resources |= {key: str(count) for key, count in prediction.plugin_resources.items()}
            slices += prediction.slices
            status = {**node.get("status", {}), "allocatable": resources, "capacity": resources}
            metadata = {**node["metadata"], "labels": prediction.labels}
            nodes[name] = cast(Node, {**node, "metadata": metadata, "status": status})
            old_labels = node["metadata"].get("labels", {})
            lingering[name] = {key: old_labels[key] for key in old_labels.keys() - prediction.labels.keys()}
        if any(self.targets[name] is Mode.DRA for name in self.predictions):
            classes = self._classes_after(classes, slices)
        return ClusterView(self._snapshot(classes, nodes, slices), lingering)

    def _classes_after(
        self, stored: Mapping[str, DeviceClass], slices: Sequence[ResourceSlice]
    ) -> dict[str, DeviceClass]:
        """The controller makes its classes as soon as a node is in `dra` mode, and leaves others' alone."""
        spec, extended = self._spec, self.inputs.has_extended_resources
        foreign = {name: item for name, item in stored.items() if not _is_ours(item)}
        wanted = [
            *device_classes.whole_gpu_classes(spec.vendors),
            *device_classes.partition_and_vfio_classes(spec.vendors, rebinding=spec.dra.manage_binding),
        ]
        if extended:
            needed = needed_resources(
                {
                    device_classes.selector_attributes(item["spec"]["driver"], device.get("attributes", {}))
                    for item in slices
                    for device in item["spec"].get("devices") or ()
                }
            )
            expected = {
                vendor_profiles()[vendor].upstream.class_resource
                for vendor, settings in vendor_settings(spec).items()
                if settings.plugin_config_map and vendor in spec.vendors
            }
            holders = {name: item["spec"].get("extendedResourceName") for name, item in foreign.items()}
            found = resource_classes(
                needed | expected, stored.keys() - foreign.keys(), holders, self.inputs.kueue
            )
            self._obstacles = {name: why for name, why in found.obstacles.items() if name in needed}
            wanted = found.added_to(wanted)
        made = {
            each.name: cast(DeviceClass, device_classes.manifest(each, extended=extended)) for each in wanted
        }
        for item in made.values():
            item["metadata"]["creationTimestamp"] = _NEWEST
        return {**stored, **made, **foreign}

    def _snapshot(
        self, classes: Mapping[str, DeviceClass], nodes: Mapping[str, Node], slices: Sequence[ResourceSlice]
    ) -> Snapshot:
        snapshot = Snapshot(classes, nodes)
        snapshot.add_slices(slices, self.inputs.taint_rules)
        return snapshot


def _is_ours(item: KubeObject) -> bool:
    return MANAGED_BY.items() <= item["metadata"].get("labels", {}).items()
