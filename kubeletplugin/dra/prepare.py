"""Prepares and unprepares claims, and keeps the CDI specs of the prepared ones correct."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet.dra_pb2 import Claim, Device
from gpuyard.api.modes import Mode
from gpuyard.domain.container_edits import ContainerEdits
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin import resourceclaim
from gpuyard.kubeletplugin.allocatable.devices import externally_allocated_gpus, parent_name
from gpuyard.kubeletplugin.allocatable.variants import desired_layouts
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim
from gpuyard.kubeletplugin.cdi import specs
from gpuyard.kubeletplugin.checkpoint.prepared_claims import REFRESH_DELAY_SECONDS, PreparedClaims
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.deviceconfig import mps_pod
from gpuyard.kubeletplugin.deviceconfig.configurator import DeviceConfigurator
from gpuyard.kubeletplugin.deviceconfig.request import DeviceRequest, device_request
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.dra.claim_files import ClaimFiles, ClaimRenderer
from gpuyard.kubeletplugin.dra.replica_limit import require_one_replica_per_container
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.vendors.profile import VendorProfile

# This is inside the kubelet's timeout of 45 s.
_UNDO_SECONDS = 30

_DriverEdits = Callable[[], ContainerEdits]
"""Returns the edits that all of a vendor's claims share. It computes them once for each batch."""


@dataclass(frozen=True)
class _ReadyClaim:
    """A claim whose devices are set up, and that has yet to be saved."""

    claim: PreparedClaim
    files: ClaimFiles
    devices: Sequence[Device]


