"""The DeviceClasses that GPUClasses ask for."""

from gpuyard.api.labels import PART_LABEL
from gpuyard.api.modes import Mode
from gpuyard.controller.clusterpolicy.component import WAITING_FOR_CACHE, Component, Plan
from gpuyard.controller.clusterpolicy.components.builtin_device_classes import manifest
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.devices.device_classes import DeviceClass
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.kube import kinds

_PART = "gpu-class"


def obstacle(snapshot: Snapshot) -> str | None:
    works = Mode.DRA in snapshot.modes and snapshot.serves(kinds.DEVICE_CLASS)
    return None if works else "a GPUClass needs DRA, and a ClusterPolicy that puts nodes in dra mode"


def note(snapshot: Snapshot) -> str:
    off = "the feature gate DRAExtendedResource is off, so only claims can name its DeviceClasses"
    return "" if snapshot.extended_resources else off


def generated(snapshot: Snapshot) -> list[DeviceClass]:
    return [own for resolved in snapshot.gpu_classes or () for own in resolved.device_classes]


def plan(snapshot: Snapshot) -> Plan:
    if snapshot.gpu_classes is None:
        return WAITING_FOR_CACHE
    if not snapshot.gpu_classes or obstacle(snapshot):
        return Plan()
    objects = [
        manifest(c, {PART_LABEL: _PART}, extended=snapshot.extended_resources) for c in generated(snapshot)
    ]
    if failed := [own for own in snapshot.gpu_classes if own.problem]:
        message = "; ".join(f"{own.name} is left as it is, since {own.problem}" for own in failed[:5])
        return Plan(
            objects,
            ConditionResult("False", "Failed", message),
            kept_prefixes=[f"{own.name}." for own in failed],
        )
    return Plan(objects, ConditionResult("True", "Applied", f"DeviceClasses for GPUClasses: {len(objects)}"))


COMPONENT = Component("GPUClassesReady", [kinds.DEVICE_CLASS], plan, part=_PART)
