"""The Modules through which Kernel Module Management (KMM) loads the policy's out-of-tree driver."""

from collections.abc import Iterable, Sequence

from gpuyard.api.json_types import Json
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.components.agent_scheduling import desired_scheduling
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.maintenance.kmm_modules import (
    FIRST_MODULE_NAME,
    MODULE_LABEL,
    OWNER,
    VERSION_LABEL,
    Module,
    ModuleDriver,
    change_obstacle,
    find_module,
    is_current,
    is_selected,
    wanted_driver,
)
from gpuyard.controller.maintenance.snapshot import stored_states
from gpuyard.controller.workloads.pods import NO_ACCESS_ACCOUNT, pull_secrets
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from gpuyard.domain.text import join_truncated
from gpuyard.kube.kinds import KMM_MODULE, is_terminating
from gpuyard.vendors.maintenance_lookup import kernel_module_provider

_MAX_NAMED = 5


def plan(snapshot: Snapshot) -> Plan:
    """Deleting a Module unloads its driver, so a Module stays for as long as any node has it."""
    wanted = wanted_driver(snapshot.spec)
    if wanted and not snapshot.serves(KMM_MODULE):
        message = "KMM is not installed; the Module is made once it is"
        return Plan(condition=ConditionResult("False", "NotInstalled", message))
    unlabelled = _unlabelled_nodes(snapshot)
    if unlabelled:
        message = (
            f"the nodes that have the Module are being given the label {MODULE_LABEL}: {_names(unlabelled)}"
        )
        return Plan(condition=ConditionResult("False", "Adopting", message, transient=True), frozen=True)

    modules = _stored_modules(snapshot)
    current = find_module(modules, wanted.revision) if wanted else None
    objects = [
        _manifest(
            snapshot, module.name, module.revision, module.item["spec"]["moduleLoader"], module.driver.version
        )
        for module in modules
        if module is current or (_nodes_using(snapshot, module) and not is_terminating(module.item))
    ]
    if wanted and not current:
        # KMM limits a name and its namespace to some 40 characters, so no name is longer than the first.
        is_first = all(module.name != FIRST_MODULE_NAME for module in modules)
        name = FIRST_MODULE_NAME if is_first else f"gpu-{wanted.revision[:7]}"
        # Given `version`, KMM would unload the driver at a change of its own label, with no maintenance.
        loader = {"serviceAccountName": NO_ACCESS_ACCOUNT, "container": wanted.without_version}
        objects.append(_manifest(snapshot, name, wanted.revision, loader, wanted.version))
    return Plan(objects, _condition(snapshot, wanted, modules) if wanted or modules else None)


def leaving(snapshot: Snapshot) -> Plan:
    """Return the plan for a policy that is being deleted. The Modules stay while any node has one."""
    is_in_use = any(_nodes_using(snapshot, module) for module in _stored_modules(snapshot))
    return Plan(frozen=is_in_use or bool(_unlabelled_nodes(snapshot)))


def status(snapshot: Snapshot) -> str:
    """Return the policy's `status.kmmStatus`."""
    modules = _stored_modules(snapshot)
    if not wanted_driver(snapshot.spec):
        return "Removing" if modules else "N/A"
    return f"{_count(modules, 'availableNumber')}/{_count(modules, 'desiredNumber')}"


def _stored_modules(snapshot: Snapshot) -> list[Module]:
    return [Module(item) for item in snapshot.objects(KMM_MODULE)]


def _nodes_using(snapshot: Snapshot, module: Module) -> list[NodeView]:
    return list(filter(module.is_used_by, snapshot.nodes.values()))


def _unlabelled_nodes(snapshot: Snapshot) -> list[NodeView]:
    return [
        node for module in _stored_modules(snapshot) for node in module.unlabelled(snapshot.nodes.values())
    ]


def _manifest(snapshot: Snapshot, name: str, revision: str, loader: Json, version: str | None) -> Json:
    secrets = pull_secrets(snapshot.spec, snapshot.installation)
    spec = {
        # KMM unloads the driver from a node that loses a label or gains a taint, and a cordon is a taint.
        "selector": {MODULE_LABEL: revision},
        "tolerations": [{"operator": "Exists"}],
        "imageRepoSecret": secrets[-1] if secrets else None,
        "moduleLoader": loader,
    }
    labels = {VERSION_LABEL: version} if version else {}
    return KMM_MODULE.manifest(name, snapshot.installation.namespace, spec, labels)


def _condition(snapshot: Snapshot, wanted: ModuleDriver | None, modules: Sequence[Module]) -> ConditionResult:
    in_maintenance = {
        name: state.current
        for name, state in stored_states(snapshot.nodes.values()).items()
        if state.current and state.current.owner == OWNER
    }
    for name, active in sorted(in_maintenance.items()):
        if active.failed:
            return ConditionResult(
                "False", "Failed", f"no further node starts, since {name} has failed: {active.blocker}"
            )
    if not wanted:
        vendor = kernel_module_provider().vendor
        message = f"the driver is unloaded from each node once no pod uses its {vendor} GPUs"
        remaining = [node for module in modules for node in _nodes_using(snapshot, module)]
        if remaining:
            message += f"; still to go: {_names(remaining)}"
        return ConditionResult("False", "Removing", message, transient=True)

    obstacles = {
        node.name: change_obstacle(node, wanted, snapshot.installation.namespace)
        for node in _outdated_nodes(snapshot, wanted, modules)
    }
    due = {*in_maintenance, *(name for name, obstacle in obstacles.items() if not obstacle)}
    if due:
        message = (
            f"the driver is changed node by node; still to go: {join_truncated(sorted(due), _MAX_NAMED)}"
        )
        return ConditionResult("False", "Upgrading", message, transient=True)
    if obstacles:
        reasons = [f"{name} stays as it is, since {obstacle}" for name, obstacle in sorted(obstacles.items())]
        return ConditionResult("False", "Waiting", join_truncated(reasons, _MAX_NAMED, "; "))
    available = _count(modules, "availableNumber")
    desired = _count(modules, "desiredNumber")
    message = f"the module is loaded on {available} of {desired} nodes"
    if available < desired:
        return ConditionResult("False", "Loading", message)
    return ConditionResult("True", "Loaded", message)


def _outdated_nodes(snapshot: Snapshot, wanted: ModuleDriver, modules: Sequence[Module]) -> list[NodeView]:
    """A node that has no Module yet counts only if it can have an agent, which its first load needs."""
    agent = desired_scheduling(snapshot)
    selected = [node for node in snapshot.nodes.values() if is_selected(snapshot.spec, node)]
    return [
        node
        for node in selected
        if (MODULE_LABEL in node.labels or is_schedulable_on(agent, node))
        and not is_current(node, wanted, modules)
    ]


def _names(nodes: Iterable[NodeView]) -> str:
    return join_truncated(sorted({node.name for node in nodes}), _MAX_NAMED)


def _count(modules: Sequence[Module], field: str) -> int:
    """Add up one of the counts of nodes that KMM keeps in each Module's status."""
    return sum(module.item.get("status", {}).get("moduleLoader", {}).get(field, 0) for module in modules)


COMPONENT = Component("KernelModuleReady", [KMM_MODULE], plan)
