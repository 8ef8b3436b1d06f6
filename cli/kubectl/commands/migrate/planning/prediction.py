"""Predicts a moved node by running the agent's and the controller's own pure functions on its PhysicalGPUs.

This is the one part of a plan that imports those two, so that their rules are not written twice.
"""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import MODE_LABEL, OBSERVED_FOR_LABEL, Mode
from gpuyard.cli.kubectl.commands.migrate.offer import is_discovered_label
from gpuyard.cli.kubectl.commands.migrate.planning.inputs import Inputs
from gpuyard.cli.kubectl.commands.migrate.planning.observed_gpus import faults_of, repartitioned, scanned_gpus
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.controller.cache.physicalgpu import ClassInputs, PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.clusterpolicy.components.agent_arguments import layout_config_map
from gpuyard.controller.clusterpolicy.components.agent_config import agent_config
from gpuyard.controller.nodelabels.desired import label_changes
from gpuyard.domain.cordon import Cordon
from gpuyard.domain.gpuclass_membership import GpuClass
from gpuyard.domain.partitions.layouts import Layout
from gpuyard.domain.partitions.planner import LayoutPhase
from gpuyard.domain.resourceslices import build_slices
from gpuyard.kube.objects import ConfigMap, Node, ResourceSlice
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import allocatable_devices, plugin_device, taints
from gpuyard.kubeletplugin.allocatable.plugin_config import choose_config
from gpuyard.kubeletplugin.physicalgpu.conditions import gpu_conditions
from gpuyard.kubeletplugin.resourceslice.devices import slice_devices
from gpuyard.kubeletplugin.state import NodeState, PhysicalGpuLabels
from gpuyard.vendors.other_stacks import clashing_switch_labels
from gpuyard.vendors.profile import VendorProfile
from gpuyard.vendors.registry import VENDORS, vendor_profiles, vendor_settings
from gpuyard.vendors.stack_components import SWITCHED_OFF

IMPORT_CURE = "give gpuyard the vendor's settings, which `kubectl gpu import` prints"

_LAYOUTS_KEY = "config.yaml"


@dataclass(frozen=True)
class NodePrediction:
    """A node once it has moved, its old pods have ended and its layouts are applied."""

    labels: Mapping[str, str]
    plugin_resources: Mapping[str, int]
    """What gpuyard's device plugin would advertise. In `dra` mode it does not run."""
    slices: Sequence[ResourceSlice]
    problems: Mapping[str, str]
    """What the move would do to the GPUs, or could not do, each with its cure."""
    withheld: Mapping[str, str]
    """Why GPUs would not be advertised, each with its cure."""
    one_per_container: bool
    """Whether the device plugin refuses a container that asks for several replicas."""
    is_divided: bool
    """Whether any GPU is shared or partitioned."""


