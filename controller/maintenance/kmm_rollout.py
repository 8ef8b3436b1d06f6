"""Moves each node from one KMM Module to another, or off its Module, in a maintenance."""

from collections.abc import Sequence
from functools import partial

from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.disruption.drainer import DrainOptions
from gpuyard.controller.framework.apply import is_ours
from gpuyard.controller.framework.context import Context
from gpuyard.controller.maintenance.kmm_modules import (
    MODULE_LABEL,
    OWNER,
    Module,
    ModuleDriver,
    change_obstacle,
    find_module,
    is_current,
    is_selected,
    wanted_driver,
)
from gpuyard.controller.maintenance.node_labels import set_node_labels
from gpuyard.controller.maintenance.rollout import NodeTask, Rollout, RolloutStrategy
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.maintenance.source import Priority, RolloutSource
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.kube.kinds import KMM_MODULE
from gpuyard.vendors.maintenance_lookup import kernel_module_provider

_UNLOADED = "none"
"""The revision of the rollout that takes the driver off the nodes."""
_DRAIN_TIMEOUT = 600
_UNLOAD_TIMEOUT = 600
# KMM does not put the in-tree driver back, so there is no GPU to wait for afterwards.
_UNLOAD_STEPS = (MaintenanceStep.EVICTING, MaintenanceStep.RELEASING, MaintenanceStep.ACTING)
_VENDOR = kernel_module_provider().vendor


class KernelModuleRollouts(RolloutSource):
    priority = Priority.KERNEL_MODULE

    def __init__(self, context: Context) -> None:
        self._context = context
        self._nodes = context.cache.nodes
        self._stored = context.cache.objects(KMM_MODULE)

    def has_work(self) -> bool:
        return bool(self._modules()) or any(MODULE_LABEL in node.labels for node in self._nodes.values())

    def teardown_blocker(self) -> str | None:
        modules = self._modules()
        nodes = self._nodes.values()
        remaining = [node.name for node in nodes if MODULE_LABEL in node.labels]
        for module in modules:
            remaining += [
                node.name for node in (*module.unlabelled(nodes), *filter(module.is_loaded_on, nodes))
            ]
        if not remaining:
            return None
        return (
            f"deletion waits for KMM's driver on {min(remaining)}, which goes once no pod uses the node's "
            f"{_VENDOR} GPUs; if that node has no agent, drain it and remove its label {MODULE_LABEL}"
        )

    async def rollouts(self, snapshot: FleetSnapshot) -> list[Rollout]:
        is_under_way = any(snapshot.active(name, OWNER) for name in snapshot.states)
        if not is_under_way and not self.has_work():
            return []
        wanted = None if snapshot.policy_terminating else wanted_driver(snapshot.spec)
        modules = self._modules()
        held = await self._adopt_nodes(snapshot, wanted, modules)
        tasks = {}
        if not held:
            for node in snapshot.nodes.values():
                if await self._needs_maintenance(snapshot, node, wanted, modules):
                    tasks[node.name] = NodeTask(snapshot.host_gpu_addresses(node.name, _VENDOR))
        if not tasks and not is_under_way:
            return []
        revision = wanted.revision if wanted else _UNLOADED
        action = partial(self._switch_module, snapshot, wanted, modules)
        return [Rollout(OWNER, revision, _VENDOR, _strategy(snapshot, revision), tasks, action, held=held)]

    def _modules(self) -> list[Module]:
        return [Module(item) for item in self._stored.values() if is_ours(item)]

    async def _adopt_nodes(
        self, snapshot: FleetSnapshot, wanted: ModuleDriver | None, modules: Sequence[Module]
    ) -> str | None:
        """Label the nodes of an earlier release's Module. Return why no node may be moved yet."""
        if not self._stored.has_synced:
            return "KMM's Modules have not been listed yet"
        for module in modules:
            for node in module.unlabelled(snapshot.nodes.values()):
                await self._choose_module(node, module.revision)
        if not all(module.selects_by_label for module in modules):
            return f"the Module does not select its nodes by {MODULE_LABEL} yet"
        if wanted and not find_module(modules, wanted.revision):
            return "the new Module has not been made yet"
        return None

    async def _needs_maintenance(
        self, snapshot: FleetSnapshot, node: NodeView, wanted: ModuleDriver | None, modules: Sequence[Module]
    ) -> bool:
        """A node on which nothing would be unloaded needs no maintenance, and gets its label here."""
        active = snapshot.active(node.name, OWNER)
        # Once the old driver may have gone, the maintenance has to run to its end.
        if active and (active.step.reached(MaintenanceStep.ACTING) or not _has_settled(node, modules)):
            return True
        if not _needs_change(snapshot, node, wanted, modules):
            return False
        if active or _would_unload(snapshot, node, wanted, modules):
            return True
        if not snapshot.state(node.name).current:
            await self._choose_module(node, wanted.revision if wanted else None)
        return False

    async def _switch_module(
        self,
        snapshot: FleetSnapshot,
        wanted: ModuleDriver | None,
        modules: Sequence[Module],
        name: str,
        _: ActiveMaintenance,
    ) -> str | None:
        node = snapshot.nodes[name]
        target = find_module(modules, wanted.revision) if wanted else None
        old = next((module for module in modules if module is not target and module.is_loaded_on(node)), None)
        if old:
            # The two Modules know nothing of each other, so the new one waits until the old one has gone.
            await self._choose_module(node, None)
            return f"KMM has not unloaded the Module {old.name} yet; see its worker pod on the node"
        await self._choose_module(node, target.revision if target else None)
        if target and not target.is_loaded_on(node):
            return f"KMM has not loaded the Module {target.name} yet; see its build and worker pods"
        return None

    async def _choose_module(self, node: NodeView, revision: str | None) -> None:
        await set_node_labels(self._context, node, {MODULE_LABEL: revision})


