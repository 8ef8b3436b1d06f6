"""The DeviceClasses."""

from gpuyard.api.modes import Mode
from gpuyard.controller import device_classes, kinds
from gpuyard.controller.device_classes import DeviceClass
from gpuyard.controller.plan import Component, Plan, Verdict
from gpuyard.controller.snapshot import Snapshot
from gpuyard.kube.client import Json


def wanted(snapshot: Snapshot) -> list[DeviceClass]:
    return [c for c in device_classes.ALL if c.vendor in (None, *snapshot.spec.vendors)]


def plan(snapshot: Snapshot) -> Plan:
    if Mode.DRA not in snapshot.modes:
        return Plan()
    if not snapshot.serves(kinds.DEVICE_CLASS):
        message = (
            f"the cluster does not serve {kinds.DEVICE_CLASS.api_version}; use the mode dp, or turn DRA on"
        )
        return Plan(verdict=Verdict("False", "DRAUnavailable", message))
    classes = wanted(snapshot)
    message = f"claims can name {', '.join(c.name for c in classes)}"
    resources = " or ".join(c.resource for c in classes if c.resource)
    if not snapshot.extended_resources:
        message += f". The feature gate DRAExtendedResource is off, so DRA serves no request for {resources}"
    objects = [manifest(c, extended=snapshot.extended_resources) for c in classes]
    # During a migration, the vendor's own class selects our devices too.
    return Plan(objects, Verdict("True", "Applied", message), others_will_do=True)


def manifest(device_class: DeviceClass, *, extended: bool) -> Json:
    spec: Json = {"selectors": [{"cel": {"expression": device_class.selector}}]}
    if extended and device_class.resource:
        spec["extendedResourceName"] = device_class.resource
    return kinds.DEVICE_CLASS.new(device_class.name, None, spec)


COMPONENT = Component("DeviceClassesReady", [kinds.DEVICE_CLASS], plan, essential=True)
