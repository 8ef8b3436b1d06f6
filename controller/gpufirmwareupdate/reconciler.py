"""Checks each GPUFirmwareUpdate's content, asks maintenance to flash its nodes, and writes its status."""

from collections.abc import Iterable
from functools import partial

from gpuyard.api.gpufirmwareupdate.crd import MAX_MESSAGES, MAX_NODES, FirmwareSpec, FirmwareState, NodeInfos
from gpuyard.api.json_types import Json
from gpuyard.controller.disruption.drainer import DrainOptions
from gpuyard.controller.framework.context import Context
from gpuyard.controller.gpufirmwareupdate.status import firmware_status, progress_status
from gpuyard.controller.gpufirmwareupdate.update import FirmwareUpdate, owner_of, parse_update
from gpuyard.controller.maintenance.jobs import PREFLIGHT_SECONDS
from gpuyard.controller.maintenance.reconciler import poll_interval
from gpuyard.controller.maintenance.resource_reconciler import MaintenanceResourceReconciler
from gpuyard.controller.maintenance.rollout import MaintenanceFailed, NodeTask, Rollout, RolloutStrategy
from gpuyard.controller.maintenance.snapshot import FleetSnapshot, pci_addresses
from gpuyard.controller.maintenance.source import Priority
from gpuyard.controller.maintenance.unreadable import UnreadableResource, held_rollouts
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.domain.pci import pci_id
from gpuyard.kube.kinds import GPU_FIRMWARE_UPDATE
from gpuyard.vendors.maintenance_lookup import firmware_provider


class GpuFirmwareUpdateReconciler(MaintenanceResourceReconciler):
    priority = Priority.FIRMWARE

    def __init__(self, context: Context) -> None:
        super().__init__(context, "firmware", GPU_FIRMWARE_UPDATE)
        self._unreadable: list[UnreadableResource] = []

    async def reconcile(self) -> None:
        updates, self._unreadable = self._parse() if self.cache.policy.spec else ([], [])
        for resource in self._unreadable:
            await resource.add_message(self.context.status, MAX_MESSAGES)
        running = [update for update in updates if not update.has_ended]
        if not running:
            return
        snapshot = FleetSnapshot.from_cache(self.context)
        for update in running:
            if update.status.state is FirmwareState.CHECKING:
                status = await self._check_content(snapshot, update)
                self.loop.requeue_after(poll_interval(self.context))
            else:
                status = progress_status(snapshot, update, self.maintenance.wait_reasons)
            await self.context.status.write(GPU_FIRMWARE_UPDATE, update.item, status)

    async def rollouts(self, snapshot: FleetSnapshot) -> list[Rollout]:
        updates, unreadable = self._parse()
        return [self._rollout(snapshot, update) for update in updates] + held_rollouts(snapshot, unreadable)

    def job_owners(self, snapshot: FleetSnapshot) -> Iterable[str]:
        return map(owner_of, self.resources.values())

    def unreadable(self) -> list[UnreadableResource]:
        return self._unreadable

    def _parse(self) -> tuple[list[FirmwareUpdate], list[UnreadableResource]]:
        oldest_first = sorted(self.resources.values(), key=lambda item: item["metadata"]["creationTimestamp"])
        parsed = [parse_update(item) for item in oldest_first]
        return (
            [update for update in parsed if isinstance(update, FirmwareUpdate)],
            [update for update in parsed if isinstance(update, UnreadableResource)],
        )

    async def _check_content(self, snapshot: FleetSnapshot, update: FirmwareUpdate) -> Json:
        """Choose the nodes, and try the images and files on the first. No node is cordoned for this."""
        spec = update.spec
        nodes = _select_nodes(snapshot, spec)
        if not nodes:
            message = f"no ready node that the update selects has a GPU {spec.pci_device_id}"
            return firmware_status(update, FirmwareState.ERROR, [message])
        pods = snapshot.job_pods
        pod = pods.pod_spec(firmware_provider().preflight_pod(pods, spec), spec.image_pull_secret)
        try:
            blocker = await self.jobs.run(
                update.preflight_job, update.owner, nodes[0], pod, PREFLIGHT_SECONDS, preflight=True
            )
        except MaintenanceFailed as failure:
            return firmware_status(update, FirmwareState.ERROR, [f"no node was touched, since {failure}"])
        if blocker:
            return firmware_status(update, FirmwareState.CHECKING, [f"checking the content: {blocker}"])
        infos = NodeInfos.model_construct(all_nodes=nodes, pending_nodes=nodes)
        return firmware_status(update, FirmwareState.DRAINING, nodes=infos)

    def _rollout(self, snapshot: FleetSnapshot, update: FirmwareUpdate) -> Rollout:
        """Only the nodes in the stored status are flashed. It lists them once the content has passed."""
        spec = update.spec
        vendor = firmware_provider().vendor
        is_running = update.status.state is not FirmwareState.CHECKING and not update.has_ended
        nodes = update.status.node_infos.all_nodes if is_running else []
        tasks = {
            name: NodeTask(pci_addresses(snapshot.vendor_gpus(name, vendor)))
            for name in nodes
            if not snapshot.state(name).outcome(update.owner, update.revision)
        }
        has_canary = spec.update_method == "canary"
        strategy = RolloutStrategy(
            canaries=1 if has_canary else 0,
            hold_after_canaries=has_canary and spec.hold_after_canary,
            gpu_drain=DrainOptions(spec.drain_timeout_seconds).allowing(spec.pod_deletion, "podDeletion"),
            stops_at_failure=True,
            taint=spec.update_taint,
        )
        return Rollout(
            update.owner,
            update.revision,
            vendor,
            strategy,
            tasks,
            partial(self._flash, snapshot, update),
            nodes,
        )

    async def _flash(
        self, snapshot: FleetSnapshot, update: FirmwareUpdate, node: str, _: ActiveMaintenance
    ) -> str | None:
        pods = snapshot.job_pods
        pod = pods.pod_spec(firmware_provider().flash_pod(pods, update.spec), update.spec.image_pull_secret)
        return await self.jobs.run(
            update.flash_job(node), update.owner, node, pod, update.spec.timeout_seconds
        )


def _select_nodes(snapshot: FleetSnapshot, spec: FirmwareSpec) -> list[str]:
    selected = []
    for name, node in snapshot.nodes.items():
        if node.ready and not node.terminating and spec.node_selector.items() <= node.labels.items():
            gpus = snapshot.vendor_gpus(name, firmware_provider().vendor)
            if any(view.gpu and pci_id(view.gpu.pci.device_id) == spec.pci_device_id for view in gpus):
                selected.append(name)
    return sorted(selected)[:MAX_NODES]
