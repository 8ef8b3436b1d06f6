"""Asks a runtime for the settings that it really runs with, whichever files they came from."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet.cri_pb2 import StatusRequest
from gpuyard.api.kubelet.cri_pb2_grpc import RuntimeServiceStub
from gpuyard.kubeletplugin.kubelet.sockets import dial

_CALL_SECONDS = 5


async def running_config(socket: Path) -> dict[str, Any]:
    """Empty if it answers, and does not tell."""
    try:
        async with dial(socket) as channel:
            answer = await RuntimeServiceStub(channel).Status(
                StatusRequest(verbose=True), timeout=_CALL_SECONDS
            )
    except grpc.aio.AioRpcError as error:
        raise GpuyardError(f"the runtime does not answer on {socket.name} ({error.code().name})") from None
    with suppress(ValueError, TypeError):
        return {**json.loads(answer.info.get("config", ""))}
    return {}
