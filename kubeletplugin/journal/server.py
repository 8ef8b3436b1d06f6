"""Serves the journal, the GPUs' consumers and their live readings to the controller.

All three name pods, so a caller needs a token that may get `physicalgpus/journal`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.domain import journal
from gpuyard.domain.gpu import MIB
from gpuyard.domain.telemetry import Measure, gpu_utilization
from gpuyard.kube.client import Client
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.journal.recorder import JournalRecorder
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution, health_readings
from gpuyard.kubeletplugin.pods.tracker import PodTracker
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.authorizer import Authorizer, Denial, bearer_token, token_digest


class JournalServer:
    def __init__(
        self,
        store: StateStore,
        client: Client,
        recorder: JournalRecorder,
        pod_tracker: PodTracker,
        attribution: GpuAttribution,
        monitor: HealthMonitor,
        hardware: Collection[VendorHardware],
    ) -> None:
        self._store = store
        self._recorder = recorder
        self._pod_tracker = pod_tracker
        self._attribution = attribution
        self._monitor = monitor
        self._hardware = hardware
        self._authorizer = Authorizer(client, "journal", [journal.audience(store.name)])
        self._authorized_connections: dict[web.RequestHandler, bytes] = {}
        """For each connection, the digest of the token that was allowed on it."""

    def handlers(self) -> dict[str, Handler]:
        endpoints = {
            journal.PATH: self._journal,
            journal.CONSUMERS_PATH: self._consumers,
            journal.READINGS_PATH: self._readings,
        }
        return {path: partial(self._respond, endpoint) for path, endpoint in endpoints.items()}

    async def _respond(
        self, endpoint: Callable[[web.Request], Awaitable[Json]], request: web.Request
    ) -> web.Response:
        denial = await self._authorize(request)
        if denial:
            return web.Response(status=denial.status, text=denial.reason)
        try:
            return web.json_response(await endpoint(request))
        except (GpuyardError, OSError) as error:
            return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text=str(error))

    async def _authorize(self, request: web.Request) -> Denial | None:
        """As with a Kubernetes watch, a token that was allowed stays allowed on its connection."""
        self._authorized_connections = {
            connection: digest
            for connection, digest in self._authorized_connections.items()
            if connection.transport
        }
        token = bearer_token(request)
        if token and self._authorized_connections.get(request.protocol) == token_digest(token):
            return None
        denial = await self._authorizer.check(token, request.remote)
        if token and not denial:
            self._authorized_connections[request.protocol] = token_digest(token)
        return denial

    async def _journal(self, request: web.Request) -> Json:
        try:
            after = int(request.query.get("after", 0))
            wait = min(int(request.query.get("wait", 0)), journal.MAX_WAIT_SECONDS)
            controller_time = int(request.query.get("now", 0))
        except ValueError:
            raise web.HTTPBadRequest(text="after, wait and now must be whole numbers") from None
        return await self._recorder.read(request.query.get("id", ""), after, wait, controller_time or None)

    async def _consumers(self, request: web.Request) -> Json:
        """List the pods that use GPUs. With `?vendor=`, also list the processes that have its driver open."""
        processes = []
        for hardware in self._hardware:
            if hardware.profile.vendor == request.query.get("vendor"):
                names_by_pid = await asyncio.to_thread(hardware.processes_using_driver)
                processes += [f"{name} (PID {pid})" for pid, name in sorted(names_by_pid.items())]
        return await self._pod_tracker.consumers() | {"processes": processes}

    async def _readings(self, _: web.Request) -> Json:
        state = self._store.state
        in_use = self._attribution.gpus_in_use(state)
        readings = []
        for gpu in state.whole_gpus:
            sample = self._monitor.recent_sample(gpu.address)
            values = sample.values
            pods = {device.pod for device, used in in_use if gpu.address in (used.address, used.parent)}
            readings.append(
                {
                    "slot": gpu.address,
                    "model": gpu.product_name,
                    "memoryBytes": gpu.memory_mib and gpu.memory_mib * MIB,
                    "pods": sorted(pods),
                    "busy": gpu_utilization(gpu, sample),
                    "memoryUsedBytes": values.get(Measure.MEMORY_USED),
                    "celsius": values.get(Measure.CORE_TEMPERATURE),
                    "watts": values.get(Measure.POWER),
                    **health_readings(state, gpu, in_use),
                }
            )
        return {"gpus": readings}
