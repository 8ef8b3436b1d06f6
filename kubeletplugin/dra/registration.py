"""Keeps one DRA driver name registered with the kubelet, unless another plugin serves that name."""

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
    """Each agent has its own pair of sockets, so that two agents can overlap during an update."""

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
        # The service socket goes last, because it is what identifies the registration socket as ours.
        self.registration.unlink(missing_ok=True)
        self.service.unlink(missing_ok=True)


class Registration(RegistrationServicer):
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        events: EventRecorder,
        profile: VendorProfile,
        service: DRAPluginServicer,
        pod_resources: PodResources,
    ) -> None:
        self._store = store
        self._events = events
        self._vendor = profile.vendor
        self._driver = profile.driver
        self._service = service
        self._health = kubelet_stream.HealthStream(store, profile)
        self._pod_resources = pod_resources
        self._sockets = Sockets(settings.kubelet_root, profile.driver, secrets.token_hex(3))
        self._competitors = CompetingPlugins(profile.driver)
        self._competitor: Path | None = None
        self._server: grpc.aio.Server | None = None
        self._registration_problem: str | None = None
        self._kubelet_answered = asyncio.Event()
        self._closed = False
        self.loop = ControlLoop(f"{profile.driver} registration", self._reconcile, settings.recheck_interval)
        for path in (self._sockets.service, self._sockets.registration):
            address(path)  # A kubelet root that is too long for a socket stops the agent here, at its start.
        store.subscribe(self.loop.trigger, self._should_serve)

    def problem(self) -> str | None:
        """Return why the kubelet would not call us. That matters only in `dra` mode.

        In any other mode the cluster may have DRA turned off, and its kubelets then register no driver.
        """
        if self._store.state.mode_of(self._vendor) is not Mode.DRA:
            return None
        return self._competitor_problem() if self._competitor else self._registration_problem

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
        self._kubelet_answered.set()
        if request.plugin_registered:
            self._registration_problem = None
            log.info("registered with the kubelet", extra={"driver": self._driver})
        else:
            self._registration_problem = f"the kubelet refused to register {self._driver}: {request.error}"
            log.error("%s", self._registration_problem)
        return messages.RegistrationStatusResponse()

    async def close(self) -> None:
        self._closed = True
        await self._stop()

    def _competitor_problem(self) -> str:
        return f"another plugin serves {self._driver}, on {self._competitor}; waiting for it to stop"

    def _should_serve(self, state: NodeState) -> bool:
        """The driver is served in `dp` mode too, for a claim that was allocated just before the change."""
        if any(claim.driver == self._driver for claim in state.claims):
            return True
        # Until the Node has been read, the presumed mode decides, so that a pod can end with no API server.
        return (state.mode_of(self._vendor) or state.presumed_mode) is not Mode.NONE

    async def _reconcile(self) -> None:
        other_agents = self._other_agents()
        ours = {sockets.registration for sockets in (self._sockets, *other_agents)}
        folder = self._sockets.registration.parent
        registered = [folder / name for name in list_names(folder)]
        had_competitor = self._competitor is not None
        self._competitor = await self._competitors.find_among(
            [path for path in registered if path not in ours]
        )
        if self._competitor:
            self._update_state(uncontested=False, served=False)
            await self._stop()
            if not had_competitor and self._should_serve(self._store.state):
                self._events.warning("DriverNameInUse", self._competitor_problem())
            return
        if had_competitor:  # It may have prepared a claim just before it stopped.
            await self._pod_resources.loop.run_and_wait()
        # A claim whose prepare failed is not in our checkpoint, but its pod still needs an unprepare to end.
        was_serving = self._server or other_agents
        if not (self._should_serve(self._store.state) or (was_serving and self._kubelet_has_claims())):
            await self._stop()
        elif not (self._server and self._sockets.service.exists() and self._sockets.registration.exists()):
            await self._stop()
            await self._serve()
            await self._wait_for_kubelet()
        self._update_state(uncontested=True, served=bool(self._server))

    def _kubelet_has_claims(self) -> bool:
        with suppress(FileNotFoundError):
            return self._driver.encode() in (self._sockets.kubelet_root / KUBELET_CHECKPOINT).read_bytes()
        return False

    def _update_state(self, *, uncontested: bool, served: bool) -> None:
        def updated(drivers: frozenset[str], *, include: bool) -> frozenset[str]:
            return drivers | {self._driver} if include else drivers - {self._driver}

        state = self._store.state
        self._store.update(
            uncontested_drivers=updated(state.uncontested_drivers, include=uncontested),
            served_drivers=updated(state.served_drivers, include=served),
        )

    async def _wait_for_kubelet(self) -> None:
        """Delay the slices, since a pod that arrives before we are registered waits a minute for a retry."""
        if (self._sockets.kubelet_root / "pod-resources").exists():
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEAD_START_SECONDS):
                    await self._kubelet_answered.wait()

    def _other_agents(self) -> list[Sockets]:
        """Return the sockets of the other live agents, and remove those of agents that were killed."""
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
        # The sockets get new names, since the kubelet refuses an endpoint that it still has on record.
        self._sockets = Sockets(self._sockets.kubelet_root, self._driver, secrets.token_hex(3))
        self._registration_problem = (
            f"the kubelet has not registered {self._driver}; is it running, "
            f"and is {self._sockets.kubelet_root} its root folder?"
        )
        self._kubelet_answered.clear()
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

    async def _stop(self) -> None:
        """Deregister, and then let the calls in flight finish."""
        server = self._server
        self._server = None
        if server:
            self._sockets.unlink()
            self._health.end_streams()
            await server.stop(_GRACE_SECONDS)
