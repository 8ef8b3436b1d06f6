"""The base of the reconcilers whose custom resources ask for maintenance."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.maintenance.jobs import JobRunner
from gpuyard.controller.maintenance.reconciler import (
    DEBOUNCE,
    MAINTENANCE_READY,
    MaintenanceReconciler,
    failure_condition,
)
from gpuyard.controller.maintenance.source import RolloutSource
from gpuyard.controller.maintenance.unreadable import UnreadableResource
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import GenericObject


class MaintenanceResourceReconciler(Reconciler, RolloutSource):
    """`reconcile` writes the resources' status, and `rollouts` tells maintenance what they ask for.

    Neither takes a node out of service itself, because only the maintenance reconciler can share out the
    disruption budget among all sources. Without a ClusterPolicy the resources are left alone.
    """

    def __init__(self, context: Context, name: str, kind: Kind[GenericObject]) -> None:
        super().__init__(context, name, resync_seconds=30, longest_wait=context.client.timeout * 12)
        self.resources = self.cache.objects(kind)
        self.jobs = JobRunner(self.client, context.installation.namespace)
        self.maintenance = context.get(MaintenanceReconciler)
        self.watch(
            self.resources, self.cache.policy, self.cache.nodes, self.cache.physical_gpus, debounce=DEBOUNCE
        )
        self.maintenance.add_source(self)
        self.maintenance.watch(self.resources, debounce=DEBOUNCE)
        self.maintenance.on_wait_reasons_change(self.trigger)

    @abstractmethod
    def unreadable(self) -> Sequence[UnreadableResource]:
        """Return the resources that this release cannot parse."""

    def has_work(self) -> bool:
        return bool(self.resources.size)

    def conditions(self) -> Mapping[str, ConditionResult | None]:
        unreadable = self.unreadable()
        if unreadable and not self.failure:
            return {MAINTENANCE_READY: ConditionResult("False", "Invalid", str(unreadable[0]))}
        return failure_condition(self)