class Predictor:
    def __init__(self, inputs: Inputs, spec: PolicySpec) -> None:
        self._inputs = inputs
        self._spec = spec
        self._profiles = {
            vendor: each for vendor, each in vendor_profiles().items() if vendor in spec.vendors
        }
        self._settings = NodeState(
            agent_config(spec),
            cordons=[Cordon.from_object(item) for item in inputs.cordons],
            layouts=[Layout.from_object(item) for item in inputs.layouts],
            classes=[GpuClass.of(item) for item in inputs.gpu_classes],
            mig_config=self._layout_file(),
            plugin_configs=self._plugin_configs(),
            external_allocations=(),
            drivers_with_slices=(),
        )

    def predict(
        self, node: Node, mode: Mode, gpus: Sequence[PhysicalGpu], slices: Sequence[ResourceSlice]
    ) -> NodePrediction:
        """`slices` are the node's present ones."""
        name = node["metadata"]["name"]
        labels = _labels_after_start(node["metadata"].get("labels", {}), mode)
        scanned = scanned_gpus(gpus, slices)
        state = replace(
            self._settings,
            name=name,
            mode=mode,
            labels=labels,
            gpus={vendor: [gpu for gpu in scanned if gpu.vendor == vendor] for vendor in VENDORS},
            faults={each.gpu.address: faults for each in gpus if (faults := faults_of(each))},
            physical_gpus={
                each.gpu.address: PhysicalGpuLabels(each.body["metadata"].get("labels", {})) for each in gpus
            },
        )
        # Layouts may select on the labels that the controller writes, so those are worked out first too.
        if state.layouts:
            state = replace(state, labels=self._labels(node, state, gpus))
        problems: dict[str, str] = {}
        state = self._with_layouts_applied(state, problems)
        choices = [choose_config(state, profile) for profile in self._profiles.values()]
        problems |= {each.problem: IMPORT_CURE for each in choices if each.problem and each.is_fallback}

        plugin_state = replace(state, mode=Mode.DP)
        resources: dict[str, int] = {}
        is_divided = False
        for profile in self._profiles.values():
            for device in allocatable_devices(plugin_state, profile, Mode.DP) or ():
                is_divided |= bool(device.sharing or device.partition)
                if named := plugin_device(plugin_state, profile, device):
                    resources[named[0]] = resources.get(named[0], 0) + 1
        return NodePrediction(
            self._labels(node, state, gpus),
            resources,
            [item for profile in self._profiles.values() for item in self._slices(state, profile)],
            problems,
            dict(_withheld(state)),
            mode is Mode.DP and any(each.config and each.config.one_per_container for each in choices),
            is_divided,
        )

    def _with_layouts_applied(self, state: NodeState, problems: dict[str, str]) -> NodeState:
        gpus = dict(state.gpus)
        for vendor, profile in self._profiles.items():
            desired = variants.desired_layouts(state, profile)
            for address, plan in variants.partition_plans(state, profile).items():
                source = desired[address].source
                cure = IMPORT_CURE if "=" in source else f"edit the GPUPartitionLayout {source}"
                if plan.change:
                    gpu = next(gpu for gpu in gpus[vendor] if gpu.address == address)
                    gpus[vendor], change = repartitioned(gpus[vendor], gpu, plan.change)
                    problems[f"{source} would REPARTITION a GPU {change}"] = cure
                elif plan.phase is not LayoutPhase.SETTLED:
                    problems[f"{source} cannot be applied, now or after a reboot: {plan.message}"] = cure
        return replace(state, gpus=gpus)

    def _labels(self, node: Node, state: NodeState, gpus: Sequence[PhysicalGpu]) -> dict[str, str]:
        views = list(_views(state, gpus[0].status["nodeInfo"]))
        # The labels of a vendor that gpuyard leaves alone stay with whoever writes them.
        labels = {
            key: value
            for key, value in state.labels.items()
            if not any(profile.upstream.is_discovered_label(key) for profile in self._profiles.values())
        }
        view = replace(NodeView.from_object(node), labels=labels)
        gate = self._inputs.has_extended_resources
        changes = label_changes(view, views, self._spec, dra_extended_resources=gate)
        # Our rule for Node Feature Discovery, or the operator, keeps the labels that say a GPU is there.
        present = {
            key: value
            for profile in self._profiles.values()
            for rule in profile.upstream.feature_rules
            for key, value in rule.labels.items()
            if self._spec.use_nfd_labeling and state.labels.get(key) == value and is_discovered_label(key)
        }
        return {key: value for key, value in (labels | changes | present).items() if value is not None}

    def _slices(self, state: NodeState, profile: VendorProfile) -> list[ResourceSlice]:
        features = variants.SliceFeatures(counters=self._inputs.has_counters)
        devices = [each for each in slice_devices(state, profile, features) or () if not taints(state, each)]
        return cast(list[ResourceSlice], build_slices(state.name, profile, devices))

    def _layout_file(self) -> bytes | GpuyardError | None:
        if not (name := layout_config_map(self._spec)):
            return None
        missing = GpuyardError(f"the ConfigMap {name} is missing, or has no key {_LAYOUTS_KEY}")
        return _files(self._inputs.config_maps.get(name)).get(_LAYOUTS_KEY, missing)

    def _plugin_configs(self) -> Mapping[str, bytes] | None:
        names = (settings.plugin_config_map for settings in vendor_settings(self._spec).values())
        name = next(filter(None, names), None)
        return _files(self._inputs.config_maps.get(name)) if name else None


def _labels_after_start(labels: Mapping[str, str], mode: Mode) -> dict[str, str]:
    switches = {key: SWITCHED_OFF for key in clashing_switch_labels() if key in labels}
    kept = {key: value for key, value in labels.items() if key != OBSERVED_FOR_LABEL}
    return kept | switches | {MODE_LABEL: mode.value}


def _views(state: NodeState, node_info: Json) -> Iterator[PhysicalGpuView]:
    """Yield the controller's view of the PhysicalGPUs that an agent in this state would write."""
    no_class = ClassInputs(frozenset(), None, ())
    for profile in vendor_profiles().values():
        layouts = variants.desired_layouts(state, profile)
        plans = variants.partition_plans(state, profile)
        for gpu in state.gpus[profile.vendor]:
            if gpu.parent:
                continue
            layout = layouts.get(gpu.address)
            found = gpu_conditions(state, gpu, plans.get(gpu.address), in_use=False)
            conditions = [{"type": name, **value._asdict()} for name, value in found.items()]
            yield PhysicalGpuView(
                name=gpu.address,
                node=state.name,
                gpu=variants.as_reported(state, profile, gpu, layout),
                node_info=node_info,
                host_port=None,
                layout=(layout.source, layout.generation) if layout else ("", 0),
                class_inputs=no_class,
                faults=frozenset(),
                item={"status": {"conditions": conditions}},
            )


def _withheld(state: NodeState) -> Iterator[tuple[str, str]]:
    for gpu in state.whole_gpus:
        if gpu.vendor not in state.config.vendors:
            yield f"the policy's vendors leave {gpu.vendor} out", "add the vendor, or leave the node out"
        elif not state.allows(gpu):
            yield "an ID filter or the exclude label leaves a GPU out", "change the filter or the label"
        elif state.cordons_on(gpu):
            yield "a GPU is cordoned", "run `kubectl gpu uncordon`, or accept that with --force"
        elif state.faults_of(gpu) or not gpu.responsive:
            yield "a GPU has a fault", "see `kubectl gpu node`, or accept that with --force"


def _files(config_map: ConfigMap | None) -> dict[str, bytes]:
    """Return what the agent finds where the ConfigMap is mounted."""
    item = cast(Json, config_map or {})
    files = {key: text.encode() for key, text in item.get("data", {}).items()}
    return files | {key: base64.b64decode(text) for key, text in item.get("binaryData", {}).items()}
