"""The component that creates the vendors' DeviceClasses, the vendor-neutral one, and those for resources."""

import json

from gpuyard.allocator.device_classes import manifest
from gpuyard.allocator.resource_classes import NOT_SERVED
from gpuyard.api.modes import Mode
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.kube import kinds

_MAX_OBSTACLES = 5


def plan(snapshot: Snapshot) -> Plan:
    if Mode.DRA not in snapshot.modes:
        return Plan()
    if not snapshot.serves(kinds.DEVICE_CLASS):
        message = (
            f"the cluster does not serve {kinds.DEVICE_CLASS.api_version}; "
            "set resourceRegistration to dp, or turn DRA on in the cluster"
        )
        return Plan(condition=ConditionResult("False", "DRAUnavailable", message))
    classes = snapshot.builtin_device_classes
    objects = [manifest(each, extended=snapshot.extended_resources) for each in classes]
    message = f"claims can use the DeviceClasses {', '.join(each.name for each in classes)}"
    warning = _extended_resource_warning(snapshot, {each.resource for each in classes if each.resource})
    if warning:
        message += f". {warning}"
    for resource, obstacle in list(snapshot.resource_classes.obstacles.items())[:_MAX_OBSTACLES]:
        message += f". {NOT_SERVED}{resource}: {obstacle}"
    # During a migration the vendor's own class has that name, and it selects our devices too.
    return Plan(objects, ConditionResult("True", "Applied", message), accepts_foreign_objects=True)


def _extended_resource_warning(snapshot: Snapshot, resources: set[str]) -> str | None:
    """Return why DRA may not serve pods that request these extended resources."""
    if not snapshot.extended_resources:
        names = " or ".join(sorted(resources))
        return f"The feature gate DRAExtendedResource is off, so DRA serves no request for {names}"
    affected = [
        node
        for node in snapshot.nodes.values()
        if node.stale_plugin_resources & resources and snapshot.mode_of(node) is Mode.DRA
    ]
    if not affected:
        return None
    first = min(affected, key=lambda node: node.name)
    removed = dict.fromkeys(sorted(first.stale_plugin_resources & resources))
    patch = json.dumps({"status": {"capacity": removed, "allocatable": removed}})
    return (
        f"On Kubernetes 1.34, DRA serves no request for {' or '.join(removed)} "
        f"on a node that still lists 0 of it, which is the case on {len(affected)} of the nodes. "
        "Wait five minutes after a node's last device plugin pod has ended, and then run: "
        f"kubectl patch node {first.name} --subresource=status --type=merge --patch='{patch}'"
    )


COMPONENT = Component("DeviceClassesReady", [kinds.DEVICE_CLASS], plan, essential=True)
