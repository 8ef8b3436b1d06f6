"""Works out who is in each GPUClass, and writes its status."""

from collections import Counter
from collections.abc import Callable, Sequence

from gpuyard.api.gpuclass.names import SHARING_LABEL
from gpuyard.api.json_types import Json
from gpuyard.controller.cache.index import Index
from gpuyard.controller.cache.physicalgpu import ClassInputs, PhysicalGpuView
from gpuyard.controller.devices.gpuclass_resolution import MemberKind, ResolvedGpuClass, resolve
from gpuyard.controller.framework.status import write_status
from gpuyard.domain import gpuclass_membership
from gpuyard.domain.gpuclass_membership import GpuClass
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import make_condition
from gpuyard.kube.kinds import GPU_CLASS


class GpuClassReconciler:
    def __init__(
        self, client: Client, classes: Index[Json], slots: Index[PhysicalGpuView], changed: Callable[[], None]
    ) -> None:
        self._client = client
        self._classes = classes
        self._slots = slots
        self._alike = slots.add_index(
            lambda slot: [slot.class_inputs], lambda _: changed() if classes.size else None
        )
        self._known: tuple[list[GpuClass], dict[ClassInputs, MemberKind]] = [], {}

    def resolved(self) -> list[ResolvedGpuClass] | None:
        """None until the classes have been listed, and the GPUs if there is a class."""
        if not self._classes.sync_count or (self._classes.size and not self._slots.sync_count):
            return None
        classes = sorted(map(GpuClass.of, self._classes.values()), key=lambda own: own.name)
        looks = {own: len(slots) for own, slots in self._alike.items()} if classes else {}
        before, fleet = self._known[1] if classes == self._known[0] else {}, Counter[MemberKind]()
        self._known = classes, {own: before.get(own) or _member(classes, own) for own in looks}
        for own, count in looks.items():
            fleet[self._known[1][own]] += count
        return [resolve(gpu_class, fleet) for gpu_class in classes]

    async def report(
        self, resolved: Sequence[ResolvedGpuClass], trouble: Callable[[str], str | None], note: str
    ) -> None:
        """`trouble` says why a DeviceClass is not as it should be. A class that has changed since is left."""
        found = {own.name: own for own in resolved}
        for item in self._classes.values():
            if (own := found.get(item["metadata"]["name"])) and own.gpu_class == GpuClass.of(item):
                await write_status(self._client, GPU_CLASS, item, _status(item, own, trouble, note))


def _status(item: Json, resolved: ResolvedGpuClass, trouble: Callable[[str], str | None], note: str) -> Json:
    troubles = {own.name: trouble(own.name) for own in resolved.device_classes}
    problem = resolved.problem or next(filter(None, troubles.values()), None)
    verdict = ("False", "Failed", problem[:1024]) if problem else ("True", "Reconciled", note)
    kept = item.get("status", {}).get("deviceClassNames", []) if resolved.problem else []
    return {
        "matchingPhysicalGPUCount": resolved.count,
        "deviceClassNames": kept or [name for name, why in troubles.items() if not why],
        "conditions": [make_condition(item, "Ready", *verdict)],
    }


def _member(classes: Sequence[GpuClass], looks: ClassInputs) -> MemberKind:
    labels = dict(looks.labels)
    modes = (
        key.removeprefix(SHARING_LABEL)
        for key, on in labels.items()
        if key.startswith(SHARING_LABEL) and on != "false"
    )
    return MemberKind(
        gpuclass_membership.classes_selecting(classes, labels), looks.vendor, looks.profiles, frozenset(modes)
    )
