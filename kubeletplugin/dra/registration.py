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
from gpuyard.api.modes import Mode
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.config import KUBELET_CHECKPOINT, Settings
from gpuyard.kubeletplugin.dra.competing_plugins import CompetingPlugins
from gpuyard.kubeletplugin.health import kubelet_stream
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.kubelet.sockets import address, is_abandoned, listen
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.runtime.events import EventRecorder
from gpuyard.vendors.hardware.host import list_names
from gpuyard.vendors.profile import VendorProfile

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
        node: StateStore,
        events: EventRecorder,
        dialect: VendorProfile,
        service: DRAPluginServicer,
        pods: PodResources,
    ) -> None:
        self._node = node
        self._events = events
        self._vendor = dialect.vendor
        self._driver = driver = dialect.driver
        self._service = service
        self._health = kubelet_stream.HealthStream(node, dialect)
        self._pods = pods
        self._sockets = Sockets(settings.kubelet_root, driver, secrets.token_hex(3))
        self._rivals = CompetingPlugins(driver)
        self._rival: Path | None = None
        self._server: grpc.aio.Server | None = None
        self._unregistered: str | None = None
        self._answered = asyncio.Event()
        self._closed = False
        self.loop = ControlLoop(f"{driver} registration", self._reconcile, settings.recheck_interval)
        for path in (self._sockets.service, self._sockets.registration):
            address(path)
        node.subscribe(self.loop.trigger, self._wanted)

    def problem(self) -> str | None:
        """Why the kubelet would not call us, where that matters. Without DRA it registers nobody."""
        if self._node.state.mode_of(self._vendor) is not Mode.DRA:
            return None
        if self._rival:
            return self._rival_problem()
        return self._unregistered

    def _rival_problem(self) -> str:
        return f"another plugin serves {self._driver}, on {self._rival}; waiting for it to stop"

    async def GetInfo(self, request: messages.InfoRequest, context: object) -> messages.PluginInfo:
        return messages.PluginInfo(
            type="DRAPlugin",
            name=self._driver,
            endpoint=str(self._sockets.service),
            supported_versions=["v1.DRAPlugin", *kubelet_stream.SERVICES],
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

    def _wanted(self, state: NodeState) -> bool:
        """In device plugin mode too, for a claim that was allocated just before the change."""
        mode = state.mode_of(self._vendor)
        if any(claim.driver == self._driver for claim in state.claims):
            return True
        if mode is None:  # A pod can end with no API server, but an observer must not get in the way.
            return state.config.mode is not Mode.NONE
        return mode is not Mode.NONE

    async def _stop(self) -> None:
        """Deregister, then let calls in flight finish."""
        server, self._server = self._server, None
        if server:
            self._sockets.unlink()
            self._health.end_streams()
            await server.stop(_GRACE_SECONDS)

    async def _reconcile(self) -> None:
        folder, agents = self._sockets.registration.parent, self._other_agents()
        ours = {sockets.registration for sockets in (self._sockets, *agents)}
        rival = await self._rivals.find_among(
            [p for name in list_names(folder) if (p := folder / name) not in ours]
        )
        known, self._rival = self._rival, rival
        if rival:
            self._update_state(uncontested=False, serving=False)
            await self._stop()
            if not known and self._wanted(self._node.state):
                self._events.warning("DriverNameInUse", self._rival_problem())
            return
        if known:  # It may have prepared a claim just before it stopped.
            await self._pods.loop.run_and_wait()
        # A claim whose prepare failed is in no checkpoint of ours, and its pod needs an unprepare too.
        if not (self._wanted(self._node.state) or ((self._server or agents) and self._kubelet_has_claims())):
            await self._stop()
        elif not (self._server and self._sockets.service.exists() and self._sockets.registration.exists()):
            await self._stop()
            await self._serve()
            await self._let_the_kubelet_notice()
        self._update_state(uncontested=True, serving=bool(self._server))

    def _kubelet_has_claims(self) -> bool:
        with suppress(FileNotFoundError):
            return self._driver.encode() in (self._sockets.kubelet_root / KUBELET_CHECKPOINT).read_bytes()
        return False

    def _update_state(self, *, uncontested: bool, serving: bool) -> None:
        def marked(drivers: frozenset[str], among: bool) -> frozenset[str]:
            return drivers | {self._driver} if among else drivers - {self._driver}

        state = self._node.state
        self._node.update(
            uncontested_drivers=marked(state.uncontested_drivers, uncontested),
            served_drivers=marked(state.served_drivers, serving),
        )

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
        self._health.add_to(server)
        try:
            for path in (self._sockets.service, self._sockets.registration):
                listen(server, path)
        except GpuyardError:
            self._sockets.unlink()
            raise
        self._server = server
        await server.start()
        log.info("serving DRA", extra={"driver": self._driver, "socket": self._sockets.service})
