"""Keeps one vendor's extended resources registered with the kubelet, and allocates their GPUs."""

import asyncio
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.checkpoint.prepared_claims import PreparedClaims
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
from gpuyard.kubeletplugin.kubelet.device_plugin_folder import device_plugin_dir
from gpuyard.kubeletplugin.kubelet.sockets import is_abandoned
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.metrics import CallMetrics
from gpuyard.vendors.hardware.host import list_names
from gpuyard.vendors.stack_components import Role

# The kubelet updates its Node within 10 s, so a resource that is missing for this long has been dropped.
_DROPPED_AFTER_SECONDS = 30


class DevicePlugin:
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        hardware: VendorHardware,
        claims: PreparedClaims,
        calls: CallMetrics,
    ) -> None:
        self._calls = calls
        self._settings = settings
        self._folder = device_plugin_dir(settings)
        self._store = store
        self._hardware = hardware
        self._profile = hardware.profile
        self._claims = claims
        self._recent_allocations = RecentAllocations(settings.state_dir)
        self._cdi_spec = PluginCdiSpec(settings, hardware)
        self._servers: dict[str, ResourceServer] = {}
        self._closed = False
        name = f"{self._profile.vendor} device plugin"
        self.loop = ControlLoop(name, self._reconcile, settings.recheck_interval, longest_wait=CALL_SECONDS)
        store.subscribe(self.loop.trigger)

    async def close(self) -> None:
        """Stop serving, and remove the CDI spec unless a pod may use it: a restarting container reads it.

        An agent cannot tell an update from an uninstall. After an update, the next one rewrites the spec.
        """
        self._closed = True
        await self._serve({})
        if self._store.state.is_leader and not self._may_be_in_use():
            self._cdi_spec.remove()

    async def _reconcile(self) -> None:
        if not self._store.state.is_leader:
            return
        self._folder = device_plugin_dir(self._settings)
        remove_abandoned_sockets(self._folder)
        if self._store.state.mode_of(self._profile.vendor) is Mode.DP:
            await self._claims.refresh()  # Another agent may have prepared a claim.
        if not self._closed:
            try:
                self._reconcile_cdi_spec()
            finally:
                await self._serve(advertised_resources(self._store.state, self._profile))

    def _resources_in_use(self) -> set[str]:
        """Return the resources that pods still have from us, whatever the mode is by now.

        To restart such a container, the kubelet needs the resource registered and the runtime its spec.
        """
        state = self._store.state
        if not (state.external_allocations and self._recent_allocations.names(self._profile.driver)):
            return set()
        allocated = {allocation.resource for allocation in state.external_allocations}
        # A change of the node's config may have renamed the resource since the pod got it.
        served = set(filter(self._profile.upstream.is_served_resource, allocated))
        return served | (allocated & all_resources(state, self._profile).keys())

    def _may_be_in_use(self) -> bool:
        """The kubelet's last list of pods may be missing, or older than the latest allocation."""
        driver = self._profile.driver
        marked = self._recent_allocations.names(driver)
        if self._store.state.external_allocations is None:
            return bool(marked)
        has_fresh = any(self._recent_allocations.is_fresh(driver, device) for device in marked)
        return has_fresh or bool(self._resources_in_use())

    def _reconcile_cdi_spec(self) -> None:
        state = self._store.state
        mode = state.mode_of(self._profile.vendor)
        if self._profile.vendor not in state.gpus:
            return
        if mode is Mode.DP or self._resources_in_use():
            self._cdi_spec.write(all_resources(state, self._profile))
        elif mode and state.external_allocations is not None:
            self._cdi_spec.remove()
            self._recent_allocations.remove_expired(self._profile.driver)

    async def _serve(self, advertised: Mapping[str, PluginDevices]) -> None:
        """Run a server for each advertised resource, and one with no devices for each that is only in use."""
        wanted: dict[str, PluginDevices] = {}
        if not self._closed:
            if not self._is_handed_back():
                wanted = {resource: {} for resource in self._resources_in_use()}
            wanted.update(advertised)
        competitor = self._competing_plugin() if wanted else None
        if competitor:
            wanted = {}
        ending = [
            self._servers.pop(resource)
            for resource, server in list(self._servers.items())
            if resource not in wanted
            or not server.connected
            or self._was_dropped_by_kubelet(resource, server)
        ]
        await asyncio.gather(*(server.close() for server in ending))
        if competitor and advertised:
            raise GpuyardError(f"another device plugin is on {competitor}; waiting for it to stop")
        for resource, devices in wanted.items():
            if resource in self._servers:
                self._servers[resource].set_devices(devices)
            elif not self._closed:
                server = ResourceServer(self._folder, resource, self._allocate_and_observe, self.loop.trigger)
                self._servers[resource] = server
                server.set_devices(devices)
                await server.register()

    def _is_handed_back(self) -> bool:
        """Return whether the vendor's operator is about to start its own plugin on this observed node.

        If we stopped serving a resource after that plugin had registered, the kubelet would drop its devices.
        """
        state = self._store.state
        return state.mode_of(self._profile.vendor) is Mode.NONE and any(
            component.role is Role.DEVICE_PLUGIN and component.is_switched_on(state.labels)
            for component in self._profile.upstream.stack_components
        )

    def _competing_plugin(self) -> Path | None:
        """Return the socket of the vendor's own device plugin, if that is running."""
        for name in list_names(self._folder):
            is_vendors = re.fullmatch(self._profile.upstream.plugin_socket_pattern, name)
            if is_vendors and not is_abandoned(self._folder / name):
                return self._folder / name
        return None

    def _was_dropped_by_kubelet(self, resource: str, server: ResourceServer) -> bool:
        """When any plugin for this resource stops, the kubelet silently drops our devices too."""
        if resource in self._store.state.allocatable_resources or not server.advertising_since:
            return False
        is_overdue = time.monotonic() - server.advertising_since > _DROPPED_AFTER_SECONDS
        return is_overdue and self._profile.upstream.is_served_resource(resource)

    async def _allocate_and_observe(self, resource: str, ids: Sequence[str]) -> list[str]:
        started_at = time.monotonic()
        errors = 1
        try:
            cdi_names = await self._allocate(resource, ids)
            errors = 0
            return cdi_names
        finally:
            seconds = time.monotonic() - started_at
            self._calls.observe(self._profile.driver, "allocate", seconds=seconds, errors=errors)

    async def _allocate(self, resource: str, ids: Sequence[str]) -> list[str]:
        # This scans again if a GPU was rebound. An ID may then mean another GPU, so we resolve them twice.
        await self._hardware.find_devices(self._occupied_names(self._require_allocatable(resource, ids)))
        devices = self._require_allocatable(resource, ids)
        # A monitoring resource occupies no GPU. It is marked under its own name, so that its CDI spec stays.
        marked = self._occupied_names(devices) or [devices[0].cdi_name]
        await self._claims.mark_allocated(self._profile.driver, marked)
        self._cdi_spec.write(all_resources(self._store.state, self._profile))
        # All replicas of one GPU have the same CDI name.
        return list(dict.fromkeys(map(self._cdi_spec.device_id, devices)))

    def _occupied_names(self, devices: Sequence[PluginDevice]) -> list[str]:
        return [self._profile.device_name(device.gpus[0]) for device in devices if not device.is_monitoring]

    def _require_allocatable(self, resource: str, ids: Sequence[str]) -> list[PluginDevice]:
        advertised = {} if self._closed else advertised_resources(self._store.state, self._profile)
        devices = advertised.get(resource, {})
        for id_ in ids or [""]:  # A request for no device is refused too.
            if id_ not in devices or not devices[id_].allocatable:
                raise GpuyardError(f"{id_!r:.80} of {resource} is not allocatable on this node")
        config = devices[ids[0]].shared_by
        if config and config.one_per_container and len(ids) > 1:
            raise GpuyardError(
                f"the container asks for {len(ids)} of {resource}, and the node's device plugin config "
                f"{config.name!r} allows 1, as it has failRequestsGreaterThanOne"
            )
        return [devices[id_] for id_ in ids]
