"""Evicts the pods of each GPUCordon that has `drain` set, and writes every cordon's status.

A drain needs no ClusterPolicy.
"""

import asyncio
from collections.abc import Collection, Sequence

from gpuyard.api.health import CORDONED_TAINT
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView, group_by_node, names_in_use
from gpuyard.controller.disruption.budget import Cause, shared_budget
from gpuyard.controller.disruption.drainer import Drainer, DrainOptions
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.gpucordon.status import DrainProgress, cordon_status, is_cordoned, is_reported_drained
from gpuyard.domain.cordon import Cordon, CordonTarget, cordon_targets
from gpuyard.kube.kinds import GPU_CORDON
from gpuyard.kube.objects import GenericObject

_POLL_SECONDS = 2


class GpuCordonReconciler(Reconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "cordons", resync_seconds=30, longest_wait=context.client.timeout * 6)
        self._budget = context.get(shared_budget)
        self._drainer = context.get(Drainer)
        self._cordons = self.cache.objects(GPU_CORDON)
        self.watch(self._cordons, self.cache.physical_gpus, self.cache.claims, debounce=2)
        self.watch(self.cache.policy, required=False)

    async def reconcile(self) -> None:
        items = self._cordons.values()
        gpus_by_target = self._gpus_by_target() if items else {}
        results = await asyncio.gather(
            *(
                self._reconcile_cordon(item, gpus_by_target.get(Cordon.from_object(item).target, []))
                for item in items
            )
        )
        if any(progress.evictions or progress.doubt for progress in results):
            self.poll_after(_POLL_SECONDS)
        # A drain that is blocked disrupts nothing, so only the nodes with terminating pods count.
        await self._update_budget({node for progress in results for node in progress.disrupted_nodes})

    def _gpus_by_target(self) -> dict[CordonTarget, list[PhysicalGpuView]]:
        gpus: dict[CordonTarget, list[PhysicalGpuView]] = {}
        for view in self.cache.physical_gpus.values():
            if view.gpu:
                for target in cordon_targets(view.node, view.gpu):
                    gpus.setdefault(target, []).append(view)
        return gpus

    async def _reconcile_cordon(self, item: GenericObject, gpus: Sequence[PhysicalGpuView]) -> DrainProgress:
        cordon = Cordon.from_object(item)
        options = DrainOptions(force=cordon.force, delete_empty_dir=cordon.delete_empty_dir, section="spec")
        progress = DrainProgress(options)
        is_done = is_reported_drained(item, gpus) and not names_in_use(gpus, self.cache.claimed_gpus)
        if cordon.drain and not is_done:
            for node, node_gpus in group_by_node(filter(is_cordoned, gpus)).items():
                found = await self.context.consumers.on_node(node, node_gpus, CORDONED_TAINT)
                evictions = await self._drainer.drain(node, found.consumers, Cause.DRAIN, options)
                progress.evictions += evictions
                progress.doubt = progress.doubt or found.doubt
                if any(not eviction.blocker for eviction in evictions):
                    progress.disrupted_nodes.add(node)
                self.loop.report_progress()
        await self.context.status.write(GPU_CORDON, item, cordon_status(item, gpus, progress))
        return progress

    async def _update_budget(self, disrupted_nodes: Collection[str]) -> None:
        policy = self.cache.policy
        if not policy.has_synced:
            return
        # The budget's ConfigMap is deleted with the policy, so it must not be made without one.
        if policy.spec and not policy.terminating:
            for node in disrupted_nodes:
                # Somebody has asked for this drain, so it does not wait for room.
                await self._budget.reserve(node, Cause.DRAIN, None)
        await self._budget.release(Cause.DRAIN, lambda node, _: node not in disrupted_nodes)
