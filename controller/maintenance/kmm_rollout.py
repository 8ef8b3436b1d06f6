"""Moves nodes from one KMM Module to another, or off theirs, as a maintenance of each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.physicalgpu import complete_gpu_list
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.framework.apply import is_ours
from gpuyard.controller.maintenance import kmm_modules
from gpuyard.controller.maintenance.kmm_modules import (
    MODULE_LABEL,
    OWNER,
    Module,
    ModuleDriver,
    find_module,
    wanted_driver,
)
from gpuyard.controller.maintenance.rollout import (
    DrainOptions,
    FleetSnapshot,
    NodeTask,
    Rollout,
    RolloutStrategy,
    pci_addresses,
)
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE
from gpuyard.vendors.intel.profile.models import VENDOR

_UNLOADED = "none"
_EVICTING_SECONDS = _UNLOADING_SECONDS = 600
# KMM does not put the in-tree driver back, so there is no GPU to wait for afterwards.
_UNLOADING_STEPS = (MaintenanceStep.EVICTING, MaintenanceStep.RELEASING, MaintenanceStep.ACTING)


class KernelModuleRollouts:
    def __init__(self, client: Client, observer: ClusterCache) -> None:
        self._client = client
        self._observer = observer

    @property
    def _modules(self) -> list[Module]:
        return [Module(item) for item in self._observer.kmm_modules.values() if is_ours(item)]

    @property
    def has_work(self) -> bool:
        return bool(self._modules) or any(
            MODULE_LABEL in node.labels for node in self._observer.nodes.values()
        )

    def holdup(self) -> str | None:
        """Returns why the policy cannot go yet."""
        modules, nodes = self._modules, self._observer.nodes.values()
        held = [node for module in modules for node in module.unlabelled(nodes)]
        held += [
            node
            for node in nodes
            if MODULE_LABEL in node.labels or any(m.is_loaded_on(node) for m in modules)
        ]
        if not held:
            return None
        return (
            f"deletion waits for KMM's driver on {min(node.name for node in held)}, which goes once no pod "
            f"has its Intel GPUs; if that node has no agent, drain it and remove its label {MODULE_LABEL}"
        )

    async def rollouts(self, view: FleetSnapshot, *, leaving: bool) -> list[Rollout]:
        wanted, modules = None if leaving else wanted_driver(view.spec), self._modules
        if not self.has_work and not any(view.active(name, OWNER) for name in view.states):
            return []
        held = await self._prepare(view, wanted, modules)
        tasks = {
            node.name: _task(view, node)
            for node in view.nodes.values()
            if not held and await self._needs_maintenance(view, node, wanted, modules)
        }
        if not (tasks or any(view.active(name, OWNER) for name in view.states)):
            return []
        revision = wanted.revision if wanted else _UNLOADED
        manner, act = _manner(view, revision), partial(self._move, view, wanted, modules)
        return [Rollout(OWNER, revision, VENDOR, manner, tasks, act, held=held)]

    async def _prepare(
        self, view: FleetSnapshot, wanted: ModuleDriver | None, modules: Sequence[Module]
    ) -> str | None:
        """Labels the nodes of an earlier release's Module. Returns why no node may be moved yet."""
        if not self._observer.knows(self._observer.kmm_modules):
            return "KMM's Modules have not been listed yet"
        for module in modules:
            for node in module.unlabelled(view.nodes.values()):
                await self._label(node, module.revision)
        if not all(module.selects_by_label for module in modules):
            return f"the Module does not select its nodes by {MODULE_LABEL} yet"
        return (
            "the new Module has not been made yet"
            if wanted and not find_module(modules, wanted.revision)
            else None
        )

    async def _needs_maintenance(
        self, view: FleetSnapshot, node: NodeView, wanted: ModuleDriver | None, modules: Sequence[Module]
    ) -> bool:
        """A node on which nothing would be unloaded gets its label here, and needs none."""
        current = view.active(node.name, OWNER)
        # Once the old driver may have gone, the node has to be seen through.
        if current and (current.step.reached(MaintenanceStep.ACTING) or not _has_settled(node, modules)):
            return True
        if not _is_due(view, node, wanted, modules):
            return False
        if current or _would_unload(view, node, wanted, modules):
            return True
        if not view.state(node.name).current:
            await self._label(node, wanted.revision if wanted else None)
        return False

    async def _move(
        self,
        view: FleetSnapshot,
        wanted: ModuleDriver | None,
        modules: Sequence[Module],
        name: str,
        _: ActiveMaintenance,
    ) -> str | None:
        node, target = view.nodes[name], find_module(modules, wanted.revision) if wanted else None
        revision = target.revision if target else None
        old = [module.name for module in modules if module is not target and module.is_loaded_on(node)]
        # The two Modules know nothing of each other, so the new one is held back until the old one has gone.
        await self._label(node, None if old else revision)
        if old:
            return f"KMM has not unloaded the Module {old[0]} yet; see its worker pod on the node"
        if target and not target.is_loaded_on(node):
            return f"KMM has not loaded the Module {target.name} yet; see its build and worker pods"
        return None

    async def _label(self, node: NodeView, revision: str | None) -> None:
        if node.labels.get(MODULE_LABEL) != revision:
            await self._client.patch(
                NODE.path(name=node.name), {"metadata": {"labels": {MODULE_LABEL: revision}}}
            )


