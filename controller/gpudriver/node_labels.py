"""Computes the labels that put a driver on a node, take it off, and keep the agent out of its way."""

from collections.abc import Collection

from gpuyard.api.maintenance import DRIVER_LABEL, DRIVER_LOADING_LABEL
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.gpudriver.fleet import DriverFleet
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.driver_upgrade import pool_name, wants_driver
from gpuyard.kube.conditions import is_condition_true
from gpuyard.vendors.maintenance_lookup import driver_provider


def desired_labels(
    fleet: DriverFleet, node: NodeView, step: str | None, pool_names: Collection[str]
) -> dict[str, str | None]:
    """`step` is the node's step in its pool's status. A value of None removes its label."""
    provider = driver_provider()
    plan = fleet.plans.get(node.name)
    pod = fleet.pods.get(node.name)
    group = node.labels.get(DRIVER_LABEL)
    # Neither a driver that starts nor one that ends can unload the module while the agent has it open.
    is_loading = not (pod and pod.started and not pod.terminating)
    if plan and plan.group and not plan.may_have_driver:
        group = plan.group  # A first install disturbs nothing, so it needs no maintenance.
    elif group and not plan and _may_lose_driver(fleet.snapshot, node, pool_names):
        # The loading label first has the agent release the driver. Only then is the pod taken away.
        is_loading = True
        gpus = fleet.snapshot.vendor_gpus(node.name, provider.vendor)
        if not (
            node.ready and any(is_condition_true(view.item, ConditionType.DRIVER_READY) for view in gpus)
        ):
            group = None
    if not group:
        if not node.has_our_driver:
            return {}
        is_loading = pod is not None
    return {
        DRIVER_LABEL: group,
        DRIVER_LOADING_LABEL: provider.vendor if is_loading else None,
        provider.upgrade_state_label: provider.upgrade_states.get(step) if step and group else None,
    }


def _may_lose_driver(snapshot: FleetSnapshot, node: NodeView, pool_names: Collection[str]) -> bool:
    """Return whether the node's pool or its GPUs have gone, and no pod uses the driver."""
    provider = driver_provider()
    gpus = [view for view in snapshot.gpus(node.name) if view.gpu and view.gpu.vendor == provider.vendor]
    if any(map(snapshot.is_in_use, gpus)):
        return False
    is_in_pool = pool_name(node.labels) in pool_names and wants_driver(provider, node.labels)
    # PhysicalGPUs that are merely missing do not prove that the GPUs have gone.
    return not is_in_pool or snapshot.has_complete_inventory(node.name)
