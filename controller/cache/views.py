"""The little that is kept of each watched object. A change to anything else wakes nobody."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal

from gpuyard.api import maintenance as lifecycle
from gpuyard.api.health import UNHEALTHY_TAINT
from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.names import DOMAIN
from gpuyard.api.physicalgpu.names import CONTROLLER_FIELD_MANAGER
from gpuyard.api.schema import field_paths
from gpuyard.controller.devices import counting, device_classes
from gpuyard.controller.devices.counting import CountedDevice
from gpuyard.controller.devices.device_classes import SelectorAttributes
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.kinds import is_terminating
from gpuyard.kube.pods import describe_pod_problem
from gpuyard.kube.quantities import parse_amount
from gpuyard.kube.scheduling import runs_kubelet_1_34
from gpuyard.vendors.nvidia.maintenance.driver import DRIVER_CONTAINER, REQUESTED_ANNOTATION
from gpuyard.vendors.registry import VENDORS, vendor_profiles

_STACKS = [dialect.upstream for dialect in vendor_profiles().values()]
DRA_DRIVERS = {dialect.driver for dialect in vendor_profiles().values()}
DRIVER_POD_NAME, DRIVER_DIGEST_ANNOTATION = "gpuyard-driver", f"{DOMAIN}/driver-digest"
RUNTIME_POD_NAME = "gpuyard-runtime"
DRIVER_TEMPLATE_ANNOTATION = f"{DOMAIN}/driver-template"
_NOTES = (
    lifecycle.MAINTENANCE_ANNOTATION,
    lifecycle.VALIDATION_ANNOTATION,
    lifecycle.VALIDATE_ANNOTATION,
    REQUESTED_ANNOTATION,
)
_OWN_CLASSES = {own.name: own for own in device_classes.whole_gpu_classes(VENDORS)}


@dataclass(frozen=True)
class NodeView:
    name: str
    labels: Mapping[str, str]
    ready: bool
    cpu: Decimal
    memory: Decimal
    plugin_gpus: Mapping[str, int]
    """Allocatable, by resource."""
    taints: Mapping[str, str] = field(default_factory=dict)
    """Those that keep a DaemonSet's new pods off."""
    stale_plugin_resources: frozenset[str] = frozenset()
    """Resources of a device plugin that has gone, which Kubernetes 1.34 still leaves to that plugin."""
    address: str | None = None
    managed_labels: frozenset[str] = frozenset()
    """The keys that we wrote last, as the API server has noted."""
    annotations: Mapping[str, str] = field(default_factory=dict)
    """The annotations that concern maintenance and validation."""
    conditions: Mapping[str, Json] = field(default_factory=dict)
    """The same."""
    resources: frozenset[str] = frozenset()
    """The extended ones of which it has any."""
    unschedulable: bool = False
    terminating: bool = False
    boot_id: str = ""
    kernel_version: str = ""

    @property
    def has_maintenance_marks(self) -> bool:
        return self.has_our_driver or lifecycle.UNVALIDATED_TAINT in self.taints

    @property
    def has_our_driver(self) -> bool:
        return lifecycle.DRIVER_LABEL in self.labels or lifecycle.DRIVER_LOADING_LABEL in self.labels

    @classmethod
    def from_object(cls, body: Json) -> "NodeView":
        metadata, status = body["metadata"], body.get("status", {})
        have = {name: parse_amount(quantity) for name, quantity in status.get("allocatable", {}).items()}
        gpus = {
            name: int(count)
            for name, count in have.items()
            if any(s.is_served_resource(name) for s in _STACKS)
        }
        return cls(
            name=metadata["name"],
            labels=metadata.get("labels", {}),
            ready=is_condition_true(body, "Ready"),
            cpu=have.get("cpu", Decimal()),
            memory=have.get("memory", Decimal()),
            plugin_gpus={name: count for name, count in gpus.items() if count},
            taints={
                taint["key"]: taint.get("value", "")
                for taint in body.get("spec", {}).get("taints", [])
                if taint["effect"] == "NoSchedule" and not taint["key"].startswith("node.kubernetes.io/")
            },
            stale_plugin_resources=frozenset(
                name for name, count in gpus.items() if not count and runs_kubelet_1_34(body)
            ),
            address=next(
                (a["address"] for a in status.get("addresses", ()) if a["type"] == "InternalIP"), None
            ),
            annotations={key: text for key, text in metadata.get("annotations", {}).items() if key in _NOTES},
            conditions={
                own["type"]: {key: value for key, value in own.items() if key != "lastHeartbeatTime"}
                for own in status.get("conditions", ())
                if own["type"] in (lifecycle.MAINTENANCE_CONDITION, lifecycle.VALIDATED_CONDITION)
            },
            resources=frozenset(name for name, count in have.items() if "/" in name and count),
            unschedulable=body.get("spec", {}).get("unschedulable", False),
            terminating=is_terminating(body),
            boot_id=status.get("nodeInfo", {}).get("bootID", ""),
            kernel_version=status.get("nodeInfo", {}).get("kernelVersion", ""),
            managed_labels=frozenset(
                key.removeprefix("f:")
                for entry in metadata.get("managedFields", ())
                if entry.get("manager") == CONTROLLER_FIELD_MANAGER
                for key in entry.get("fieldsV1", {}).get("f:metadata", {}).get("f:labels", ())
            ),
        )


