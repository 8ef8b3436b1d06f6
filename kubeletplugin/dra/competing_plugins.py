"""Finds other plugins on the node that serve one of our driver names."""

import asyncio
from contextlib import suppress
from pathlib import Path

import grpc

from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet.registration_pb2 import InfoRequest, PluginInfo
from gpuyard.api.kubelet.registration_pb2_grpc import RegistrationStub
from gpuyard.kubeletplugin.kubelet.sockets import dial, is_abandoned, socket_identity

_Socket = tuple[Path, object]


class CompetingPlugins:
    """Asks each plugin who it is, as the kubelet does: a socket's file name can be anything."""

    def __init__(self, driver: str) -> None:
        self._driver = driver
        self._answers: dict[_Socket, PluginInfo] = {}

    async def find_among(self, paths: list[Path]) -> Path | None:
        sockets = [(path, socket_identity(path)) for path in paths]
        self._answers = {socket: info for socket, info in self._answers.items() if socket in sockets}
        await asyncio.gather(*(self._ask(socket) for socket in sockets if socket not in self._answers))
        return next((s[0] for s in sockets if self._has_our_name(s) and not is_abandoned(s[0])), None)

    def _has_our_name(self, socket: _Socket) -> bool:
        if info := self._answers.get(socket):
            return info.type == "DRAPlugin" and info.name == self._driver
        # It is too busy to answer, so the convention for file names is all we have.
        return socket[0].name.startswith(self._driver)

    async def _ask(self, socket: _Socket) -> None:
        if not is_abandoned(socket[0]):
            with suppress(grpc.aio.AioRpcError, GpuyardError):
                async with dial(socket[0]) as channel:
                    self._answers[socket] = await RegistrationStub(channel).GetInfo(InfoRequest(), timeout=1)
