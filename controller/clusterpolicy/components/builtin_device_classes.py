"""The DeviceClasses."""

import json

from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.devices import device_classes
from gpuyard.controller.devices.device_classes import DeviceClass
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.kube import kinds


def special(snapshot: Snapshot) -> list[DeviceClass]:
    return device_classes.partition_and_vfio_classes(
        snapshot.spec.vendors, rebinding=snapshot.spec.dra.manage_binding
    )


def plan(snapshot: Snapshot) -> Plan:
    if Mode.DRA not in snapshot.modes:
        return Plan()
    if not snapshot.serves(kinds.DEVICE_CLASS):
        message = (
            f"the cluster does not serve {kinds.DEVICE_CLASS.api_version}; use the mode dp, or turn DRA on"
        )
        return Plan(condition=ConditionResult("False", "DRAUnavailable", message))
    classes = device_classes.whole_gpu_classes(snapshot.spec.vendors) + special(snapshot)
    message = f"claims can name {', '.join(c.name for c in classes)}"
    message += _extended_resource_note(snapshot, {c.resource for c in classes if c.resource})
    objects = [manifest(c, extended=snapshot.extended_resources) for c in classes]
    # During a migration, the vendor's own class selects our devices too.
    return Plan(objects, ConditionResult("True", "Applied", message), accepts_foreign_objects=True)


def _extended_resource_note(snapshot: Snapshot, resources: set[str]) -> str:
    if not snapshot.extended_resources:
        named = " or ".join(sorted(resources))
        return f". The feature gate DRAExtendedResource is off, so DRA serves no request for {named}"
    moved = [
        n
        for n in snapshot.nodes.values()
        if n.stale_plugin_resources & resources and snapshot.mode_of(n) is Mode.DRA
    ]
    if not moved:
        return ""
    first = min(moved, key=lambda node: node.name)
    resource = min(first.stale_plugin_resources & resources)
    patch = json.dumps({"status": {part: {resource: None} for part in ("capacity", "allocatable")}})
    return (
        f". On Kubernetes 1.34, DRA serves no request for {resource} on a node that still shows 0 of it, "
        f"as {len(moved)} do. Five minutes after a node's last dp pod has ended, and no sooner, run: "
        f"kubectl patch node {first.name} --subresource=status --type=merge --patch='{patch}'"
    )


def manifest(device_class: DeviceClass, labels: dict[str, str] | None = None, *, extended: bool) -> Json:
    spec: Json = {"selectors": [{"cel": {"expression": device_class.selector}}]}
    if extended and device_class.resource:
        spec["extendedResourceName"] = device_class.resource
    if device_class.config:
        spec["config"] = [{"opaque": {"driver": device_class.driver, "parameters": device_class.config}}]
    return kinds.DEVICE_CLASS.manifest(device_class.name, None, spec, labels)


COMPONENT = Component("DeviceClassesReady", [kinds.DEVICE_CLASS], plan, essential=True)
