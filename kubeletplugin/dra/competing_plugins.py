"""Finds another plugin on the node that serves one of our driver names."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import grpc

from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet.registration_pb2 import InfoRequest, PluginInfo
from gpuyard.api.kubelet.registration_pb2_grpc import RegistrationStub
from gpuyard.kubeletplugin.kubelet.sockets import dial, is_abandoned, socket_identity


class _Socket(NamedTuple):
    path: Path
    identity: object


class CompetingPlugins:
    """Each plugin is asked for its name, as the kubelet does, since a socket's file name can be anything."""

    def __init__(self, driver: str) -> None:
        self._driver = driver
        self._answers: dict[_Socket, PluginInfo] = {}

    async def find_among(self, paths: list[Path]) -> Path | None:
        """Return the registration socket of a live plugin that has our driver name."""
        sockets = [_Socket(path, socket_identity(path)) for path in paths]
        self._answers = {socket: info for socket, info in self._answers.items() if socket in sockets}
        await asyncio.gather(*(self._ask(socket) for socket in sockets if socket not in self._answers))
        for socket in sockets:
            if self._has_our_name(socket) and not is_abandoned(socket.path):
                return socket.path
        return None

    def _has_our_name(self, socket: _Socket) -> bool:
        if info := self._answers.get(socket):
            return info.type == "DRAPlugin" and info.name == self._driver
        # The plugin is too busy to answer, so we rely on the convention for socket names.
        return socket.path.name.startswith(self._driver)

    async def _ask(self, socket: _Socket) -> None:
        if not is_abandoned(socket.path):
            with suppress(grpc.aio.AioRpcError, GpuyardError):
                async with dial(socket.path) as channel:
                    self._answers[socket] = await RegistrationStub(channel).GetInfo(InfoRequest(), timeout=1)
