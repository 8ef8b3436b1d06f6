"""Keeps one driver name registered with the kubelet, unless another plugin serves it."""

import asyncio
import logging
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet import registration_pb2 as messages
from gpuyard.api.kubelet.dra_pb2_grpc import DRAPluginServicer, add_DRAPluginServicer_to_server
from gpuyard.api.kubelet.registration_pb2_grpc import RegistrationServicer, add_RegistrationServicer_to_server
from gpuyard.kubeletplugin.chore import Chore
from gpuyard.kubeletplugin.events import Events
from gpuyard.kubeletplugin.podresources import PodResources
from gpuyard.kubeletplugin.rivals import Rivals
from gpuyard.kubeletplugin.settings import Settings
from gpuyard.kubeletplugin.sockets import address, is_abandoned
from gpuyard.kubeletplugin.state import Node
from gpuyard.vendors.host import list_names

log = logging.getLogger(__name__)

_GRACE_SECONDS = 10
# The kubelet looks for new plugins once a second, and takes 0.3 s to get from a new pod to its prepare.
_HEAD_START_SECONDS = 0.7


@dataclass(frozen=True)
class Sockets:
    """Each agent has a pair of its own, so that two can overlap during an update."""

    kubelet_root: Path
    driver: str
    instance: str

    @property
    def service(self) -> Path:
        return self.kubelet_root / "plugins" / self.driver / f"gpuyard-{self.instance}.sock"

    @property
    def registration(self) -> Path:
        return self.kubelet_root / "plugins_registry" / f"{self.driver}-{self.instance}-reg.sock"

    def unlink(self) -> None:
        # In this order, a registration socket of ours can always be told by the other one.
        self.registration.unlink(missing_ok=True)
        self.service.unlink(missing_ok=True)


class Registration(RegistrationServicer):
    def __init__(
        self,
        settings: Settings,
        node: Node,
        events: Events,
        driver: str,
        service: DRAPluginServicer,
        pods: PodResources,
    ) -> None:
        self._node = node
        self._events = events
        self._driver = driver
        self._service = service
        self._pods = pods
        self._sockets = Sockets(settings.kubelet_root, driver, secrets.token_hex(3))
        self._rivals = Rivals(driver)
        self._rival: Path | None = None
        self._server: grpc.aio.Server | None = None
        self._unregistered: str | None = None
        self._answered = asyncio.Event()
        self._closed = False
        self.chore = Chore(f"{driver} registration", self._keep, settings.rescan_interval)
        for path in (self._sockets.service, self._sockets.registration):
            address(path)

    def problem(self) -> str | None:
        """Why the kubelet would not call us."""
        if self._rival:
            return f"another plugin serves {self._driver}, on {self._rival}; waiting for it to stop"
        return self._unregistered

    async def GetInfo(self, request: messages.InfoRequest, context: object) -> messages.PluginInfo:
        return messages.PluginInfo(
            type="DRAPlugin",
            name=self._driver,
            endpoint=str(self._sockets.service),
            supported_versions=["v1.DRAPlugin"],
        )

    async def NotifyRegistrationStatus(
        self, request: messages.RegistrationStatus, context: object
    ) -> messages.RegistrationStatusResponse:
        self._answered.set()
        if request.plugin_registered:
            self._unregistered = None
            log.info("registered with the kubelet", extra={"driver": self._driver})
        else:
            self._unregistered = f"the kubelet refused to register {self._driver}: {request.error}"
            log.error("%s", self._unregistered)
        return messages.RegistrationStatusResponse()

    async def close(self) -> None:
        self._closed = True
        await self._stop()

    async def _stop(self) -> None:
        """Deregister, then let calls in flight finish."""
        server, self._server = self._server, None
        if server:
            self._sockets.unlink()
            await server.stop(_GRACE_SECONDS)

    async def _keep(self) -> None:
        folder, agents = self._sockets.registration.parent, self._other_agents()
        ours = {sockets.registration for sockets in (self._sockets, *agents)}
        rival = await self._rivals.among(
            [p for name in list_names(folder) if (p := folder / name) not in ours]
        )
        known, self._rival = self._rival, rival
        if rival:
            self._node.update(serving=self._node.state.serving - {self._driver})
            await self._stop()
            if not known:
                self._events.warn("DriverNameInUse", str(self.problem()))
            return
        if known:  # It may have prepared a claim just before it stopped.
            await self._pods.chore.fresh()
        if not (self._server and self._sockets.service.exists() and self._sockets.registration.exists()):
            await self._stop()
            await self._serve()
            await self._let_the_kubelet_notice()
        self._node.update(serving=self._node.state.serving | {self._driver})

    async def _let_the_kubelet_notice(self) -> None:
        """Before a slice draws a waiting pod: one that comes too early is retried only after a minute."""
        if (self._sockets.kubelet_root / "pod-resources").exists():
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEAD_START_SECONDS):
                    await self._answered.wait()

    def _other_agents(self) -> list[Sockets]:
        """Those that are alive. The sockets of one that was killed are removed."""
        alive = []
        for name in list_names(self._sockets.service.parent):
            match = re.fullmatch(r"gpuyard-([0-9a-f]+)\.sock", name)
            if match and match[1] != self._sockets.instance:
                sockets = Sockets(self._sockets.kubelet_root, self._driver, match[1])
                if is_abandoned(sockets.service):
                    sockets.unlink()
                else:
                    alive.append(sockets)
        return alive

    async def _serve(self) -> None:
        if self._closed:
            return
        # A new name, since the kubelet refuses an endpoint that it still has on record.
        self._sockets = Sockets(self._sockets.kubelet_root, self._driver, secrets.token_hex(3))
        self._unregistered = (
            f"the kubelet has not registered {self._driver}; is it running, "
            f"and is {self._sockets.kubelet_root} its root folder?"
        )
        self._answered.clear()
        server = grpc.aio.server()
        add_DRAPluginServicer_to_server(self._service, server)
        add_RegistrationServicer_to_server(self, server)
        for path in (self._sockets.service, self._sockets.registration):
            path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            try:
                server.add_insecure_port(address(path))
            except RuntimeError:
                self._sockets.unlink()
                raise GpuyardError(f"cannot make a socket in {path.parent}; is it writable?") from None
        self._server = server
        await server.start()
        log.info("serving DRA", extra={"driver": self._driver, "socket": self._sockets.service})
