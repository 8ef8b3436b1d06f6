"""Restarts a vendor's daemon when a GPU comes back: a container has only the devices that it started with."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gpuyard.api.json_types import Json
from gpuyard.api.modes import MODE_LABEL, Mode
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.workloads.exporters import exporter_labels
from gpuyard.kube import kinds
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.kinds import is_terminating
from gpuyard.runtime.events import EventRecorder, node_reference
from gpuyard.vendors.exporter import VendorExporter
from gpuyard.vendors.registry import vendor_profiles

PAUSE_SECONDS = 120
AT_ONCE = 3
TRIES = 3

_MAX_RESULTS = 32
_RESYNC_SECONDS = 30
# A node that has gone never gets its pod back, and must not hold up the others for ever.
_PATIENCE_SECONDS = 600


@dataclass
class RestartState:
    """One daemon on one node."""

    pod: str = ""
    went: set[str] = field(default_factory=set)
    """The devices that have been unusable since that pod started."""
    restarted: float = float("-inf")
    restarting: bool = False
    tries: int = 0

    def wants_restart(self, pod: str, listed: set[str], usable: Collection[str], mode: str) -> bool:
        """For a pod that runs."""
        if pod != self.pod:
            self.pod, self.went, self.restarting = pod, set(), False
        self.went |= listed.difference(usable)
        wanted = not listed.issuperset(usable) or (mode == "Always" and not self.went.isdisjoint(usable))
        self.tries = self.tries if wanted else 0
        return wanted

    def may_restart(self, others: Collection["RestartState"], now: float) -> bool:
        busy = sum(other.restarting and now - other.restarted < _PATIENCE_SECONDS for other in others)
        return busy < AT_ONCE and self.tries < TRIES and now - self.restarted >= PAUSE_SECONDS


class ExporterRestarter:
    def __init__(self, client: Client, observer: ClusterCache, events: EventRecorder, namespace: str) -> None:
        self.daemons: Mapping[str, VendorExporter] = {}
        self.loop = ControlLoop("vendor daemons", self._pass, _RESYNC_SECONDS, longest_wait=client.timeout)
        self._client = client
        self._observer = observer
        self._events = events
        self._namespace = namespace
        self._tracks: dict[tuple[str, str], RestartState] = {}
        for index in (observer.slices, observer.daemon_sets):
            index.on_change(lambda: self.loop.trigger_after(0.5))

    async def _pass(self) -> None:
        nodes = {node.name for node in self._observer.nodes.values()}
        self._tracks = {key: track for key, track in self._tracks.items() if key[1] in nodes}
        for vendor, daemon in self.daemons.items():
            if daemon.settings.restart_on_device_recovery != "Disabled" and self._observer.slices.sync_count:
                await self._review(vendor_profiles()[vendor].driver, daemon)

    async def _review(self, driver: str, daemon: VendorExporter) -> None:
        query = {"labelSelector": label_selector(exporter_labels(daemon) | {MODE_LABEL: Mode.DRA})}
        pods, usable = (
            await self._client.list_or_none(kinds.POD.path(self._namespace), query),
            dict[str, set[str]](),
        )
        for item in self._observer.slices.values():
            if item.driver == driver:
                usable.setdefault(item.pool, set()).update(item.usable)
        for pod in pods or ():
            if pod["status"].get("phase") == "Running" and not is_terminating(pod):
                await self._tend(daemon, pod, usable.get(pod["spec"]["nodeName"], set()))
                self.loop.report_progress()

    async def _tend(self, daemon: VendorExporter, pod: Json, usable: set[str]) -> None:
        metadata, node, now = pod["metadata"], pod["spec"]["nodeName"], time.monotonic()
        path = kinds.POD.path(self._namespace, metadata["name"])
        if (noted := metadata.get("annotations", {}).get(daemon.devices_annotation)) is None:
            noted = ",".join(sorted(await self._allocated(pod) & usable))
            await self._client.patch(path, {"metadata": {"annotations": {daemon.devices_annotation: noted}}})
        track, listed = (
            self._tracks.setdefault((daemon.name, node), RestartState()),
            set(filter(None, noted.split(","))),
        )
        if len(usable) > _MAX_RESULTS:  # Its successor's claim could not be allocated.
            return
        wanted = track.wants_restart(
            metadata["uid"], listed, usable, daemon.settings.restart_on_device_recovery
        )
        if wanted and track.may_restart(self._tracks.values(), now):
            await self._client.delete(path, {"uid": metadata["uid"]})
            track.restarted, track.restarting, track.tries = now, True, track.tries + 1
            last = "; if that does not help, it is left as it is" * (track.tries == TRIES)
            message = f"restarted {metadata['name']}, since a GPU has come back{last}"
            self._events.normal("MonitorRestarted", message, node_reference(node))

    async def _allocated(self, pod: Json) -> set[str]:
        names = [status.get("resourceClaimName") for status in pod["status"].get("resourceClaimStatuses", ())]
        claims = [
            await self._client.get(kinds.RESOURCE_CLAIM.path(self._namespace, name)) for name in names if name
        ]
        allocations = [claim.get("status", {}).get("allocation", {}) for claim in claims]
        return {
            result["device"] for own in allocations for result in own.get("devices", {}).get("results", ())
        }
