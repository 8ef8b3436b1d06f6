"""The device plugin gRPC service for one extended resource, and its socket."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import grpc

from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet import deviceplugin_pb2 as messages
from gpuyard.api.kubelet import deviceplugin_pb2_grpc as services
from gpuyard.kubeletplugin.deviceplugin.preferred_allocation import preferred_gpus
from gpuyard.kubeletplugin.deviceplugin.resources import PluginDevice, PluginDevices
from gpuyard.kubeletplugin.kubelet.device_plugin_folder import KUBELET_SOCKET
from gpuyard.kubeletplugin.kubelet.sockets import dial, is_abandoned, listen
from gpuyard.vendors.hardware.host import list_names

log = logging.getLogger(__name__)

CALL_SECONDS = 5

_OPTIONS = messages.DevicePluginOptions(get_preferred_allocation_available=True)
_Context = grpc.aio.ServicerContext[Any, Any]


def remove_abandoned_sockets(folder: Path) -> None:
    for name in list_names(folder):
        if re.fullmatch(r"gpuyard-[0-9a-f]+\.sock", name) and is_abandoned(folder / name):
            (folder / name).unlink(missing_ok=True)


class ResourceServer(services.DevicePluginServicer):
    """A server lasts for one registration with the kubelet."""

    def __init__(
        self,
        folder: Path,
        resource: str,
        allocate: Callable[[str, Sequence[str]], Awaitable[list[str]]],
        on_disconnect: Callable[[], None],
    ) -> None:
        """`allocate` takes the resource's name and device IDs, and returns their CDI names."""
        self._socket = folder / f"gpuyard-{secrets.token_hex(3)}.sock"
        self._resource = resource
        self._allocate = allocate
        self._on_disconnect = on_disconnect
        self._server = grpc.aio.server()
        self._devices: PluginDevices = {}
        self._changed = asyncio.Event()
        self._ended = False
        self.advertising_since: float | None = None
        """Since when the resource has had an allocatable device, on the monotonic clock."""

    @property
    def connected(self) -> bool:
        """A missing socket means that the kubelet has restarted, since it then deletes all that it finds."""
        return not self._ended and self._socket.exists()

    def set_devices(self, devices: PluginDevices) -> None:
        if devices and devices is self._devices:
            return
        self._devices = devices
        if not any(device.allocatable for device in devices.values()):
            self.advertising_since = None
        elif not self.advertising_since:
            self.advertising_since = time.monotonic()
        self._changed.set()
        self._changed = asyncio.Event()

    async def register(self) -> None:
        services.add_DevicePluginServicer_to_server(self, self._server)
        listen(self._server, self._socket)
        await self._server.start()
        kubelet = self._socket.with_name(KUBELET_SOCKET)
        request = messages.RegisterRequest(
            version="v1beta1", endpoint=self._socket.name, resource_name=self._resource, options=_OPTIONS
        )
        try:
            async with dial(kubelet) as channel:
                await services.RegistrationStub(channel).Register(request, timeout=CALL_SECONDS)
        except grpc.aio.AioRpcError as error:
            await self.close()
            is_silent = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
            reason = f"the kubelet does not answer on {kubelet}" if is_silent else error.details()
            raise GpuyardError(f"cannot register {self._resource}: {reason}") from None
        log.info("serving a device plugin", extra={"resource": self._resource, "socket": self._socket})

    async def close(self) -> None:
        """Tell the kubelet that no device is left, and let the calls in flight finish."""
        self._ended = True
        self.set_devices({})
        await self._server.stop(CALL_SECONDS)
        self._socket.unlink(missing_ok=True)

    async def GetDevicePluginOptions(
        self, request: messages.Empty, context: object
    ) -> messages.DevicePluginOptions:
        return _OPTIONS

    async def ListAndWatch(
        self, request: messages.Empty, context: object
    ) -> AsyncIterator[messages.ListAndWatchResponse]:
        sent = None
        try:
            while True:
                # These are read before the yield, so that a change during it is not missed.
                changed = self._changed
                is_last = self._ended
                listing = [_listed(id_, device) for id_, device in self._devices.items()]
                if listing != sent:
                    sent = listing
                    yield messages.ListAndWatchResponse(devices=listing)
                if is_last:
                    return
                await changed.wait()
        finally:
            self._ended = True
            self._on_disconnect()

    async def GetPreferredAllocation(
        self, request: messages.PreferredAllocationRequest, context: object
    ) -> messages.PreferredAllocationResponse:
        gpus = {id_: device.gpus[0] for id_, device in self._devices.items()}
        warned = {gpu.parent or gpu.address for id_, gpu in gpus.items() if self._devices[id_].has_warnings}
        packs = any(device.shared_by and device.shared_by.packs for device in self._devices.values())
        response = messages.PreferredAllocationResponse()
        for container in request.container_requests:
            available = set(container.available_deviceIDs)
            free = [gpu for id_, gpu in gpus.items() if id_ in available]
            required = [gpu for id_, gpu in gpus.items() if id_ in container.must_include_deviceIDs]
            best = preferred_gpus(free, required, container.allocation_size, warned, packs=packs)
            response.container_responses.add(deviceIDs=[id_ for id_, gpu in gpus.items() if gpu in best])
        return response

    async def Allocate(
        self, request: messages.AllocateRequest, context: _Context
    ) -> messages.AllocateResponse:
        response = messages.AllocateResponse()
        for container in request.container_requests:
            ids = list(container.devices_ids)
            extra = {"resource": self._resource, "devices": ids}
            try:
                names = await self._allocate(self._resource, ids)
            except (GpuyardError, OSError) as error:
                log.warning("cannot allocate: %s", error, extra=extra)
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            log.info("allocated", extra=extra)
            response.container_responses.add(cdi_devices=[messages.CDIDevice(name=name) for name in names])
        return response


def _listed(id_: str, device: PluginDevice) -> messages.Device:
    listed = messages.Device(ID=id_, health="Healthy" if device.allocatable else "Unhealthy")
    numa_node = None if device.is_monitoring else device.gpus[0].pci.numa_node
    if numa_node is not None:
        listed.topology.nodes.add(ID=numa_node)
    return listed
