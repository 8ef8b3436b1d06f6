"""The small views that the cache keeps of Nodes, ResourceSlices, pods and CRDs.

A change to a field that is not in a view triggers no reconcile.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import cast

from gpuyard.allocator import device_classes
from gpuyard.allocator.device_classes import SelectorAttributes
from gpuyard.api import maintenance
from gpuyard.api.gpudriver.names import DIGEST_ANNOTATION, TEMPLATE_ANNOTATION
from gpuyard.api.gpuremediation.names import REPLACEMENT_CONDITION
from gpuyard.api.health import UNHEALTHY_TAINT
from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.names import DOMAIN
from gpuyard.api.physicalgpu.names import CONTROLLER_FIELD_MANAGER
from gpuyard.api.schema import field_paths
from gpuyard.controller.devices import counting
from gpuyard.controller.devices.counting import CountedDevice
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.kinds import is_terminating
from gpuyard.kube.objects import Condition, GenericObject, Node, ObjectMeta, Pod, ResourceSlice
from gpuyard.kube.pods import describe_pod_problem
from gpuyard.kube.quantities import parse_amount
from gpuyard.kube.runtime_handlers import reported_handlers
from gpuyard.kube.scheduling import runs_kubelet_1_34
from gpuyard.vendors.maintenance_lookup import driver_provider
from gpuyard.vendors.registry import VENDORS, vendor_profiles

DRA_DRIVERS = {profile.driver for profile in vendor_profiles().values()}
NAME_LABEL = "app.kubernetes.io/name"
DRIVER_POD_NAME = "gpuyard-driver"
RUNTIME_POD_NAME = "gpuyard-runtime"

_UPSTREAM_NAMES = [profile.upstream for profile in vendor_profiles().values()]
_WHOLE_GPU_CLASSES = {found.name: found for found in device_classes.whole_gpu_classes(VENDORS)}
_KEPT_ANNOTATIONS = (
    maintenance.MAINTENANCE_ANNOTATION,
    maintenance.VALIDATION_ANNOTATION,
    maintenance.VALIDATE_ANNOTATION,
    driver_provider().restart_annotation,
)
_KEPT_CONDITIONS = (maintenance.MAINTENANCE_CONDITION, maintenance.VALIDATED_CONDITION)


@dataclass(frozen=True)
class NodeView:
    name: str
    labels: Mapping[str, str]
    ready: bool
    cpu: Decimal
    memory: Decimal
    plugin_gpus: Mapping[str, int]
    """The GPUs that device plugins have made allocatable, by resource name."""
    taints: Mapping[str, str] = field(default_factory=dict)
    """The value of each taint that keeps a DaemonSet's new pods off the node, by key."""
    stale_plugin_resources: frozenset[str] = frozenset()
    """The resources of a device plugin that has gone, which Kubernetes 1.34 still leaves to that plugin."""
    address: str | None = None
    managed_labels: frozenset[str] = frozenset()
    """The keys of the labels that we were the last to write, according to `managedFields`."""
    annotations: Mapping[str, str] = field(default_factory=dict)
    """The annotations that concern maintenance and validation."""
    conditions: Mapping[str, Condition] = field(default_factory=dict)
    """The conditions that concern maintenance and validation, by type."""
    replacement_condition: Condition | None = None
    """The condition with which remediation asks for the node's replacement."""
    resources: frozenset[str] = frozenset()
    """The extended resources of which the node has a non-zero amount."""
    unschedulable: bool = False
    terminating: bool = False
    boot_id: str = ""
    kernel_version: str = ""
    has_managed_fields: bool = False
    runtime_handlers: frozenset[str] = frozenset()
    """The handlers that its container runtime reports. Older runtimes report none."""

    @property
    def has_maintenance_marks(self) -> bool:
        return self.has_our_driver or maintenance.UNVALIDATED_TAINT in self.taints

    @property
    def has_our_driver(self) -> bool:
        return maintenance.DRIVER_LABEL in self.labels or maintenance.DRIVER_LOADING_LABEL in self.labels

    @classmethod
    def from_object(cls, node: Node) -> "NodeView":
        metadata = node["metadata"]
        spec = node.get("spec", {})
        status = node.get("status", {})
        allocatable = {name: parse_amount(amount) for name, amount in status.get("allocatable", {}).items()}
        gpus = {name: int(count) for name, count in allocatable.items() if _is_gpu_resource(name)}
        internal_ips = [
            entry["address"] for entry in status.get("addresses", ()) if entry["type"] == "InternalIP"
        ]
        return cls(
            name=metadata["name"],
            labels=metadata.get("labels", {}),
            ready=is_condition_true(node, "Ready"),
            cpu=allocatable.get("cpu", Decimal()),
            memory=allocatable.get("memory", Decimal()),
            plugin_gpus={name: count for name, count in gpus.items() if count},
            taints={
                taint["key"]: taint.get("value", "")
                for taint in spec.get("taints", [])
                if taint["effect"] == "NoSchedule" and not taint["key"].startswith("node.kubernetes.io/")
            },
            stale_plugin_resources=frozenset(
                name for name, count in gpus.items() if not count and runs_kubelet_1_34(node)
            ),
            address=internal_ips[0] if internal_ips else None,
            managed_labels=_managed_labels(metadata),
            annotations={
                key: value
                for key, value in metadata.get("annotations", {}).items()
                if key in _KEPT_ANNOTATIONS
            },
            conditions={
                condition["type"]: _without_heartbeat(condition)
                for condition in status.get("conditions", ())
                if condition["type"] in _KEPT_CONDITIONS
            },
            replacement_condition=conditions_by_type(node).get(REPLACEMENT_CONDITION),
            resources=frozenset(name for name, count in allocatable.items() if "/" in name and count),
            unschedulable=spec.get("unschedulable", False),
            terminating=is_terminating(node),
            boot_id=status.get("nodeInfo", {}).get("bootID", ""),
            kernel_version=status.get("nodeInfo", {}).get("kernelVersion", ""),
            has_managed_fields=bool(metadata.get("managedFields")),
            runtime_handlers=reported_handlers(node),
        )


