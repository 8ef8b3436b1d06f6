"""Watches the selected pods, and decides when each one's GPUs are read."""

import asyncio
import logging
import random
import time
from dataclasses import dataclass

from gpuyard.api.errors import GpuyardError
from gpuyard.inventory.export_metrics import ExportMetrics
from gpuyard.inventory.gpuid.rate_limit import RateLimiter
from gpuyard.inventory.gpuid.serial_reader import SerialReader
from gpuyard.inventory.gpuid.settings import GpuidSettings
from gpuyard.inventory.sinks.sink import Sink
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop, backoff_delays
from gpuyard.kube.informer import Informer
from gpuyard.kube.kinds import POD
from gpuyard.kube.objects import Pod
from gpuyard.kube.store import Store

log = logging.getLogger(__name__)

_MIN_SECONDS_BETWEEN_READS = 30 * 60
_MAX_JITTER_SECONDS = 0.2
_MAX_RETRY_SECONDS = 60
# A rollout changes hundreds of pods, and one reconcile serves for many changes.
_DEBOUNCE_SECONDS = 0.2


@dataclass(frozen=True)
class _PodView:
    uid: str
    name: str
    node: str
    resource_version: str
    is_ready: bool


@dataclass
class _ReadState:
    """How far the collector has got with one pod."""

    resource_version: str = ""
    task: asyncio.Task[None] | None = None
    finished_at: float = float("-inf")

    @property
    def may_start(self) -> bool:
        is_running = self.task is not None and not self.task.done()
        return not is_running and time.monotonic() - self.finished_at > _MIN_SECONDS_BETWEEN_READS


class SerialCollector:
    """A pod is read once it is ready. After half an hour, a change to it or a resync has it read again."""

    def __init__(self, settings: GpuidSettings, client: Client, sink: Sink) -> None:
        self.metrics = ExportMetrics()
        self._settings = settings
        self._reader = SerialReader(settings, client, RateLimiter(settings.qps, settings.burst), sink)
        self._workers = asyncio.Semaphore(settings.workers)
        self._read_states: dict[str, _ReadState] = {}
        """By pod UID."""
        self._pods = Store[Pod, _PodView](_pod_view)
        self._informer = Informer(
            "pod watch", client, POD, self._pods, namespace=settings.namespace, labels=settings.selector
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            loop = ControlLoop("pods", lambda: self._reconcile(group), self._settings.resync or None)
            self._pods.on_change(lambda: loop.trigger_after(_DEBOUNCE_SECONDS))
            group.create_task(loop.run())
            group.create_task(self._informer.loop.run())

    async def _reconcile(self, group: asyncio.TaskGroup) -> None:
        pods = {pod.uid: pod for pod in self._pods.values()}
        for uid, state in list(self._read_states.items()):
            if uid in self._reader.unsent:
                continue  # The serials have been read, and are still exported after their pod has gone.
            if state.task and not (uid in pods and pods[uid].is_ready):
                state.task.cancel()
            if uid not in pods:
                del self._read_states[uid]
        for pod in pods.values():
            state = self._read_states.setdefault(pod.uid, _ReadState())
            has_changed = pod.resource_version != state.resource_version
            state.resource_version = pod.resource_version
            if (has_changed or self._settings.resync) and pod.is_ready and state.may_start:
                state.task = group.create_task(self._read_with_retries(pod, state))
        names = {pod.name for pod in pods.values()}
        self.metrics.retain(lambda _node, name: name in names)

    async def _read_with_retries(self, pod: _PodView, state: _ReadState) -> None:
        for delay in backoff_delays(_MAX_RETRY_SECONDS):
            await asyncio.sleep(random.uniform(0, _MAX_JITTER_SECONDS))
            try:
                async with self._workers:
                    if await self._reader.read(pod.uid, pod.name, pod.node):
                        self.metrics.count(pod.node, pod.name, success=True)
                state.finished_at = time.monotonic()
                return
            except GpuyardError as error:
                self.metrics.count(pod.node, pod.name, success=False)
                log.error(
                    "failed to process pod", extra={"node": pod.node, "pod": pod.name, "err": str(error)}
                )
            await asyncio.sleep(delay)


def _pod_view(pod: Pod) -> _PodView:
    metadata = pod["metadata"]
    status = pod.get("status", {})
    ready = {container["name"] for container in status.get("containerStatuses", ()) if container.get("ready")}
    all_ready = all(container["name"] in ready for container in pod["spec"]["containers"])
    return _PodView(
        uid=metadata["uid"],
        name=metadata["name"],
        node=pod["spec"].get("nodeName", ""),
        resource_version=metadata["resourceVersion"],
        is_ready=status.get("phase") == "Running" and all_ready,
    )
