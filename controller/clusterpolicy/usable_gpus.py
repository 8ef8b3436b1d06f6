"""Whether any of the GPUs that gpuyard should hand out can be used, and why not."""

from collections.abc import Container
from typing import Literal

from gpuyard.api.maintenance import UNVALIDATED_TAINT
from gpuyard.api.modes import Mode
from gpuyard.api.names import INTEGRATED
from gpuyard.api.physicalgpu.names import ConditionType, Phase
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.domain.text import join_truncated
from gpuyard.kube.conditions import conditions_by_type

NO_USABLE_GPUS = "NoUsableGPUs"

_NAMED = 3
_NEEDED = (
    ConditionType.SELECTED,
    ConditionType.PRESENT,
    ConditionType.HEALTHY,
    ConditionType.DRIVER_READY,
    ConditionType.CONFIGURED,
)
_PASSING = (Phase.INITIALIZING, Phase.RECONFIGURING, Phase.READY, None)
"""A GPU in one of these phases may be on offer in a moment, with nobody's help."""


def verdict(snapshot: Snapshot) -> ConditionResult | None:
    """Returns None if a GPU is usable, or if there is none to hand out, as for an observer."""
    obstacles = _node_obstacles(snapshot)
    offered = _offered(snapshot, obstacles)
    if "discrete" in offered:
        return None
    slots = [slot for slot in snapshot.physical_gpus or () if _is_ours_to_offer(snapshot, slot)]
    # An integrated GPU that works does not make up for the discrete ones.
    discrete = [slot for slot in slots if slot.gpu and not slot.gpu.integrated]
    slots = discrete or ([] if offered else slots)
    if not slots or any(
        slot.gpu and slot.gpu.passthrough and _phase(slot) == Phase.PASSTHROUGH for slot in slots
    ):
        return None
    nodes_by_cause: dict[str, list[str]] = {}
    for slot in slots:
        nodes_by_cause.setdefault(obstacles.get(slot.node) or _cause(slot), []).append(slot.node)
    causes = sorted(nodes_by_cause.items(), key=lambda pair: (-len(pair[1]), pair[0]))
    told = [
        f"{len(nodes)} on {join_truncated(sorted(set(nodes)), _NAMED)}: {why}"
        for why, nodes in causes[:_NAMED]
    ]
    message = f"no GPU is usable, of {len(slots)} found. {'. '.join(told)}"
    message += ". `kubectl gpu status` lists the others" * (len(causes) > _NAMED)
    expected = all(_phase(slot) in _PASSING and slot.node not in obstacles for slot in slots)
    return ConditionResult("False", NO_USABLE_GPUS, message, expected)


def _offered(snapshot: Snapshot, obstacles: Container[str | None]) -> set[Literal["discrete", "integrated"]]:
    """The kinds of GPU that pods can get. The search ends at the first discrete one."""
    found: set[Literal["discrete", "integrated"]] = set()
    if served := {n.name for n in snapshot.gpu_nodes if n.plugin_gpus and n.name not in obstacles}:
        # A device plugin's resource does not tell which kind it stands for, but the node's working GPUs do.
        working = [
            (s.node, s.gpu) for s in snapshot.physical_gpus or () if s.gpu and _phase(s) == Phase.READY
        ]
        only_integrated = {node for node, _ in working} - {
            node for node, gpu in working if not gpu.integrated
        }
        if served - only_integrated:
            return {"discrete"}
        found.add("integrated")
    for item in (item for item in snapshot.current_slices if item.node not in obstacles):
        left = item.without(is_tainted) if (is_tainted := snapshot.taint_test(item)) else item
        for traits in (*left.devices, *left.alternatives):
            if (INTEGRATED, True) not in traits:
                return {"discrete"}
            found.add("integrated")
    return found


def _node_obstacles(snapshot: Snapshot) -> dict[str, str]:
    """By node, why no pod can use its GPUs even if they are on offer."""
    notices, nodes = snapshot.notices or {}, snapshot.nodes
    found = {
        name: "the node has not passed validation"
        for name in nodes
        if UNVALIDATED_TAINT in nodes[name].taints
    }
    for name, message in notices.get("WrongKubeletRoot", {}).items():
        # A device plugin's folder does not depend on the kubelet's root.
        if name in nodes and snapshot.mode_of(nodes[name]) is Mode.DRA:
            found[name] = message
    found |= notices.get("CDIDisabled", {})
    return found | {
        node.name: "the node is not ready" for _, node in snapshot.placed_agents if not node.ready
    }


def _is_ours_to_offer(snapshot: Snapshot, slot: PhysicalGpuView) -> bool:
    node = snapshot.nodes.get(slot.node)
    if not (node and slot.gpu) or snapshot.mode_of(node) is Mode.NONE:
        return False
    selected = conditions_by_type(slot.item).get(ConditionType.SELECTED, {})
    # Nodes that are not meant for GPU work often have an integrated one, which the policy then filters out.
    return selected.get("reason") != "ObservedOnly" and not (
        slot.gpu.integrated and selected.get("status") == "False"
    )


def _cause(slot: PhysicalGpuView) -> str:
    found = conditions_by_type(slot.item)
    for name in _NEEDED:
        if (condition := found.get(name, {})).get("status") == "False":
            return str(condition["message"] or condition["reason"])
    if found.get(ConditionType.CORDONED, {}).get("status") == "True":
        return "it is cordoned"
    return "it is not on offer; the node's Events and any DeviceTaintRule say why"


def _phase(slot: PhysicalGpuView) -> object:
    return slot.item["status"].get("phase")
