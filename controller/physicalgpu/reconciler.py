"""Keeps each PhysicalGPU's phase and management state current. The agent writes the rest of its status."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.physicalgpu.names import CONTROLLER_FIELD_MANAGER
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.per_node import PerNodeReconciler
from gpuyard.controller.nodelabels.reconciler import NodeLabelReconciler, inventory_conditions
from gpuyard.controller.physicalgpu.status import changes_with_time, desired_status, is_written
from gpuyard.kube.kinds import PHYSICAL_GPU

_GRACE_PERIOD_CHECK_SECONDS = 30


class PhysicalGpuReconciler(PerNodeReconciler):
    def __init__(self, context: Context) -> None:
        self._labels = context.get(NodeLabelReconciler)
        super().__init__(context, "PhysicalGPU status")
        self.cache.claims.on_view(lambda claim: self.enqueue(node for _, node, _ in claim.devices))
        self.watch(self.cache.claims, required=False)

    async def reconcile_node(self, name: str, spec: PolicySpec) -> None:
        await self._let_labels_go_first()
        orphan_after = spec.dra.orphan_after_seconds
        for view in self.cache.gpus_of(name):
            claimed = view.is_among(self.cache.claimed_gpus)
            status = desired_status(view, time.time(), claimed=claimed, orphan_after=orphan_after)
            if not is_written(view, status):
                await self.context.status.apply(PHYSICAL_GPU, view.name, status, CONTROLLER_FIELD_MANAGER)
            if changes_with_time(status):
                self.enqueue([name])
                self.loop.trigger_after(min(orphan_after, _GRACE_PERIOD_CHECK_SECONDS))

    def conditions(self) -> Mapping[str, ConditionResult]:
        return inventory_conditions(self.failure)

    async def tear_down(self, spec: PolicySpec) -> None:
        await self.client.delete(PHYSICAL_GPU.path(), {})

    async def _let_labels_go_first(self) -> None:
        """Pods wait for a node's labels, and thousands of our writes would slow those down."""
        if not self._labels.idle.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(self.client.timeout):
                    await self._labels.idle.wait()
