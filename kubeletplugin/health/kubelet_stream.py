"""Streams each DRA device's health to the kubelet, which shows it in the status of pods."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import grpc

from gpuyard.api.kubelet import health_pb2 as messages
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.vendors.profile import VendorProfile

# Later kubelets have the same messages in the package v1.
SERVICES = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")

# After 30 s without a message, the kubelet takes a device's health to be unknown.
_RESEND_SECONDS = 10
_MAX_MESSAGE_LENGTH = 1024


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """The kubelet hangs up when the agent deregisters. gRPC logs an error if the stream ends just then."""
    message = record.getMessage()
    return not (message.startswith("ExecuteBatchError") and "/NodeWatchResources" in message)


class HealthStream:
    def __init__(self, store: StateStore, profile: VendorProfile) -> None:
        self._store = store
        self._profile = profile
        self._changed = asyncio.Event()
        self._generation = 0
        """A stream runs for as long as this keeps the value that it had when the stream began."""
        store.subscribe(self._notify_streams, self._problems_by_device)

    def add_to(self, server: grpc.aio.Server) -> None:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        method = grpc.unary_stream_rpc_method_handler(
            self._watch,
            messages.NodeWatchResourcesRequest.FromString,
            messages.NodeWatchResourcesResponse.SerializeToString,
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(name, {"NodeWatchResources": method}) for name in SERVICES]
        )

    def end_streams(self) -> None:
        """End the open streams, because a gRPC server waits for them before it stops."""
        self._generation += 1
        self._notify_streams()

    def _notify_streams(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _watch(
        self, request: object, context: object
    ) -> AsyncIterator[messages.NodeWatchResourcesResponse]:
        generation = self._generation
        while generation == self._generation:
            changed = self._changed
            problems = self._problems_by_device(self._store.state)
            if problems is not None:
                devices = [self._device_health(name, problem) for name, problem in problems.items()]
                yield messages.NodeWatchResourcesResponse(devices=devices)
            with suppress(TimeoutError):
                async with asyncio.timeout(_RESEND_SECONDS):
                    await changed.wait()

    def _problems_by_device(self, state: NodeState) -> dict[str, str] | None:
        """Return what is wrong with each GPU, and with each partition or share that a prepared claim has.

        A healthy device has an empty string. The result is None until the GPUs have been scanned.
        """
        gpus = state.gpus.get(self._profile.vendor)
        if gpus is None:
            return None
        gpus_by_name = {self._profile.device_name(gpu): gpu for gpu in gpus}
        prepared = [device.name for claim in state.claims for device in claim.devices]
        problems = {}
        for name in (*gpus_by_name, *prepared):
            gpu = gpus_by_name.get(gpu_name_of(name))
            if gpu:
                problems[name] = "; ".join(state.health_problems(gpu, name).values())
        return problems

    def _device_health(self, name: str, problem: str) -> messages.DeviceHealth:
        return messages.DeviceHealth(
            device=messages.DeviceIdentifier(pool_name=self._store.name, device_name=name),
            health=messages.UNHEALTHY if problem else messages.HEALTHY,
            last_updated_time=int(time.time()),
            message=problem[:_MAX_MESSAGE_LENGTH],
        )
