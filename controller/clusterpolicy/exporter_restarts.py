"""Restarts a vendor's exporter when a GPU comes back, since a container keeps the devices it started with."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from gpuyard.api.modes import MODE_LABEL, Mode
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.workloads.exporters import exporter_labels
from gpuyard.kube import kinds
from gpuyard.kube.client import label_selector
from gpuyard.kube.consumers import ClaimAllocation
from gpuyard.kube.kinds import is_terminating
from gpuyard.kube.objects import Pod
from gpuyard.runtime.events import node_reference
from gpuyard.vendors.exporter import VendorExporter
from gpuyard.vendors.registry import vendor_exporters, vendor_profile

_SECONDS_BETWEEN_RESTARTS = 120
_MAX_CONCURRENT_RESTARTS = 3
_MAX_ATTEMPTS = 3
# A node that has gone never gets its pod back, and must not hold up the other nodes for ever.
_RESTART_TIMEOUT_SECONDS = 600
_MAX_DEVICES_IN_A_CLAIM = 32
_RESYNC_SECONDS = 30
_BATCH_SECONDS = 0.5


@dataclass
class RestartState:
    """What is remembered about one exporter on one node."""

    pod_uid: str = ""
    lost: set[str] = field(default_factory=set)
    """The pod's devices that have been unusable at some time since it started."""
    restarted_at: float = float("-inf")
    restarting: bool = False
    attempts: int = 0

    def wants_restart(self, pod_uid: str, started_with: set[str], usable: Collection[str], mode: str) -> bool:
        """Record a running pod's state, and return whether `mode` asks for its restart."""
        if pod_uid != self.pod_uid:
            self.pod_uid = pod_uid
            self.lost = set()
            self.restarting = False
        self.lost |= started_with.difference(usable)
        lacks_device = not started_with.issuperset(usable)
        device_returned = not self.lost.isdisjoint(usable)
        if lacks_device or (mode == "Always" and device_returned):
            return True
        self.attempts = 0
        return False

    def may_restart(self, all_states: Collection["RestartState"], now: float) -> bool:
        in_progress = sum(
            s.restarting and now - s.restarted_at < _RESTART_TIMEOUT_SECONDS for s in all_states
        )
        return (
            in_progress < _MAX_CONCURRENT_RESTARTS
            and self.attempts < _MAX_ATTEMPTS
            and now - self.restarted_at >= _SECONDS_BETWEEN_RESTARTS
        )


class ExporterRestarter(Reconciler):
    """It acts only in `dra` mode, where an exporter's claim is allocated once, when its pod is created."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, "vendor daemons", resync_seconds=_RESYNC_SECONDS)
        self._namespace = context.installation.namespace
        self._states: dict[tuple[str, str], RestartState] = {}
        """The state by the exporter's name and the node's name."""
        self.watch(self.cache.policy)
        # A DaemonSet's status changes when one of its pods starts.
        for store in (self.cache.slices, self.cache.objects(kinds.DAEMON_SET)):
            store.on_change(partial(self.loop.trigger_after, _BATCH_SECONDS))

    async def reconcile(self) -> None:
        self._states = {key: state for key, state in self._states.items() if self.cache.nodes.get(key[1])}
        spec = self.cache.policy.spec
        if not spec or not self.cache.slices.has_synced:
            return
        for vendor, exporter in vendor_exporters(spec, self.context.installation.kubelet_root).items():
            if exporter.settings.restart_on_device_recovery != "Disabled":
                await self._reconcile_exporter(exporter, vendor_profile(vendor).driver)

    async def _reconcile_exporter(self, exporter: VendorExporter, driver: str) -> None:
        query = {"labelSelector": label_selector(exporter_labels(exporter) | {MODE_LABEL: Mode.DRA})}
        pods = await self.client.list_or_none(kinds.POD.path(self._namespace), query) or []
        usable_by_node: dict[str, set[str]] = {}
        for item in self.cache.slices.values():
            if item.driver == driver:
                usable_by_node.setdefault(item.pool, set()).update(item.usable)
        for pod in pods:
            if pod["status"].get("phase") == "Running" and not is_terminating(pod):
                await self._reconcile_pod(exporter, pod, usable_by_node.get(pod["spec"]["nodeName"], set()))
                self.loop.report_progress()

    async def _reconcile_pod(self, exporter: VendorExporter, pod: Pod, usable: set[str]) -> None:
        started_with = await self._devices_at_start(exporter, pod, usable)
        if (
            len(usable) > _MAX_DEVICES_IN_A_CLAIM
        ):  # The claim of the pod's replacement could not be allocated.
            return
        name = pod["metadata"]["name"]
        uid = pod["metadata"]["uid"]
        node = pod["spec"]["nodeName"]
        state = self._states.setdefault((exporter.name, node), RestartState())
        if not state.wants_restart(uid, started_with, usable, exporter.settings.restart_on_device_recovery):
            return
        now = time.monotonic()
        if not state.may_restart(self._states.values(), now):
            return
        await self.client.delete(kinds.POD.path(self._namespace, name), {"uid": uid})
        state.restarted_at = now
        state.restarting = True
        state.attempts += 1
        message = f"restarted {name}, because a GPU has come back"
        if state.attempts == _MAX_ATTEMPTS:
            message += "; if that does not help, the pod is not restarted again"
        self.context.events.normal("MonitorRestarted", message, node_reference(node))

    async def _devices_at_start(self, exporter: VendorExporter, pod: Pod, usable: set[str]) -> set[str]:
        """Return the usable devices that the pod had when it was first seen, and note them on the pod."""
        annotation = pod["metadata"].get("annotations", {}).get(exporter.devices_annotation)
        if annotation is None:
            annotation = ",".join(sorted(await self._allocated_devices(pod) & usable))
            patch = {"metadata": {"annotations": {exporter.devices_annotation: annotation}}}
            await self.client.patch(kinds.POD.path(self._namespace, pod["metadata"]["name"]), patch)
        return set(filter(None, annotation.split(",")))

    async def _allocated_devices(self, pod: Pod) -> set[str]:
        devices: set[str] = set()
        for claim_status in pod["status"].get("resourceClaimStatuses", ()):
            name = claim_status.get("resourceClaimName")
            if name:
                claim = await self.client.get(kinds.RESOURCE_CLAIM.path(self._namespace, name))
                allocation = ClaimAllocation.from_object(claim)
                devices.update(key[2] for key in (*allocation.devices, *allocation.unoccupied_devices))
        return devices
