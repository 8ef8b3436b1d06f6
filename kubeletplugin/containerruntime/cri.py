"""Asks a container runtime, over the CRI, for the settings that it actually runs with."""

import json
from pathlib import Path
from typing import Any

import grpc

from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet.cri_pb2 import StatusRequest
from gpuyard.api.kubelet.cri_pb2_grpc import RuntimeServiceStub
from gpuyard.kubeletplugin.kubelet.sockets import dial

_TIMEOUT_SECONDS = 5


async def running_config(socket: Path) -> dict[str, Any]:
    """Return the runtime's configuration, which is empty if the runtime responds but does not reveal it."""
    try:
        async with dial(socket) as channel:
            status = await RuntimeServiceStub(channel).Status(
                StatusRequest(verbose=True), timeout=_TIMEOUT_SECONDS
            )
    except grpc.aio.AioRpcError as error:
        raise GpuyardError(f"the runtime does not answer on {socket.name} ({error.code().name})") from None
    try:
        config = json.loads(status.info.get("config", ""))
    except ValueError:
        return {}
    return config if isinstance(config, dict) else {}
