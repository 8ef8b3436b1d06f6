"""Checks that pods can use at least one of the GPUs that gpuyard should advertise, and says why not."""

from collections.abc import Container, Mapping, Sequence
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

_MAX_NAMED = 3
_REQUIRED_CONDITIONS = (
    ConditionType.SELECTED,
    ConditionType.PRESENT,
    ConditionType.HEALTHY,
    ConditionType.DRIVER_READY,
    ConditionType.CONFIGURED,
)
_TRANSIENT_PHASES = (Phase.INITIALIZING, Phase.RECONFIGURING, Phase.READY, None)
"""A GPU in one of these phases may be advertised in a moment, without anybody's help."""


def check(snapshot: Snapshot) -> ConditionResult | None:
    """Return why no GPU is usable. It is None if one is, or if gpuyard should advertise none."""
    node_problems = _node_problems(snapshot)
    best = _best_usable_gpu(snapshot, node_problems)
    if best == "discrete":
        return None
    expected = [view for view in snapshot.physical_gpus or () if _should_be_advertised(snapshot, view)]
    discrete = [view for view in expected if view.gpu and not view.gpu.integrated]
    # A working integrated GPU is enough only in a cluster that has no discrete one.
    if best == "integrated" and not discrete:
        return None
    unusable = discrete or expected
    if not unusable or any(map(_is_passed_through, unusable)):
        return None
    transient = all(_phase(view) in _TRANSIENT_PHASES and view.node not in node_problems for view in unusable)
    return ConditionResult("False", NO_USABLE_GPUS, _explain(unusable, node_problems), transient)


def _explain(unusable: Sequence[PhysicalGpuView], node_problems: Mapping[str, str]) -> str:
    """Return a message with the most common causes."""
    nodes_by_cause: dict[str, list[str]] = {}
    for view in unusable:
        nodes_by_cause.setdefault(node_problems.get(view.node) or _cause(view), []).append(view.node)
    causes = sorted(nodes_by_cause.items(), key=lambda entry: (-len(entry[1]), entry[0]))
    sentences = [f"no GPU is usable, although the agents have found {len(unusable)}"]
    for cause, nodes in causes[:_MAX_NAMED]:
        sentences.append(f"{len(nodes)} on {join_truncated(sorted(set(nodes)), _MAX_NAMED)}: {cause}")
    if len(causes) > _MAX_NAMED:
        sentences.append("`kubectl gpu status` lists the others")
    return ". ".join(sentences)


def _best_usable_gpu(
    snapshot: Snapshot, unusable_nodes: Container[str | None]
) -> Literal["discrete", "integrated"] | None:
    """Return the best kind of GPU that pods can get. The search ends at the first discrete one."""
    best: Literal["integrated"] | None = None
    plugin_nodes = {n.name for n in snapshot.gpu_nodes if n.plugin_gpus and n.name not in unusable_nodes}
    if plugin_nodes:
        # An extended resource does not say which kind of GPU it stands for, but the node's working GPUs do.
        if plugin_nodes - _nodes_with_only_integrated_gpus(snapshot):
            return "discrete"
        best = "integrated"
    for item in snapshot.current_slices:
        if item.node in unusable_nodes:
            continue
        untainted = snapshot.after_taint_rules(item)
        for attributes in (*untainted.devices, *untainted.alternatives):
            if (INTEGRATED, True) not in attributes:
                return "discrete"
            best = "integrated"
    return best


def _nodes_with_only_integrated_gpus(snapshot: Snapshot) -> set[str]:
    with_integrated = set[str]()
    with_discrete = set[str]()
    for view in snapshot.physical_gpus or ():
        if view.gpu and _phase(view) == Phase.READY:
            (with_integrated if view.gpu.integrated else with_discrete).add(view.node)
    return with_integrated - with_discrete


def _node_problems(snapshot: Snapshot) -> dict[str, str]:
    """Return, by node, why no pod can use the node's GPUs even if they are advertised."""
    notices = snapshot.notices or {}
    problems = {}
    for name, node in snapshot.nodes.items():
        if UNVALIDATED_TAINT in node.taints:
            problems[name] = "the node has not passed validation"
    for name, message in notices.get("WrongKubeletRoot", {}).items():
        # Only DRA is affected, because the device plugins' directory does not depend on the kubelet's root.
        if name in snapshot.nodes and snapshot.mode_of(snapshot.nodes[name]) is Mode.DRA:
            problems[name] = message
    problems |= notices.get("CDIDisabled", {})
    for _, node in snapshot.placed_agents:
        if not node.ready:
            problems[node.name] = "the node is not ready"
    return problems


def _should_be_advertised(snapshot: Snapshot, view: PhysicalGpuView) -> bool:
    node = snapshot.nodes.get(view.node)
    if not (node and view.gpu) or snapshot.mode_of(node) is Mode.NONE:
        return False
    selected = conditions_by_type(view.item).get(ConditionType.SELECTED, {})
    if selected.get("reason") == "ObservedOnly":
        return False
    # Nodes that are not meant for GPU work often have an integrated GPU, which the policy then filters out.
    return not (view.gpu.integrated and selected.get("status") == "False")


def _is_passed_through(view: PhysicalGpuView) -> bool:
    return bool(view.gpu and view.gpu.passthrough and _phase(view) == Phase.PASSTHROUGH)


def _cause(view: PhysicalGpuView) -> str:
    conditions = conditions_by_type(view.item)
    for name in _REQUIRED_CONDITIONS:
        condition = conditions.get(name, {})
        if condition.get("status") == "False":
            return str(condition["message"] or condition["reason"])
    if conditions.get(ConditionType.CORDONED, {}).get("status") == "True":
        return "it is cordoned"
    return "it is not advertised; look at the node's Events and at any DeviceTaintRules"


def _phase(view: PhysicalGpuView) -> object:
    return view.item["status"].get("phase")