class ClaimPreparer:
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        client: Client,
        claims: PreparedClaims,
        pod_resources: PodResources,
        configurator: DeviceConfigurator,
        hardware: Mapping[str, VendorHardware],
    ) -> None:
        """`hardware` is by driver name."""
        self._store = store
        self._client = client
        self._claims = claims
        self._pod_resources = pod_resources
        self._configurator = configurator
        self._hardware = hardware
        self._renderer = ClaimRenderer(settings)
        self.loop = ControlLoop(
            "prepared claims", self._restore, settings.recheck_interval, redact_errors=True
        )
        store.subscribe(self.loop.trigger, lambda state: state.is_leader)
        store.subscribe(
            lambda: self.loop.trigger_after(REFRESH_DELAY_SECONDS), lambda state: (state.gpus, state.claims)
        )

    async def prepare(self, driver: str, batch: Sequence[Claim]) -> dict[str, Sequence[Device] | str]:
        """Return each claim's devices, or why it has none, by the claim's UID."""
        hardware = self._hardware[driver]
        driver_edits = self._driver_edits(hardware)
        # The edits are computed while we wait for the API server. A lone claim gets no task of its own, so
        # that its request is sent before this callback runs.
        asyncio.get_running_loop().call_soon(_compute_ahead, driver_edits)
        setups = [self._set_up_or_error(hardware, claim, driver_edits) for claim in batch]
        outcomes = [await setups[0]] if len(batch) == 1 else await asyncio.gather(*setups)
        ready = [outcome for outcome in outcomes if isinstance(outcome, _ReadyClaim)]
        refused = await self._claims.prepare(
            [(item.claim, item.files.spec) for item in ready],
            {item.claim.key: item.files.metadata for item in ready},
        )
        await self._refresh_state_soon()
        answers: dict[str, Sequence[Device] | str] = {}
        for claim, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, _ReadyClaim):
                answers[claim.uid] = refused.get(outcome.claim.key, outcome.devices)
            else:
                answers[claim.uid] = outcome
        return answers

    async def unprepare(self, keys: Collection[ClaimKey]) -> None:
        """This needs neither the API server nor a GPU driver, since either may be gone."""
        dropped = await self._claims.unprepare(
            {(driver, uid) for driver, uid in keys if specs.is_valid_name(uid)}
        )
        for driver, hardware in self._hardware.items():
            devices = [device for claim in dropped if claim.driver == driver for device in claim.devices]
            mutated = {mutation.device for mutation in hardware.undo_log.all()} if devices else set()
            if any(device.name in mutated or device.mps is not None for device in devices):
                with suppress(GpuyardError, OSError, TimeoutError):  # DeviceCleanup retries, and reports.
                    async with asyncio.timeout(_UNDO_SECONDS):
                        await asyncio.shield(self._configurator.undo_unused(hardware))
        await self._refresh_state_soon()

    async def _refresh_state_soon(self) -> None:
        self.loop.trigger_after(REFRESH_DELAY_SECONDS)
        self._pod_resources.loop.trigger_after(REFRESH_DELAY_SECONDS)
        if self._store.state.mode is Mode.DP:  # The device plugin must stop advertising the GPU at once.
            with suppress(GpuyardError):  # The loop's next run reports the failure.
                await self._claims.refresh()

    async def _restore(self) -> None:
        """Rewrite the CDI specs that were deleted, or that a new driver or new minor numbers made wrong."""
        claims = await self._claims.refresh()
        if not self._store.state.is_leader:
            return
        device_node_owners: dict[str, str] = {}
        for hardware in self._hardware.values():
            device_node_owners |= hardware.device_node_owners()
        driver_edits = {driver: self._driver_edits(hardware) for driver, hardware in self._hardware.items()}
        rendered = [(claim, self._render_if_possible(claim, driver_edits)) for claim in claims]
        await self._claims.restore(
            [(claim, files.spec if files else None) for claim, files in rendered],
            device_node_owners,
            {claim.key: files.metadata for claim, files in rendered if files},
        )

    def _driver_edits(self, hardware: VendorHardware) -> _DriverEdits:
        return cache(partial(self._renderer.driver_edits, hardware))

    def _render_if_possible(
        self, claim: PreparedClaim, driver_edits: Mapping[str, _DriverEdits]
    ) -> ClaimFiles | None:
        if hardware := self._hardware.get(claim.driver):
            with suppress(GpuyardError):
                return self._render(hardware, claim, driver_edits[claim.driver])
        return None

    def _render(
        self, hardware: VendorHardware, claim: PreparedClaim, driver_edits: _DriverEdits
    ) -> ClaimFiles:
        gpus = list(map(hardware.usable_device, claim.devices))
        return self._renderer.render(hardware, claim, gpus, driver_edits)

    async def _set_up_or_error(
        self, hardware: VendorHardware, claim: Claim, driver_edits: _DriverEdits
    ) -> _ReadyClaim | Sequence[Device] | str:
        try:
            return await self._set_up(hardware, claim, driver_edits)
        except (GpuyardError, OSError) as error:
            return str(error)

    async def _set_up(
        self, hardware: VendorHardware, reference: Claim, driver_edits: _DriverEdits
    ) -> _ReadyClaim | Sequence[Device]:
        """Return only the devices if there is nothing to save in the checkpoint."""
        if not specs.is_valid_name(reference.uid):
            raise GpuyardError(f"{reference.uid!r:.80} is not a UID")
        profile = hardware.profile
        body = await resourceclaim.fetch(self._client, reference.namespace, reference.name)
        results = resourceclaim.allocation_results(body, reference.uid, profile.driver, self._store.name)
        if served_uid := mps_pod.served_claim(results):
            return [await self._set_up_mps_pod(hardware, results[0], served_uid, driver_edits)]
        await self._pod_resources.refresh_if_in_doubt()
        gpus = await hardware.find_devices([result.device for result in results])
        if body:
            require_one_replica_per_container(self._store.state, profile, body, results, gpus)
        requests = []
        devices = []
        for result, gpu in zip(results, gpus, strict=True):
            request = self._device_request(profile, reference, result, gpu)
            requests.append(request)
            devices.append(replace(request.device, request=result.full_request))
        claim = PreparedClaim(
            profile.driver,
            reference.uid,
            reference.namespace,
            reference.name,
            tuple(devices),
            pods=tuple(resourceclaim.reserved_pod_names(body, reference.uid)),
            pod_claim_name=resourceclaim.pod_claim_name(body),
        )
        gpus = await self._configurator.configure(hardware, claim, requests)
        if not gpus:
            return []
        answers = [
            self._answer(result, specs.device_id(claim.key, device))
            for result, device in zip(results, devices, strict=True)
        ]
        return _ReadyClaim(claim, self._renderer.render(hardware, claim, gpus, driver_edits), answers)

    async def _set_up_mps_pod(
        self,
        hardware: VendorHardware,
        result: resourceclaim.AllocationResult,
        served_uid: str,
        driver_edits: _DriverEdits,
    ) -> Device:
        """The served claim's own prepare waits for this pod, so that claim's CDI spec is written here."""
        daemons = hardware.backend.mps_daemons
        if not (daemons and specs.is_valid_name(served_uid)):
            raise GpuyardError(f"{result.device} is not a device of this node")
        await daemons.wait_for_orders(served_uid)
        key = hardware.profile.driver, served_uid
        served = next((claim for claim in await self._claims.refresh() if claim.key == key), None)
        if not served:
            raise GpuyardError(f"the claim with UID {served_uid}, which it is to serve, has ended")
        files = self._render(hardware, served, driver_edits)
        await self._claims.restore([(served, files.spec)], {}, {key: files.metadata})
        return self._answer(result, specs.mps_pod_id(key))

    def _answer(self, result: resourceclaim.AllocationResult, cdi_id: str) -> Device:
        return Device(
            request_names=[result.request],
            pool_name=self._store.name,
            device_name=result.device,
            cdi_device_ids=[cdi_id],
        )

    def _device_request(
        self, profile: VendorProfile, reference: Claim, result: resourceclaim.AllocationResult, gpu: Gpu
    ) -> DeviceRequest:
        if not result.admin:
            self._require_free(profile, reference, result.device, gpu)
        sharing = None
        if result.shared:
            desired = desired_layouts(self._store.state, profile).get(gpu.parent or gpu.address)
            sharing = desired.sharing if desired else None
        return device_request(profile, result, gpu, sharing)

    def _require_free(self, profile: VendorProfile, reference: Claim, name: str, gpu: Gpu) -> None:
        """Check for the conflicts that the checkpoint cannot see, since it compares only our device names."""
        state = self._store.state
        for taken, allocation in externally_allocated_gpus(state, profile):
            is_same_claim = allocation.claim == (reference.namespace, reference.name)
            if taken.address in (gpu.address, gpu.parent) and not is_same_claim:
                raise GpuyardError(f"{name} is still held by a pod that another plugin prepared")
        if gpu.parent:
            prepared_gpus = {gpu_name_of(device) for claim in state.claims for device in claim.occupied}
            if parent_name(state, profile, gpu) in prepared_gpus:
                raise GpuyardError(f"the GPU of {name} is still held by another claim")


def _compute_ahead(driver_edits: _DriverEdits) -> None:
    with suppress(GpuyardError, OSError):  # A claim that needs the edits gets the error when it asks again.
        driver_edits()
