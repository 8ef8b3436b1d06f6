"""The Modules through which Kernel Module Management loads an out-of-tree Intel driver."""

from collections.abc import Sequence
from contextlib import suppress

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.components import agent_scheduling
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.maintenance import kmm_modules
from gpuyard.controller.maintenance.kmm_modules import (
    FIRST_MODULE_NAME,
    MODULE_LABEL,
    OWNER,
    VERSION_LABEL,
    Module,
    ModuleDriver,
    find_module,
    wanted_driver,
)
from gpuyard.controller.workloads.pods import NO_ACCESS_ACCOUNT, pull_secrets
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from gpuyard.domain.node_annotations import ActiveMaintenance, parse_maintenance_state
from gpuyard.domain.text import join_truncated
from gpuyard.kube import kinds
from gpuyard.kube.kinds import is_terminating

_NAMED = 5


def plan(snapshot: Snapshot) -> Plan:
    """Deleting a Module unloads its driver, so one stays for as long as any node has it."""
    wanted, modules = wanted_driver(snapshot.spec), _stored(snapshot)
    if wanted and not snapshot.serves(kinds.KMM_MODULE):
        return Plan(
            condition=ConditionResult(
                "False", "NotInstalled", "KMM is not installed; the Module is made once it is"
            )
        )
    if waiting := _unlabelled(snapshot):
        message = f"the nodes that have the Module are being given the label {MODULE_LABEL}: {_some(waiting)}"
        return Plan(condition=ConditionResult("False", "Adopting", message, transient=True), frozen=True)
    current = find_module(modules, wanted.revision) if wanted else None
    objects = [
        _module(
            snapshot, module.name, module.revision, module.item["spec"]["moduleLoader"], module.driver.version
        )
        for module in modules
        if module is current or (_users(snapshot, module) and not is_terminating(module.item))
    ]
    if wanted and not current:
        # KMM limits a name and its namespace to some 40 characters, so no name is longer than the first.
        name = (
            f"gpu-{wanted.revision[:7]}"
            if any(module.name == FIRST_MODULE_NAME for module in modules)
            else FIRST_MODULE_NAME
        )
        # Given `version`, KMM would unload the driver at a change of its own label, with no maintenance.
        loader = {"serviceAccountName": NO_ACCESS_ACCOUNT, "container": wanted.without_version}
        objects.append(_module(snapshot, name, wanted.revision, loader, wanted.version))
    return Plan(objects, _verdict(snapshot, wanted, modules) if wanted or modules else None)


def leaving(snapshot: Snapshot) -> Plan:
    """Without a policy no maintenance runs, so the Modules stay while any node has one."""
    in_use = _unlabelled(snapshot) or any(_users(snapshot, module) for module in _stored(snapshot))
    return Plan(frozen=bool(in_use))


def status(snapshot: Snapshot) -> str:
    if not wanted_driver(snapshot.spec):
        return "Removing" if _stored(snapshot) else "N/A"
    return "{}/{}".format(*_counts(_stored(snapshot)))


def _stored(snapshot: Snapshot) -> list[Module]:
    return [Module(item) for item in snapshot.managed.get(kinds.KMM_MODULE, ())]


def _users(snapshot: Snapshot, module: Module) -> list[NodeView]:
    return list(filter(module.is_used_by, snapshot.nodes.values()))


def _unlabelled(snapshot: Snapshot) -> list[NodeView]:
    return [node for module in _stored(snapshot) for node in module.unlabelled(snapshot.nodes.values())]


def _module(snapshot: Snapshot, name: str, revision: str, loader: Json, version: str | None) -> Json:
    secrets = pull_secrets(snapshot.spec, snapshot.installation)
    spec = {
        # KMM unloads the driver from a node that loses a label or gains a taint, and a cordon is a taint.
        "selector": {MODULE_LABEL: revision},
        "tolerations": [{"operator": "Exists"}],
        "imageRepoSecret": secrets[-1] if secrets else None,
        "moduleLoader": loader,
    }
    return kinds.KMM_MODULE.manifest(
        name, snapshot.installation.namespace, spec, {VERSION_LABEL: version} if version else {}
    )


def _verdict(snapshot: Snapshot, wanted: ModuleDriver | None, modules: Sequence[Module]) -> ConditionResult:
    works = {node.name: work for node in snapshot.nodes.values() if (work := _maintenance(node))}
    if failed := sorted(name for name, work in works.items() if work.failed):
        message = f"no further node starts, since {failed[0]} has failed: {works[failed[0]].blocker}"
        return ConditionResult("False", "Failed", message)
    if not wanted:
        left = {node.name: node for module in modules for node in _users(snapshot, module)}
        message = "the driver is unloaded from each node once no pod has its Intel GPUs"
        message += f"; still to go: {_some(list(left.values()))}" * bool(left)
        return ConditionResult("False", "Removing", message, transient=True)
    agent, namespace = agent_scheduling.desired_scheduling(snapshot), snapshot.installation.namespace
    obstacles = {
        node.name: kmm_modules.obstacle(node, wanted, namespace)
        for node in snapshot.nodes.values()
        if kmm_modules.is_selected(snapshot.spec, node)
        and (MODULE_LABEL in node.labels or is_schedulable_on(agent, node))
        if not kmm_modules.is_current(node, wanted, modules)
    }
    if due := sorted({*works, *(name for name, why in obstacles.items() if not why)}):
        message = f"the driver is changed node by node; still to go: {join_truncated(due, _NAMED)}"
        return ConditionResult("False", "Upgrading", message, transient=True)
    if obstacles:
        reasons = [f"{name} stays as it is, since {why}" for name, why in sorted(obstacles.items())]
        return ConditionResult("False", "Waiting", join_truncated(reasons, _NAMED, "; "))
    available, desired = _counts(modules)
    message = f"the module is loaded on {available} of {desired} nodes"
    return (
        ConditionResult("True", "Loaded", message)
        if available >= desired
        else ConditionResult("False", "Loading", message)
    )


def _maintenance(node: NodeView) -> ActiveMaintenance | None:
    with suppress(GpuyardError):  # The engine does not touch a node whose record it cannot read.
        if (
            current := parse_maintenance_state(node.annotations.get(MAINTENANCE_ANNOTATION)).current
        ) and current.owner == OWNER:
            return current
    return None


def _some(nodes: Sequence[NodeView]) -> str:
    return join_truncated(sorted(node.name for node in nodes), _NAMED)


def _counts(modules: Sequence[Module]) -> tuple[int, int]:
    loaders = [module.item.get("status", {}).get("moduleLoader", {}) for module in modules]
    return (
        sum(loader.get("availableNumber", 0) for loader in loaders),
        sum(loader.get("desiredNumber", 0) for loader in loaders),
    )


COMPONENT = Component("KernelModuleReady", [kinds.KMM_MODULE], plan)
