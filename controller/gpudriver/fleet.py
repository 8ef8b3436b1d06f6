"""Gives the cached nodes to the driver planner, and keeps its plans together with the driver pods."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from gpuyard.controller.cache.views import DriverPod
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.driver_upgrade import DriverNode, DriverPool, NodePlan, plan_nodes
from gpuyard.vendors.maintenance_lookup import driver_provider


@dataclass(frozen=True)
class DriverFleet:
    snapshot: FleetSnapshot
    plans: Mapping[str, NodePlan]
    """The plan of each node that is in a pool."""
    pods: Mapping[str, DriverPod]
    """The driver pod of each node that has one."""

    @classmethod
    def plan(
        cls, snapshot: FleetSnapshot, pools: Sequence[DriverPool], driver_pods: Iterable[DriverPod]
    ) -> Self:
        # A terminating pod counts only until its successor is there.
        pods = {pod.node: pod for pod in sorted(driver_pods, key=lambda pod: not pod.terminating)}
        plans = plan_nodes(driver_provider(), _driver_nodes(snapshot, pods), pools) if pools else {}
        return cls(snapshot, plans, pods)

    def members(self, pool: DriverPool) -> list[NodePlan]:
        return [plan for plan in self.plans.values() if plan.pool is pool]


def upgrade_obstacle(plan: NodePlan) -> str | None:
    """Return why an outdated node does not ask for a maintenance."""
    if not plan.pool.spec.upgrade_policy.auto_upgrade:
        return "upgradePolicy.autoUpgrade is off"
    return plan.upgrade_obstacle


def unready_message(pod: DriverPod, pool: DriverPool) -> str:
    awaited = driver_provider().awaited_by(pod.initializing, pool.spec) if pod.initializing else None
    if awaited:
        return f"the driver pod {pod.name} waits for {awaited}"
    message = f"the driver pod {pod.name} is not ready"
    return f"{message}: {pod.problem}" if pod.problem else message


def _driver_nodes(snapshot: FleetSnapshot, pods: Mapping[str, DriverPod]) -> Iterator[DriverNode]:
    for name, node in snapshot.nodes.items():
        views = snapshot.vendor_gpus(name, driver_provider().vendor)
        if not views:
            continue
        pod = pods.get(name)
        yield DriverNode(
            name=name,
            labels=node.labels,
            annotations=node.annotations,
            gpus=[view.gpu for view in views if view.gpu],
            has_complete_inventory=snapshot.has_complete_inventory(name),
            os=views[0].node_info.get("os"),
            kernel=views[0].node_info.get("kernel"),
            pod_revision=pod.digest if pod and not pod.terminating else None,
        )
