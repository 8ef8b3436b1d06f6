"""Keeps one vendor's extended resources registered with the kubelet, and hands their GPUs out."""

import asyncio
import re
import time
from collections.abc import Mapping, Sequence

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.checkpoint.recent_allocations import RecentAllocations
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.deviceplugin.cdi_spec import PluginCdiSpec
from gpuyard.kubeletplugin.deviceplugin.resources import (
    PluginDevice,
    PluginDevices,
    advertised_resources,
    all_resources,
)
from gpuyard.kubeletplugin.deviceplugin.server import CALL_SECONDS, ResourceServer, remove_abandoned_sockets
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.dra.prepare import ClaimPreparer
from gpuyard.kubeletplugin.kubelet.device_plugin_folder import device_plugin_dir
from gpuyard.kubeletplugin.kubelet.sockets import is_abandoned
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.metrics import CallMetrics
from gpuyard.vendors.hardware.host import list_names

# The kubelet updates its Node within 10 s.
_UNHEARD_SECONDS = 30


class DevicePlugin:
    def __init__(
        self,
        settings: Settings,
        node: StateStore,
        hardware: VendorHardware,
        preparer: ClaimPreparer,
        calls: CallMetrics,
    ) -> None:
        self._calls = calls
        self._settings = settings
        self._folder = device_plugin_dir(settings)
        self._node = node
        self._hardware = hardware
        self._dialect = hardware.profile
        self._preparer = preparer
        self._grants = RecentAllocations(settings.state_dir)
        self._spec = PluginCdiSpec(settings, hardware)
        self._endpoints: dict[str, ResourceServer] = {}
        self._closed = False
        name = f"{self._dialect.vendor} device plugin"
        self.loop = ControlLoop(name, self._reconcile, settings.recheck_interval, longest_wait=CALL_SECONDS)
        node.subscribe(self.loop.trigger)

    async def close(self) -> None:
        """An agent cannot tell an update from an uninstall. Its successor, if any, writes the spec again.

        The spec stays while pods may use it, since a container that restarts reads it again.
        """
        self._closed = True
        await self._serve({})
        if self._node.state.is_leader and not self._may_be_in_use():
            self._spec.remove()

    async def _reconcile(self) -> None:
        if not self._node.state.is_leader:
            return
        self._folder = device_plugin_dir(self._settings)
        remove_abandoned_sockets(self._folder)
        if self._node.state.mode_of(self._dialect.vendor) is Mode.DP:
            await self._preparer.holds()  # Another agent may have prepared a claim.
        if not self._closed:
            try:
                self._reconcile_cdi_spec()
            finally:
                await self._serve(advertised_resources(self._node.state, self._dialect))

    def _in_use(self) -> set[str]:
        """The resources that pods still have from us, whatever the mode is by now.

        When such a container restarts, the kubelet wants the resource registered, and the runtime its spec.
        """
        state = self._node.state
        if not (state.external_allocations and self._grants.any(self._dialect.driver)):
            return set()
        return {hold.resource for hold in state.external_allocations} & all_resources(
            state, self._dialect
        ).keys()

    def _may_be_in_use(self) -> bool:
        """The kubelet's last list may be missing, or older than the latest allocation."""
        driver = self._dialect.driver
        granted = self._grants.names(driver)
        if self._node.state.external_allocations is None:
            return bool(granted)
        return bool(self._in_use()) or any(self._grants.is_fresh(driver, device) for device in granted)

    def _reconcile_cdi_spec(self) -> None:
        state = self._node.state
        mode = state.mode_of(self._dialect.vendor)
        if self._dialect.vendor not in state.gpus:
            return
        if mode is Mode.DP or self._in_use():
            self._spec.write(all_resources(state, self._dialect))
        elif mode and state.external_allocations is not None:
            self._spec.remove()
            self._grants.remove_expired(self._dialect.driver)

    async def _serve(self, offered: Mapping[str, PluginDevices]) -> None:
        wanted = {} if self._closed else {resource: {} for resource in self._in_use()} | dict(offered)
        if rival := self._competing_plugin() if wanted else None:
            wanted = {}
        ending = [
            self._endpoints.pop(resource)
            for resource, endpoint in list(self._endpoints.items())
            if resource not in wanted
            or not endpoint.connected
            or self._was_dropped_by_kubelet(resource, endpoint)
        ]
        await asyncio.gather(*(endpoint.close() for endpoint in ending))
        if rival and offered:
            raise GpuyardError(f"another device plugin is on {self._folder / rival}; waiting for it to stop")
        for resource, devices in wanted.items():
            if endpoint := self._endpoints.get(resource):
                endpoint.set_devices(devices)
            elif not self._closed:
                endpoint = ResourceServer(self._folder, resource, self._timed, self.loop.trigger)
                self._endpoints[resource] = endpoint
                endpoint.set_devices(devices)
                await endpoint.register()

    def _competing_plugin(self) -> str | None:
        names = [
            n
            for n in list_names(self._folder)
            if re.fullmatch(self._dialect.upstream.plugin_socket_pattern, n)
        ]
        return next((name for name in names if not is_abandoned(self._folder / name)), None)

    def _was_dropped_by_kubelet(self, resource: str, endpoint: ResourceServer) -> bool:
        """When any plugin with this resource name stops, the kubelet silently writes off ours too."""
        if (
            resource in self._node.state.allocatable_resources
            or resource not in self._dialect.upstream.gpu_resources
        ):
            return False
        return time.monotonic() - (endpoint.advertising_since or time.monotonic()) > _UNHEARD_SECONDS

    async def _timed(self, resource: str, ids: Sequence[str]) -> list[str]:
        began, names = time.monotonic(), None
        try:
            return (names := await self._allocate(resource, ids))
        finally:
            seconds = time.monotonic() - began
            self._calls.observe(self._dialect.driver, "allocate", seconds=seconds, errors=names is None)

    async def _allocate(self, resource: str, ids: Sequence[str]) -> list[str]:
        def slots(devices: Sequence[PluginDevice]) -> list[str]:
            return [self._dialect.device_name(d.gpus[0]) for d in devices if not d.is_monitoring]

        # This scans again if a GPU was rebound, after which an ID may mean another card.
        await self._hardware.find_devices(slots(self._require_allocatable(resource, ids)))
        devices = self._require_allocatable(resource, ids)
        await self._preparer.grant(self._dialect.driver, slots(devices) or [devices[0].cdi_name])
        self._spec.write(all_resources(self._node.state, self._dialect))
        return [self._spec.device_id(device) for device in devices]

    def _require_allocatable(self, resource: str, ids: Sequence[str]) -> list[PluginDevice]:
        devices = (
            {} if self._closed else advertised_resources(self._node.state, self._dialect).get(resource, {})
        )
        for id_ in ids or [""]:
            if id_ not in devices or not devices[id_].allocatable:
                raise GpuyardError(f"{id_!r:.80} of {resource} is not on offer on this node")
        return [devices[id_] for id_ in ids]
