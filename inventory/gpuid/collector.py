"""Decides which pods are read, and when."""

import asyncio
import logging
import random
import time
from dataclasses import dataclass

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.inventory.export_metrics import ExportMetrics
from gpuyard.inventory.gpuid.rate_limit import RateLimiter
from gpuyard.inventory.gpuid.serial_reader import SerialReader
from gpuyard.inventory.gpuid.settings import GpuidSettings
from gpuyard.inventory.sinks.sink import Sink
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop, backoff_delays
from gpuyard.kube.kinds import POD
from gpuyard.kube.watch import Watch

log = logging.getLogger(__name__)

_REST_SECONDS = 30 * 60
_MAX_JITTER_SECONDS = 0.2
_LAST_RETRY_SECONDS = 60
# A rollout changes hundreds of pods, and one listing serves for many changes.
_GATHER_SECONDS = 0.2


@dataclass
class _Seen:
    version: str
    task: asyncio.Task[None] | None = None
    finished: float = float("-inf")


class SerialCollector:
    """A pod is read once it is ready. After half an hour, a change to it or a resync has it read again."""

    def __init__(self, settings: GpuidSettings, client: Client, sink: Sink) -> None:
        self.metrics = ExportMetrics()
        self._settings = settings
        self._client = client
        self._throttle = RateLimiter(settings.qps, settings.burst)
        self._reader = SerialReader(settings, client, self._throttle, sink)
        self._path, self._query = POD.path(settings.namespace), {"labelSelector": settings.selector}
        self._workers = asyncio.Semaphore(settings.workers)
        self._seen: dict[str, _Seen] = {}

    async def run(self) -> None:
        watch = Watch(self._client, self._path, self._query)

        async def follow() -> None:
            if await watch.advance():
                listing.trigger_after(_GATHER_SECONDS)

        try:
            async with asyncio.TaskGroup() as group:
                listing = ControlLoop("pods", lambda: self._review(group), self._settings.resync or None)
                group.create_task(listing.run())
                group.create_task(ControlLoop("pod watch", follow, 0).run())
        finally:
            await watch.close()

    async def _review(self, group: asyncio.TaskGroup) -> None:
        await self._throttle.wait()
        listed = await self._client.list_or_none(self._path, self._query) or ()
        pods = {pod["metadata"]["uid"]: pod for pod in listed}
        for uid, seen in self._seen.items():
            if seen.task and not (uid in pods and _qualifies(pods[uid])) and uid not in self._reader.unsent:
                seen.task.cancel()
        self._seen = {uid: s for uid, s in self._seen.items() if uid in pods or uid in self._reader.unsent}
        for uid, pod in pods.items():
            seen, version = self._seen.setdefault(uid, _Seen("")), pod["metadata"]["resourceVersion"]
            prompted, seen.version = version != seen.version or self._settings.resync, version
            idle = (not seen.task or seen.task.done()) and time.monotonic() - seen.finished > _REST_SECONDS
            if prompted and idle and _qualifies(pod):
                name, node = pod["metadata"]["name"], pod["spec"]["nodeName"]
                seen.task = group.create_task(self._until_done(seen, uid, name, node))
        names = {pod["metadata"]["name"] for pod in pods.values()}
        self.metrics.retain(lambda _, pod: pod in names)

    async def _until_done(self, seen: _Seen, uid: str, name: str, node: str) -> None:
        for pause in backoff_delays(_LAST_RETRY_SECONDS):
            await asyncio.sleep(random.uniform(0, _MAX_JITTER_SECONDS))
            try:
                async with self._workers:
                    if await self._reader.read(uid, name, node):
                        self.metrics.count(node, name, success=True)
                seen.finished = time.monotonic()
                return
            except GpuyardError as error:
                self.metrics.count(node, name, success=False)
                log.error("failed to process pod", extra={"node": node, "pod": name, "err": str(error)})
            await asyncio.sleep(pause)


def _qualifies(pod: Json) -> bool:
    status = pod.get("status", {})
    ready = {container["name"] for container in status.get("containerStatuses", ()) if container.get("ready")}
    return status.get("phase") == "Running" and all(c["name"] in ready for c in pod["spec"]["containers"])