def _is_gpu_resource(name: str) -> bool:
    return any(upstream.is_served_resource(name) for upstream in _UPSTREAM_NAMES)


def _managed_labels(metadata: ObjectMeta) -> frozenset[str]:
    return frozenset(
        key.removeprefix("f:")
        for entry in metadata.get("managedFields", ())
        if entry.get("manager") == CONTROLLER_FIELD_MANAGER
        for key in entry.get("fieldsV1", {}).get("f:metadata", {}).get("f:labels", ())
    )


def _without_heartbeat(condition: Condition) -> Condition:
    return cast("Condition", {key: value for key, value in condition.items() if key != "lastHeartbeatTime"})


@dataclass(frozen=True)
class SliceView:
    driver: str
    pool: str
    generation: int
    node: str | None
    ours: bool
    """Whether our agent published it. A vendor's driver that takes a slice over keeps our labels on it."""
    devices: Mapping[SelectorAttributes, int]
    """How many claims the untainted devices could serve at once."""
    usable: frozenset[str] = frozenset()
    """The names of the devices that are in the driver's own DeviceClass and are not unhealthy."""
    alternatives: Mapping[SelectorAttributes, int] = field(default_factory=dict)
    """How many claims could be served in place of whole GPUs, by partitions made on demand or by VFIO."""
    untainted: tuple[CountedDevice, ...] = ()
    """The devices behind those two counts, so that a DeviceTaintRule can take some away."""

    def without(self, is_tainted: Callable[[CountedDevice], bool]) -> "SliceView":
        """Return the view with these devices left out of its counts."""
        devices, alternatives = counting.count_claims(self.untainted, is_tainted)
        return replace(self, devices=devices, alternatives=alternatives)

    @classmethod
    def from_object(cls, resource_slice: ResourceSlice) -> "SliceView | None":
        """Return None for a slice of a driver that is not one of ours."""
        spec = resource_slice["spec"]
        driver = spec["driver"]
        if driver not in DRA_DRIVERS:
            return None
        untainted = []
        usable = set()
        for device in spec.get("devices") or ():
            taints = {taint["key"] for taint in device.get("taints", ()) if taint["effect"] != "None"}
            attributes = device_classes.selector_attributes(driver, device.get("attributes", {}))
            if UNHEALTHY_TAINT not in taints and _WHOLE_GPU_CLASSES[driver].selects(attributes):
                usable.add(device["name"])
            if not taints:
                untainted.append(CountedDevice.of(device, attributes))
        devices, alternatives = counting.count_claims(untainted)
        return cls(
            driver=driver,
            pool=spec["pool"]["name"],
            generation=spec["pool"].get("generation", 0),
            node=spec.get("nodeName"),
            ours=_is_our_slice(resource_slice),
            devices=devices,
            usable=frozenset(usable),
            alternatives=alternatives,
            untainted=tuple(untainted),
        )


