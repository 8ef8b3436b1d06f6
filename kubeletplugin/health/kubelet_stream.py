"""Tells the kubelet each device's health, which it shows in the status of pods."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

import grpc

from gpuyard.api.kubelet import health_pb2 as messages
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.vendors.profile import VendorProfile

# Later kubelets have the same messages in the package v1.
SERVICES = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")

# After 30 s without news, the kubelet takes a device's health for unknown.
_RESEND_SECONDS = 10
_MAX_MESSAGE = 1024


class HealthStream:
    def __init__(self, node: StateStore, dialect: VendorProfile) -> None:
        self._node = node
        self._dialect = dialect
        self._changed = asyncio.Event()
        self._ended = 0
        node.subscribe(self._announce, lambda state: (state.gpus, state.faults, state.claims))

    def add_to(self, server: grpc.aio.Server) -> None:
        method = grpc.unary_stream_rpc_method_handler(
            self._watch,
            messages.NodeWatchResourcesRequest.FromString,
            messages.NodeWatchResourcesResponse.SerializeToString,
        )
        handlers = [grpc.method_handlers_generic_handler(s, {"NodeWatchResources": method}) for s in SERVICES]
        server.add_generic_rpc_handlers(handlers)

    def end_streams(self) -> None:
        """The streams that are open, since a server waits for them before it stops."""
        self._ended += 1
        self._announce()

    def _announce(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def _watch(
        self, request: object, context: object
    ) -> AsyncIterator[messages.NodeWatchResourcesResponse]:
        ended = self._ended
        while ended == self._ended:
            changed = self._changed
            if (gpus := self._node.state.gpus.get(self._dialect.vendor)) is not None:
                yield messages.NodeWatchResourcesResponse(devices=self._devices(gpus))
            with suppress(TimeoutError):
                async with asyncio.timeout(_RESEND_SECONDS):
                    await changed.wait()

    def _devices(self, gpus: Sequence[Gpu]) -> list[messages.DeviceHealth]:
        """A partition or a share that a claim has is as well as its part of the card."""
        cards = {self._dialect.device_name(gpu): gpu for gpu in gpus}
        held = [device.name for hold in self._node.state.claims for device in hold.devices]
        return [
            self._device(name, cards[gpu_name_of(name)])
            for name in dict.fromkeys([*cards, *held])
            if gpu_name_of(name) in cards
        ]

    def _device(self, name: str, gpu: Gpu) -> messages.DeviceHealth:
        wrong = "; ".join(self._node.state.health_problems(gpu, name).values())
        return messages.DeviceHealth(
            device=messages.DeviceIdentifier(pool_name=self._node.name, device_name=name),
            health=messages.UNHEALTHY if wrong else messages.HEALTHY,
            last_updated_time=int(time.time()),
            message=wrong[:_MAX_MESSAGE],
        )