@dataclass(frozen=True)
class SliceView:
    driver: str
    pool: str
    generation: int
    node: str | None
    ours: bool
    """By its attributes: a vendor's driver that takes a slice over keeps its labels."""
    devices: Mapping[SelectorAttributes, int]
    """How many claims those with no taint could serve at once."""
    usable: frozenset[str] = frozenset()
    """The names of those in the driver's own class that are not unhealthy."""
    alternatives: Mapping[SelectorAttributes, int] = field(default_factory=dict)
    """What could be had in place of a whole card: a partition that is made on demand, or its VFIO form."""
    untainted: tuple[CountedDevice, ...] = ()
    """The devices behind those two counts, so that a DeviceTaintRule can take some away."""

    def without(self, is_tainted: Callable[[CountedDevice], bool]) -> "SliceView":
        devices, alternatives = counting.count_claims(self.untainted, is_tainted)
        return replace(self, devices=devices, alternatives=alternatives)

    @classmethod
    def from_object(cls, body: Json) -> "SliceView | None":
        spec = body["spec"]
        if spec["driver"] not in DRA_DRIVERS:
            return None
        devices = spec.get("devices") or ()
        untainted, usable = list[CountedDevice](), set()
        for device in devices:
            taints = {t["key"] for t in device.get("taints", ()) if t["effect"] != "None"}
            traits = device_classes.selector_attributes(spec["driver"], device.get("attributes", {}))
            if UNHEALTHY_TAINT not in taints and _OWN_CLASSES[spec["driver"]].selects(traits):
                usable.add(device["name"])
            if not taints:
                untainted.append(CountedDevice.of(device, traits))
        offered, alternatives = counting.count_claims(untainted)
        ours = any(f"{DOMAIN}/vendor" in device.get("attributes", {}) for device in devices)
        pool = spec["pool"]["name"], spec["pool"].get("generation", 0)
        # From Kubernetes 1.35 on, counters have slices with no device.
        if not devices and spec.get("sharedCounters"):
            ours = MANAGED_BY.items() <= body["metadata"].get("labels", {}).items()
        return cls(
            spec["driver"],
            *pool,
            spec.get("nodeName"),
            ours,
            offered,
            frozenset(usable),
            alternatives,
            tuple(untainted),
        )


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
    def from_object(cls, body: Json) -> "AgentPod | None":
        if body["metadata"].get("labels", {}).get("app.kubernetes.io/name") in (
            DRIVER_POD_NAME,
            RUNTIME_POD_NAME,
        ):
            return None
        states = [container["state"] for container in body.get("status", {}).get("containerStatuses", [])]
        waiting = next((state["waiting"].get("reason") for state in states if "waiting" in state), None)
        return cls(
            body["spec"].get("nodeName"),
            is_condition_true(body, "Ready"),
            is_terminating(body),
            waiting,
            body["metadata"]["name"],
            body.get("status", {}).get("podIP"),
        )


@dataclass(frozen=True)
class DriverPod:
    name: str
    uid: str
    node: str
    group: str
    digest: str
    started: bool
    """Whether the driver is loaded. Unlike `ready`, it holds while the node is out of reach."""
    ready: bool
    terminating: bool
    restarts: int
    problem: str | None
    template: str = ""
    """A digest of the template that the pod was made from. Pods of the first release have none."""
    initializing: str | None = None
    """The name of the init container that is running."""

    @classmethod
    def from_object(cls, body: Json) -> "DriverPod | None":
        metadata, node = body["metadata"], body["spec"].get("nodeName")
        if not (node and (group := metadata.get("labels", {}).get(lifecycle.DRIVER_LABEL))):
            return None
        statuses = body.get("status", {}).get("containerStatuses", [])
        init_statuses = body.get("status", {}).get("initContainerStatuses", [])
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            node=node,
            group=group,
            digest=metadata.get("annotations", {}).get(DRIVER_DIGEST_ANNOTATION, ""),
            started=any(own["name"] == DRIVER_CONTAINER and own.get("started") for own in statuses),
            ready=is_condition_true(body, "Ready"),
            terminating=is_terminating(body),
            restarts=max((own["restartCount"] for own in statuses), default=0),
            problem=describe_pod_problem(body),
            template=metadata.get("annotations", {}).get(DRIVER_TEMPLATE_ANNOTATION, ""),
            initializing=next((init["name"] for init in init_statuses if "running" in init["state"]), None),
        )


@dataclass(frozen=True)
class RuntimePod:
    name: str
    uid: str
    node: str
    arguments: tuple[str, ...]
    checked: bool
    """Whether it has checked its node's container runtimes once."""
    ready: bool
    """Whether they are as wanted. Unlike the pod's condition, it holds while the node is out of reach."""
    terminating: bool

    @classmethod
    def from_object(cls, body: Json) -> "RuntimePod | None":
        metadata, node = body["metadata"], body["spec"].get("nodeName")
        if not node or metadata.get("labels", {}).get("app.kubernetes.io/name") != RUNTIME_POD_NAME:
            return None
        statuses = body.get("status", {}).get("containerStatuses", [])
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            node=node,
            arguments=tuple(body["spec"]["containers"][0].get("args", ())),
            checked=any(status.get("started") for status in statuses),
            ready=any(status.get("ready") for status in statuses),
            terminating=is_terminating(body),
        )


@dataclass(frozen=True)
class CrdView:
    name: str
    generation: int
    established: bool
    namespaced: bool
    fields: frozenset[str]
    """Only for our own."""

    @classmethod
    def from_object(cls, body: Json) -> "CrdView":
        name, namespaced = body["metadata"]["name"], body["spec"]["scope"] == "Namespaced"
        fields = field_paths(body) if body["spec"]["group"] == DOMAIN else frozenset()
        return cls(
            name, body["metadata"]["generation"], is_condition_true(body, "Established"), namespaced, fields
        )


def intent(body: Json) -> object:
    """For an object that is read afresh when needed: all but its status."""
    keys = ("labels", "annotations", "finalizers", "deletionTimestamp")
    return body.get("spec"), *map(body["metadata"].get, keys)


def version(body: Json) -> object:
    return body["metadata"]["resourceVersion"]
