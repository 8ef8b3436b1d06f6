"""The RuntimeClasses that workloads name because a vendor's container toolkit used to need it.

With `runtime.toolkitImage`, they have the toolkit's handlers. Otherwise they have a handler that the runtimes
come with, which is enough because GPUs are injected through CDI. Somebody else's class is never touched.
"""

from collections.abc import Mapping

from gpuyard.api.json_types import Json
from gpuyard.api.labels import PART_LABEL
from gpuyard.api.modes import Mode
from gpuyard.controller.clusterpolicy.component import WAITING_FOR_CACHE, Component, Plan
from gpuyard.controller.clusterpolicy.components import runtimes
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.maintenance.runtime_pods import RUNTIME_PART
from gpuyard.domain.text import join_truncated
from gpuyard.kube.kinds import RUNTIME_CLASS
from gpuyard.kube.runtime_handlers import STANDARD_HANDLERS, has_standard_handler
from gpuyard.vendors.maintenance_lookup import toolkit_provider
from gpuyard.vendors.runtime_class_handler import NodeRuntime, default_handler, has_toolkit_vendors_gpus

_MAX_NAMED = 5


def plan(snapshot: Snapshot) -> Plan:
    if snapshot.has_gpu_operator is None:
        return WAITING_FOR_CACHE
    settings = snapshot.spec.runtime
    if settings.configure and settings.toolkit_image and not snapshot.spec.inventory.node_labels:
        return Plan(frozen=True)  # So is the toolkit's rollout, whose condition says why.
    without_toolkit = classes_without_toolkit(snapshot)
    with_toolkit = _toolkit_class_names(snapshot, without_toolkit)
    objects = [_runtime_class(name, name, settings.node_selector) for name in with_toolkit]
    names = [name for name in _default_class_names(snapshot) if name not in with_toolkit]
    if not names:
        return Plan(objects, accepts_foreign_objects=True)
    nodes = (NodeRuntime(node.labels, node.ready, node.runtime_handlers) for node in snapshot.nodes.values())
    handler = default_handler(nodes, next(iter(without_toolkit.values()), None))
    objects += [_runtime_class(name, handler, {}) for name in names]
    return Plan(objects, _missing_handler(snapshot, handler, names), accepts_foreign_objects=True)


def leaving(snapshot: Snapshot) -> Plan:
    """Return the plan that admits no further pod to the toolkit's handlers, which are about to go."""
    kept = classes_without_toolkit(snapshot)
    return Plan([_runtime_class(name, handler, {}) for name, handler in kept.items()])


def classes_without_toolkit(snapshot: Snapshot) -> dict[str, str]:
    """Return the handler of each stored class of ours that does not lead to the toolkit, by name."""
    return {
        item["metadata"]["name"]: item["handler"]
        for item in snapshot.objects(RUNTIME_CLASS)
        if item["handler"] in STANDARD_HANDLERS
    }


def _toolkit_class_names(snapshot: Snapshot, without_toolkit: Mapping[str, str]) -> list[str]:
    """A class that works without the toolkit stays so until every node has the toolkit's handlers."""
    settings = snapshot.spec.runtime
    if not (settings.configure and settings.toolkit_image):
        return []
    names = [name for name in toolkit_provider().handlers if name not in snapshot.foreign_runtime_classes]
    if without_toolkit and not runtimes.is_toolkit_rolled_out(snapshot):
        return [name for name in names if name not in without_toolkit]
    return names


def _default_class_names(snapshot: Snapshot) -> list[str]:
    # The GPU Operator stops at a class whose handler it cannot change, and it deletes those it does not want.
    if snapshot.has_gpu_operator:
        return []
    if snapshot.modes == {Mode.NONE} or toolkit_provider().vendor not in snapshot.spec.vendors:
        return []
    names = snapshot.spec.runtime.runtime_classes
    return [name for name in names if name not in snapshot.foreign_runtime_classes]


def _missing_handler(snapshot: Snapshot, handler: str, names: list[str]) -> ConditionResult | None:
    lacking = [
        name
        for name, node in snapshot.nodes.items()
        if node.ready
        and has_toolkit_vendors_gpus(node.labels)
        and not has_standard_handler(node.runtime_handlers, handler)
    ]
    if not lacking:
        return None
    message = (
        f"pods with the RuntimeClass {' or '.join(names)} cannot start on "
        f"{join_truncated(sorted(lacking), _MAX_NAMED)}, whose container runtime lacks the handler "
        f"{handler}; add that handler there, or set runtime.toolkitImage"
    )
    return ConditionResult("False", "HandlerMissing", message)


def _runtime_class(name: str, handler: str, node_selector: Mapping[str, str]) -> Json:
    manifest = RUNTIME_CLASS.manifest(name, None, {}, {PART_LABEL: RUNTIME_PART})
    del manifest["spec"]  # A RuntimeClass has its fields at the top level.
    return manifest | {"handler": handler, "scheduling": {"nodeSelector": node_selector}}


COMPONENT = Component("RuntimeClassesReady", [RUNTIME_CLASS], plan, part=RUNTIME_PART)
