"""Keeps track of which GPUs are in each GPUClass, and so of the DeviceClasses that it needs."""

from collections import Counter
from collections.abc import Callable, Sequence

from gpuyard.api.gpuclass.names import SHARING_LABEL
from gpuyard.controller.cache.physicalgpu import ClassInputs
from gpuyard.controller.devices.gpuclass_resolution import MemberKind, ResolvedGpuClass, resolve
from gpuyard.controller.framework.context import Context
from gpuyard.domain.gpuclass_membership import GpuClass, classes_selecting
from gpuyard.kube.kinds import GPU_CLASS


class GpuClassResolver:
    """A view of the cache that the GPUClass reconciler and the policy's Kueue quotas share."""

    def __init__(self, context: Context) -> None:
        self._handlers: list[Callable[[], None]] = []
        self._classes = context.cache.watch(GPU_CLASS, GpuClass.of)
        self._gpus = context.cache.physical_gpus
        self._gpus_by_inputs = self._gpus.add_index(
            lambda gpu: [gpu.class_inputs], lambda _: self._gpus_changed()
        )
        self._member_kinds: dict[ClassInputs, MemberKind] = {}
        """Evaluating every selector is costly, so the results are kept until a GPUClass changes."""
        self._resolved: list[ResolvedGpuClass] | None = None
        self._classes.on_change(self._classes_changed)
        self._gpus.on_sync(self._gpus_changed)

    @property
    def has_synced(self) -> bool:
        """The PhysicalGPUs matter only if there is a GPUClass."""
        return self._classes.has_synced and (not self._classes.size or self._gpus.has_synced)

    def on_change(self, handler: Callable[[], None]) -> None:
        self._handlers.append(handler)

    def resolved(self) -> list[ResolvedGpuClass]:
        """Return every GPUClass, sorted by name."""
        if self._resolved is None:
            classes = sorted(self._classes.values(), key=lambda gpu_class: gpu_class.name)
            fleet = self._count_member_kinds(classes) if classes else {}
            self._resolved = [resolve(gpu_class, fleet) for gpu_class in classes]
        return self._resolved

    def _count_member_kinds(self, classes: Sequence[GpuClass]) -> dict[MemberKind, int]:
        self._member_kinds = {
            inputs: self._member_kinds.get(inputs) or _member_kind(classes, inputs)
            for inputs in self._gpus_by_inputs
        }
        fleet = Counter[MemberKind]()
        for inputs, gpus in self._gpus_by_inputs.items():
            fleet[self._member_kinds[inputs]] += len(gpus)
        return fleet

    def _classes_changed(self) -> None:
        self._member_kinds = {}
        self._invalidate()

    def _gpus_changed(self) -> None:
        if self._classes.size:
            self._invalidate()

    def _invalidate(self) -> None:
        self._resolved = None
        for handler in self._handlers:
            handler()


def _member_kind(classes: Sequence[GpuClass], inputs: ClassInputs) -> MemberKind:
    labels = dict(inputs.labels)
    sharing_modes = frozenset(
        key.removeprefix(SHARING_LABEL)
        for key, value in labels.items()
        if key.startswith(SHARING_LABEL) and value != "false"
    )
    return MemberKind(classes_selecting(classes, labels), inputs.vendor, inputs.profiles, sharing_modes)
