"""Creates the DeviceClasses that the GPUClasses need, and writes each GPUClass's status."""

from collections.abc import Mapping, Sequence

from gpuyard.allocator.device_classes import manifest
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.labels import PART_LABEL
from gpuyard.api.modes import Mode, labelled_mode
from gpuyard.controller.devices.gpuclass_resolution import ResolvedGpuClass
from gpuyard.controller.framework.apply import ApplyResult, apply_and_prune, managed_objects
from gpuyard.controller.framework.apply_condition import condition_after_apply
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.gpuclass.extended_resource_gate import ExtendedResourceGate
from gpuyard.controller.gpuclass.resolver import GpuClassResolver
from gpuyard.domain.gpuclass_membership import GpuClass
from gpuyard.kube.kinds import DEVICE_CLASS, GPU_CLASS
from gpuyard.kube.objects import DeviceClass, GenericObject

CONDITION = "GPUClassesReady"
"""The type of this reconciler's condition on the ClusterPolicy."""
PART = "gpu-class"
"""The value of `PART_LABEL` on the generated DeviceClasses."""

_NEEDS_DRA = "a GPUClass needs a cluster that serves DRA, and a ClusterPolicy that puts nodes in dra mode"
_GATE_IS_OFF = (
    "the feature gate DRAExtendedResource is off, so only claims can use this class's DeviceClasses"
)
_MAX_NAMED = 5
_MAX_MESSAGE = 1024


class GpuClassReconciler(Reconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "GPU classes", resync_seconds=context.settings.resync_interval)
        self._resolver = context.get(GpuClassResolver)
        self._extended_resources = context.get(ExtendedResourceGate)
        self._gpu_classes = self.cache.objects(GPU_CLASS)
        self._conditions: Mapping[str, ConditionResult | None] = {CONDITION: None}
        self.watch(self._resolver, self._gpu_classes, self.cache.policy, self.cache.objects(DEVICE_CLASS))
        self._nodes_by_mode = self.cache.nodes.add_index(
            lambda node: [labelled_mode(node.labels)], lambda _: self.trigger()
        )
        self.cache.nodes.on_sync(self.trigger)

    async def run(self) -> None:
        self._conditions = {CONDITION: None}
        await super().run()

    def conditions(self) -> Mapping[str, ConditionResult | None]:
        return self._conditions

    async def reconcile(self) -> None:
        if not self.cache.nodes.has_synced:
            return
        classes = self._resolver.resolved()
        if not classes or not self._uses_dra():
            await self._reconcile_without_device_classes(classes)
            return
        extended = await self._extended_resources.is_on()
        wanted = [
            manifest(device_class, {PART_LABEL: PART}, extended=extended)
            for resolved in classes
            for device_class in resolved.device_classes
        ]
        # A class that exceeds a limit keeps the DeviceClasses that it has.
        kept = tuple(f"{resolved.name}." for resolved in classes if resolved.problem)
        stored = [item for item in self._stored(PART) if not item["metadata"]["name"].startswith(kept)]
        applied = await apply_and_prune(self.context, {DEVICE_CLASS: stored}, wanted)
        self._conditions = {CONDITION: condition_after_apply(_summary(classes, len(wanted)), applied)}
        await self._write_statuses(classes, applied, note="" if extended else _GATE_IS_OFF)
        if applied.retryable_error:
            raise GpuyardError(applied.retryable_error)

    async def _reconcile_without_device_classes(self, classes: Sequence[ResolvedGpuClass]) -> None:
        applied = ApplyResult()
        # Without a policy, the ClusterPolicy reconciler deletes them once no pod has a claim.
        if self.cache.policy.spec:
            applied = await apply_and_prune(self.context, {DEVICE_CLASS: self._stored(PART)}, [])
        failure = condition_after_apply(None, applied)
        self._conditions = {CONDITION: failure} if failure else {}
        await self._write_statuses(classes, None)
        if applied.retryable_error:
            raise GpuyardError(applied.retryable_error)

    def _uses_dra(self) -> bool:
        spec = self.cache.policy.spec
        if not spec or not self.cache.serves(DEVICE_CLASS):
            return False
        # A deleted policy goes on working until its teardown starts, which deletes the built-in classes.
        if self.cache.policy.terminating and not self._stored(part=None):
            return False
        return spec.resource_registration is Mode.DRA or Mode.DRA in self._nodes_by_mode

    def _stored(self, part: str | None) -> list[DeviceClass]:
        items = managed_objects(self.cache, DEVICE_CLASS)
        return [item for item in items if item["metadata"]["labels"].get(PART_LABEL) == part]

    async def _write_statuses(
        self, classes: Sequence[ResolvedGpuClass], applied: ApplyResult | None, note: str = ""
    ) -> None:
        for resolved in classes:
            item = self._gpu_classes.get(resolved.name)
            # A class that has changed in the meantime is left for the next reconcile.
            if item and GpuClass.of(item) == resolved.gpu_class:
                await self.context.status.write(GPU_CLASS, item, _status(item, resolved, applied, note))


def _summary(classes: Sequence[ResolvedGpuClass], device_class_count: int) -> ConditionResult:
    sentences = [f"{each.name} is not updated, because {each.problem}" for each in classes if each.problem]
    if sentences:
        return ConditionResult("False", "Failed", "; ".join(sentences[:_MAX_NAMED]))
    message = f"the GPUClasses have their DeviceClasses, {device_class_count} in all"
    return ConditionResult("True", "Applied", message)


def _status(item: GenericObject, resolved: ResolvedGpuClass, applied: ApplyResult | None, note: str) -> Json:
    """`applied` is None if no DeviceClass can be created. `note` is the message of a class that is ready."""
    problems = {
        device_class.name: applied.problem_with(DEVICE_CLASS, device_class.name) if applied else _NEEDS_DRA
        for device_class in resolved.device_classes
    }
    if resolved.problem:
        names = item.get("status", {}).get("deviceClassNames", [])
    else:
        names = [name for name, problem in problems.items() if not problem]
    problem = resolved.problem or next(filter(None, problems.values()), None)
    if problem:
        ready = ConditionResult("False", "Failed", problem[:_MAX_MESSAGE])
    else:
        ready = ConditionResult("True", "Reconciled", note)
    return {
        "matchingPhysicalGPUCount": resolved.count,
        "deviceClassNames": names,
        "conditions": [ready.to_condition(item, "Ready")],
    }