def _task(view: FleetSnapshot, node: NodeView) -> NodeTask:
    return NodeTask(
        pci_addresses([s for s in view.vendor_gpus(node.name, VENDOR) if s.gpu and not s.gpu.pci.on_vfio])
    )


def _has_settled(node: NodeView, modules: Sequence[Module]) -> bool:
    """Returns whether the Modules that are loaded are just those that the node's label chooses."""
    return all(
        module.is_loaded_on(node) == (node.labels.get(MODULE_LABEL) == module.revision) for module in modules
    )


def _is_due(
    view: FleetSnapshot, node: NodeView, wanted: ModuleDriver | None, modules: Sequence[Module]
) -> bool:
    if not wanted and MODULE_LABEL not in node.labels:
        return False
    # Only an agent can tell who has the GPUs. During a maintenance its description is often in flux.
    if not (view.active(node.name, OWNER) or complete_gpu_list(view.gpus_by_node.get(node.name, ()))):
        return False
    return not wanted or bool(
        kmm_modules.is_selected(view.spec, node)
        and view.vendor_gpus(node.name, VENDOR)
        and not kmm_modules.is_current(node, wanted, modules)
        and not kmm_modules.obstacle(node, wanted, view.installation.namespace)
    )


def _would_unload(
    view: FleetSnapshot, node: NodeView, wanted: ModuleDriver | None, modules: Sequence[Module]
) -> bool:
    """The first load unloads a driver too, where the in-tree one has a card."""
    replaced = wanted.replaced if wanted else set()
    had_module = MODULE_LABEL in node.labels  # KMM may have loaded it a moment ago.
    return any(module.is_loaded_on(node) for module in modules) or any(
        (slot.gpu and slot.gpu.pci.driver in replaced) or (had_module and slot.name in view.gpus_in_use)
        for slot in view.vendor_gpus(node.name, VENDOR)
    )


def _manner(view: FleetSnapshot, revision: str) -> RolloutStrategy:
    """One node goes first, whatever the budget, so that a bad image costs only that one."""
    has_worked = any(record.outcome(OWNER, revision) for record in view.states.values())
    manner = RolloutStrategy(
        max_parallel=None if has_worked else 1,
        keeps_failed=True,
        stops_at_failure=True,
    )
    if revision == _UNLOADED or not (module := view.spec.kernel_module):
        return replace(
            manner,
            gpu_drain=DrainOptions(_EVICTING_SECONDS, evicts=False),
            needs_idle=True,
            steps=_UNLOADING_STEPS,
            action_timeout=_UNLOADING_SECONDS,
        )
    removal = DrainOptions(_EVICTING_SECONDS).allowing(
        view.spec.disruption.pod_deletion, "disruption.podDeletion"
    )
    return replace(manner, gpu_drain=removal, action_timeout=module.timeout_seconds)