def _has_settled(node: NodeView, modules: Sequence[Module]) -> bool:
    """Return whether the Modules that are loaded are just those that the node's label chooses."""
    return all(
        module.is_loaded_on(node) == (node.labels.get(MODULE_LABEL) == module.revision) for module in modules
    )


def _needs_change(
    snapshot: FleetSnapshot, node: NodeView, wanted: ModuleDriver | None, modules: Sequence[Module]
) -> bool:
    if not wanted and MODULE_LABEL not in node.labels:
        return False
    # Only an agent can tell which pods use the GPUs. During a maintenance its inventory is often in flux.
    if not snapshot.active(node.name, OWNER) and not snapshot.has_complete_inventory(node.name):
        return False
    if not wanted:
        return True
    return bool(
        is_selected(snapshot.spec, node)
        and snapshot.vendor_gpus(node.name, _VENDOR)
        and not is_current(node, wanted, modules)
        and not change_obstacle(node, wanted, snapshot.installation.namespace)
    )


def _would_unload(
    snapshot: FleetSnapshot, node: NodeView, wanted: ModuleDriver | None, modules: Sequence[Module]
) -> bool:
    if any(module.is_loaded_on(node) for module in modules):
        return True
    gpus = snapshot.vendor_gpus(node.name, _VENDOR)
    # The first load unloads a driver too, where the in-tree one has a GPU.
    replaced = wanted.replaced_modules if wanted else set()
    if any(view.gpu and view.gpu.pci.driver in replaced for view in gpus):
        return True
    # KMM may have loaded the node's Module a moment ago.
    return MODULE_LABEL in node.labels and any(map(snapshot.is_in_use, gpus))


def _strategy(snapshot: FleetSnapshot, revision: str) -> RolloutStrategy:
    # One node goes first, whatever the budget allows, so that a bad image costs only that one.
    has_worked = any(state.outcome(OWNER, revision) for state in snapshot.states.values())
    strategy = partial(
        RolloutStrategy, max_parallel=None if has_worked else 1, keeps_failed=True, stops_at_failure=True
    )
    module = snapshot.spec.kernel_module
    if revision == _UNLOADED or not module:
        drain = DrainOptions(_DRAIN_TIMEOUT, evicts=False)
        return strategy(gpu_drain=drain, needs_idle=True, steps=_UNLOAD_STEPS, action_timeout=_UNLOAD_TIMEOUT)
    drain = DrainOptions(_DRAIN_TIMEOUT).allowing(
        snapshot.spec.disruption.pod_deletion, "disruption.podDeletion"
    )
    return strategy(gpu_drain=drain, action_timeout=module.timeout_seconds)