def _is_our_slice(resource_slice: ResourceSlice) -> bool:
    devices = resource_slice["spec"].get("devices") or ()
    # From Kubernetes 1.35 on, counters have slices of their own, which have no attributes to go by.
    if not devices and resource_slice["spec"].get("sharedCounters"):
        return MANAGED_BY.items() <= resource_slice["metadata"].get("labels", {}).items()
    return any(f"{DOMAIN}/vendor" in device.get("attributes", {}) for device in devices)


@dataclass(frozen=True)
class AgentPod:
    node: str | None
    ready: bool
    terminating: bool
    waiting_reason: str | None
    """Why its container is not running, as the kubelet puts it."""
    name: str = ""
    address: str | None = None

    @classmethod
    def from_object(cls, pod: Pod) -> "AgentPod | None":
        """Return None for the other pods that come through the same watch."""
        if pod["metadata"].get("labels", {}).get(NAME_LABEL) in (DRIVER_POD_NAME, RUNTIME_POD_NAME):
            return None
        states = [container["state"] for container in pod.get("status", {}).get("containerStatuses", [])]
        return cls(
            node=pod["spec"].get("nodeName"),
            ready=is_condition_true(pod, "Ready"),
            terminating=is_terminating(pod),
            waiting_reason=next(
                (state["waiting"].get("reason") for state in states if "waiting" in state), None
            ),
            name=pod["metadata"]["name"],
            address=pod.get("status", {}).get("podIP"),
        )


@dataclass(frozen=True)
class DriverPod:
    """A pod that runs the kernel driver of a GPUDriver."""

    name: str
    uid: str
    node: str
    group: str
    digest: str
    started: bool
    """Whether the driver is loaded. Unlike `ready`, this stays true while the node is out of reach."""
    ready: bool
    terminating: bool
    restarts: int
    problem: str | None
    template: str = ""
    """A digest of the template that the pod was made from. Pods of the first release have none."""
    initializing: str | None = None
    """The name of the init container that is running."""

    @classmethod
    def from_object(cls, pod: Pod) -> "DriverPod | None":
        """Return None for any other pod, and for one that has not been scheduled."""
        metadata = pod["metadata"]
        node = pod["spec"].get("nodeName")
        group = metadata.get("labels", {}).get(maintenance.DRIVER_LABEL)
        if not (node and group):
            return None
        statuses = pod.get("status", {}).get("containerStatuses", [])
        driver_container = driver_provider().container_name
        init_statuses = pod.get("status", {}).get("initContainerStatuses", [])
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            node=node,
            group=group,
            digest=metadata.get("annotations", {}).get(DIGEST_ANNOTATION, ""),
            started=any(status["name"] == driver_container and status.get("started") for status in statuses),
            ready=is_condition_true(pod, "Ready"),
            terminating=is_terminating(pod),
            restarts=max((status["restartCount"] for status in statuses), default=0),
            problem=describe_pod_problem(pod),
            template=metadata.get("annotations", {}).get(TEMPLATE_ANNOTATION, ""),
            initializing=next((init["name"] for init in init_statuses if "running" in init["state"]), None),
        )


@dataclass(frozen=True)
class RuntimePod:
    """A pod that checks the configuration of its node's container runtimes."""

    name: str
    uid: str
    node: str
    arguments: tuple[str, ...]
    checked: bool
    """Whether it has checked the runtimes at least once."""
    ready: bool
    """Whether the runtimes are as wanted. Unlike the pod's condition, this outlasts an unreachable node."""
    terminating: bool

    @classmethod
    def from_object(cls, pod: Pod) -> "RuntimePod | None":
        """Return None for any other pod, and for one that has not been scheduled."""
        metadata = pod["metadata"]
        node = pod["spec"].get("nodeName")
        if not node or metadata.get("labels", {}).get(NAME_LABEL) != RUNTIME_POD_NAME:
            return None
        statuses = pod.get("status", {}).get("containerStatuses", [])
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            node=node,
            arguments=tuple(pod["spec"]["containers"][0].get("args", ())),
            checked=any(status.get("started") for status in statuses),
            ready=any(status.get("ready") for status in statuses),
            terminating=is_terminating(pod),
        )


@dataclass(frozen=True)
class CrdView:
    name: str
    generation: int
    established: bool
    namespaced: bool
    fields: frozenset[str]
    """The paths of the schema's fields, if the CRD is one of ours."""

    @classmethod
    def from_object(cls, crd: GenericObject) -> "CrdView":
        return cls(
            name=crd["metadata"]["name"],
            generation=crd["metadata"]["generation"],
            established=is_condition_true(crd, "Established"),
            namespaced=crd["spec"]["scope"] == "Namespaced",
            fields=field_paths(dict(crd)) if crd["spec"]["group"] == DOMAIN else frozenset(),
        )
