"""Keeps each GPUDriver's DaemonSets, node labels and status, and asks maintenance for its upgrades."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_client import Metric

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.api.labels import PART_LABEL
from gpuyard.api.maintenance import DRIVER_LABEL, RETRY_ANNOTATION
from gpuyard.controller.framework.apply import apply_and_prune, managed_objects
from gpuyard.controller.framework.context import Context
from gpuyard.controller.gpudriver.configmaps import with_configs
from gpuyard.controller.gpudriver.daemonsets import (
    DRIVER_PART,
    daemon_set_name,
    desired_daemon_sets,
    template_digest,
)
from gpuyard.controller.gpudriver.fleet import DriverFleet
from gpuyard.controller.gpudriver.node_labels import desired_labels
from gpuyard.controller.gpudriver.rollout import upgrade_rollout
from gpuyard.controller.gpudriver.status import driver_status, node_step, upgrade_metrics
from gpuyard.controller.maintenance.node_labels import set_node_labels
from gpuyard.controller.maintenance.reconciler import DEBOUNCE
from gpuyard.controller.maintenance.resource_reconciler import MaintenanceResourceReconciler
from gpuyard.controller.maintenance.rollout import Rollout
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.maintenance.source import Priority
from gpuyard.controller.maintenance.unreadable import UnreadableResource, held_rollouts
from gpuyard.domain.driver_upgrade import DriverPool, pool_name
from gpuyard.kube.kinds import DAEMON_SET, GPU_DRIVER, POD
from gpuyard.kube.objects import DaemonSet, GenericObject


@dataclass(frozen=True)
class _Applied:
    """The GPUDrivers as they were when their DaemonSets were last written."""

    generations: Mapping[str, int] = field(default_factory=dict)
    """By UID."""
    pools: Sequence[DriverPool] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    """By pool, why one of its DaemonSets could not be written."""


class GpuDriverReconciler(MaintenanceResourceReconciler):
    priority = Priority.DRIVER

    def __init__(self, context: Context) -> None:
        super().__init__(context, "drivers", GPU_DRIVER)
        self._applied = _Applied()
        self._nodes_by_step: Counter[str] = Counter()
        self.watch(
            self.cache.driver_pods, self.cache.claims, self.cache.objects(DAEMON_SET), debounce=DEBOUNCE
        )
        self.maintenance.watch(self.cache.driver_pods, debounce=DEBOUNCE)

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            # Another replica may write the DaemonSets before this one leads again.
            self._applied = _Applied()

    async def reconcile(self) -> None:
        items = self.resources.values()
        has_remains = self._stored_daemon_sets() or any(
            node.has_our_driver for node in self.cache.nodes.values()
        )
        if not self.cache.policy.spec or not (items or has_remains):
            self._applied = _Applied()
            return
        namespace = self.context.installation.namespace
        pools = [await with_configs(self.client, namespace, DriverPool.from_object(item)) for item in items]
        fleet = DriverFleet.plan(
            FleetSnapshot.from_cache(self.context), pools, self.cache.driver_pods.values()
        )
        daemon_sets = desired_daemon_sets(fleet.plans.values(), self.context.installation)
        applied = _Applied(_generations(items), pools, await self._apply(fleet, daemon_sets))
        if applied != self._applied:
            self._applied = applied
            self.maintenance.trigger()
        await self._recreate_failing_pods(fleet, daemon_sets)

        steps = {
            name: node_step(fleet, plan, self.maintenance.wait_reasons) for name, plan in fleet.plans.items()
        }
        self._nodes_by_step = Counter(entry.step for entry in steps.values())
        pool_names = {pool.name for pool in pools}
        for name, node in fleet.snapshot.nodes.items():
            step = steps[name].step if name in steps else None
            await set_node_labels(self.context, node, desired_labels(fleet, node, step, pool_names))
        for item, pool in zip(items, pools, strict=True):
            pool_steps = [steps[plan.node.name] for plan in fleet.members(pool)]
            status = driver_status(item, pool, pool_steps, applied.failures.get(pool.name))
            await self.context.status.write(GPU_DRIVER, item, status)

    def is_up_to_date(self) -> bool:
        """An upgrade must not delete a driver pod before the DaemonSet has the new template."""
        return _generations(self.resources.values()) == self._applied.generations

    async def rollouts(self, snapshot: FleetSnapshot) -> list[Rollout]:
        fleet = DriverFleet.plan(snapshot, self._applied.pools, self.cache.driver_pods.values())
        rollouts = held_rollouts(snapshot, self.unreadable())
        for pool in self._applied.pools:
            item = self.resources.get(pool.name)
            if item and not pool.unreadable:
                retry = item["metadata"].get("annotations", {}).get(RETRY_ANNOTATION, "")
                failure = self._applied.failures.get(pool.name)
                rollouts.append(
                    upgrade_rollout(self.context, fleet, pool, retry=retry, apply_failure=failure)
                )
        return rollouts

    def unreadable(self) -> list[UnreadableResource]:
        unreadable = []
        for pool in self._applied.pools:
            item = self.resources.get(pool.name)
            if item and pool.unreadable:
                unreadable.append(UnreadableResource(GPU_DRIVER, item, pool.owner, pool.unreadable))
        return unreadable

    def metrics(self) -> Iterable[Metric]:
        return upgrade_metrics(self._nodes_by_step) if self._applied.pools else ()

    def teardown_blocker(self) -> str | None:
        names = sorted(item["metadata"]["name"] for item in self.resources.values())
        if names:
            return f"deletion would leave GPUDrivers with no controller; delete first: {', '.join(names)}"
        for node in self.cache.nodes.values():
            if node.has_our_driver:
                return f"deletion waits for the driver on {node.name}, which goes once its GPUs are idle"
        return None

    async def tear_down(self, spec: PolicySpec) -> None:
        await apply_and_prune(self.context, {DAEMON_SET: self._stored_daemon_sets()}, [])

    def _stored_daemon_sets(self) -> list[DaemonSet]:
        return [
            item
            for item in managed_objects(self.cache, DAEMON_SET)
            if item["metadata"]["labels"].get(PART_LABEL) == DRIVER_PART
        ]

    async def _apply(self, fleet: DriverFleet, desired: Sequence[Json]) -> dict[str, str]:
        """Write the DaemonSets, and return the failures by pool."""
        stored = self._stored_daemon_sets()
        # A DaemonSet that is no longer desired stays as it is while any node's label still selects it.
        groups = {node.labels.get(DRIVER_LABEL) for node in fleet.snapshot.nodes.values()}
        kept = {daemon_set_name(group) for group in groups if group} - {
            item["metadata"]["name"] for item in desired
        }
        changeable = [item for item in stored if item["metadata"]["name"] not in kept]
        result = await apply_and_prune(self.context, {DAEMON_SET: changeable}, desired)
        failures = {}
        for item in (*stored, *desired):
            metadata = item["metadata"]
            problem = result.problem_with(DAEMON_SET, f"{metadata['namespace']}/{metadata['name']}")
            if problem:
                failures[pool_name(metadata["labels"])] = problem
        return failures

    async def _recreate_failing_pods(self, fleet: DriverFleet, daemon_sets: Sequence[Json]) -> None:
        """A new mirror, CA or pull secret restarts no driver, but may be just what a failing pod lacks."""
        templates = {item["metadata"]["name"]: template_digest(item) for item in daemon_sets}
        for name, plan in fleet.plans.items():
            if plan.left_alone or plan.pool.name in self._applied.failures:
                continue
            pod = fleet.pods.get(name)
            if not pod or not pod.problem or pod.started or pod.terminating or plan.is_loaded:
                continue
            is_same_driver = pod.group == plan.group and pod.digest == plan.pool.revision
            if is_same_driver and pod.template != templates[daemon_set_name(pod.group)]:
                await self.client.delete(
                    POD.path(self.context.installation.namespace, pod.name), {"uid": pod.uid}
                )


def _generations(items: Iterable[GenericObject]) -> dict[str, int]:
    return {item["metadata"]["uid"]: item["metadata"]["generation"] for item in items}
