"""Prepares and unprepares claims, and keeps what is prepared true."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet.dra_pb2 import Claim, Device
from gpuyard.api.modes import Mode
from gpuyard.domain.container_edits import ContainerEdits
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import STARTING, ControlLoop
from gpuyard.kubeletplugin import resourceclaim
from gpuyard.kubeletplugin.allocatable.devices import externally_allocated_gpus, parent_name
from gpuyard.kubeletplugin.allocatable.variants import desired_layouts
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim
from gpuyard.kubeletplugin.cdi import specs
from gpuyard.kubeletplugin.checkpoint.claim_store import ClaimStore
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.deviceconfig import mps_pod
from gpuyard.kubeletplugin.deviceconfig.configurator import DeviceConfigurator
from gpuyard.kubeletplugin.deviceconfig.request import DeviceRequest, device_request
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.dra.claim_files import ClaimFiles, ClaimRenderer
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.vendors.profile import VendorProfile

T = TypeVar("T")

# The history should have even the shortest job. By then the kubelet lists it, and no pod is waiting for us.
_NEWS_SECONDS = 0.3
# Inside the kubelet's 45 s.
_TIDY_SECONDS = 30


@dataclass(frozen=True)
class _Plan:
    hold: PreparedClaim
    files: ClaimFiles
    devices: Sequence[Device]


class ClaimPreparer:
    def __init__(
        self,
        node: StateStore,
        client: Client,
        ledger: ClaimStore,
        pods: PodResources,
        hardware: Mapping[str, VendorHardware],
        settings: Settings,
    ) -> None:
        self._node = node
        self._client = client
        self._ledger = ledger
        self._pods = pods
        self._hardware = hardware
        self._renderer = ClaimRenderer(settings)
        self._reserved_for: dict[ClaimKey, tuple[str, ...]] = {}
        # One thread keeps calls in order, and finishes one that the kubelet has given up on.
        self._thread = ThreadPoolExecutor(1, "ledger")
        self.fitter = DeviceConfigurator(settings.state_dir, node, self.holds, self._reserve)
        self.loop = ControlLoop(
            "prepared claims", self._restore, settings.recheck_interval, redact_errors=True
        )
        node.subscribe(self.loop.trigger, lambda state: state.is_leader)
        node.subscribe(
            lambda: self.loop.trigger_after(_NEWS_SECONDS), lambda state: (state.gpus, state.claims)
        )

    async def prepare(self, driver: str, batch: Sequence[Claim]) -> dict[str, Sequence[Device] | str]:
        """For each claim's UID, its devices or why it has none."""
        hardware = self._hardware[driver]
        shared = cache(partial(self._renderer.driver_edits, hardware))
        # A lone claim gets no task of its own, so its GET is out first and this runs while we wait.
        asyncio.get_running_loop().call_soon(_warm, shared)
        planning = [self._plan_or_reason(hardware, claim, shared) for claim in batch]
        plans = [await planning[0]] if len(batch) == 1 else await asyncio.gather(*planning)
        ready = [plan for plan in plans if isinstance(plan, _Plan) and plan.devices]
        wanted = [(plan.hold, plan.files.spec) for plan in ready]
        metadata = {plan.hold.key: plan.files.metadata for plan in ready}
        try:
            refused = await self._in_order(self._ledger.prepare, wanted, metadata) if wanted else {}
        except GpuyardError as error:
            refused = {hold.key: str(error) for hold, _ in wanted}
        self._reserved_for |= {hold.key: hold.pods for hold, _ in wanted}
        await self._spread_the_news()
        return {
            claim.uid: refused.get(plan.hold.key, plan.devices) if isinstance(plan, _Plan) else plan
            for claim, plan in zip(batch, plans, strict=True)
        }

    async def unprepare(self, keys: Collection[ClaimKey]) -> None:
        """Needs neither the API server nor a driver: either may be gone."""
        dropped = await self._in_order(
            self._ledger.unprepare, {key for key in keys if specs.is_valid_name(key[1])}
        )
        for hardware in filter(None, map(self._hardware.get, {hold.driver for hold in dropped})):
            altered = {own.device for own in hardware.undo_log.all()}
            if any(d.name in altered or d.mps is not None for hold in dropped for d in hold.devices):
                with suppress(GpuyardError, OSError, TimeoutError):  # The janitor tries again, and tells.
                    async with asyncio.timeout(_TIDY_SECONDS):
                        await asyncio.shield(self.fitter.undo_unused(hardware))
        await self._spread_the_news()

    async def grant(self, driver: str, devices: Collection[str]) -> None:
        await self._in_order(self._ledger.mark_allocated, driver, devices)
        self._pods.loop.trigger_after(_NEWS_SECONDS)

    @asynccontextmanager
    async def withheld(self, driver: str, devices: Collection[str]) -> AsyncIterator[None]:
        """Meanwhile no agent prepares them. It raises if a claim has any."""

        async def renew() -> None:
            while True:  # A mark soon goes stale, so that a crash holds nothing up.
                await asyncio.sleep(1)
                with suppress(GpuyardError):
                    await self._in_order(self._ledger.mark_allocated, driver, devices)

        await self._in_order(self._ledger.mark_allocated, driver, devices)
        renewal = asyncio.create_task(renew())
        try:
            yield
        finally:
            renewal.cancel()
            await self._in_order(self._ledger.unmark_allocated, driver, devices)

    async def _reserve(self, hold: PreparedClaim) -> None:
        if refused := await self._in_order(self._ledger.prepare, [(hold, None)]):
            raise GpuyardError(refused[hold.key])
        await self.holds()

    async def holds(self) -> Collection[PreparedClaim]:
        """It also brings the node's state up to date."""
        found = await self._in_order(self._ledger.claims)
        self._reserved_for = {key: self._reserved_for.get(key, ()) for key in found}
        holds = tuple(replace(hold, pods=self._reserved_for[key]) for key, hold in found.items())
        self._node.update(claims=holds)
        return holds

    async def _restore(self) -> None:
        """Rewrite CDI files that were deleted, or that a new driver or new minors made wrong."""
        holds = await self.holds()
        if self._node.state.is_leader:
            owners = {
                node: name for h in self._hardware.values() for node, name in h.device_node_owners().items()
            }
            shared = {
                driver: cache(partial(self._renderer.driver_edits, h)) for driver, h in self._hardware.items()
            }
            rendered = [(hold, self._files(hold, shared)) for hold in holds]
            specs = [(hold, files.spec if files else None) for hold, files in rendered]
            metadata = {hold.key: files.metadata for hold, files in rendered if files}
            await self._in_order(self._ledger.restore, specs, owners, metadata)

    async def _spread_the_news(self) -> None:
        self.loop.trigger_after(_NEWS_SECONDS)
        self._pods.loop.trigger_after(_NEWS_SECONDS)
        if self._node.state.mode is Mode.DP:
            with suppress(GpuyardError):  # Its own next pass reports that.
                await self.holds()

    def _files(
        self, hold: PreparedClaim, shared: Mapping[str, Callable[[], ContainerEdits]]
    ) -> ClaimFiles | None:
        with suppress(GpuyardError):
            if hardware := self._hardware.get(hold.driver):
                gpus = list(map(hardware.usable_device, hold.devices))
                return self._renderer.render(hardware, hold, gpus, shared[hold.driver])
        return None

    async def _plan_or_reason(
        self, hardware: VendorHardware, claim: Claim, shared: Callable[[], ContainerEdits]
    ) -> _Plan | Sequence[Device] | str:
        try:
            return await self._plan(hardware, claim, shared)
        except (GpuyardError, OSError) as error:
            return str(error)

    async def _plan(
        self, hardware: VendorHardware, claim: Claim, shared: Callable[[], ContainerEdits]
    ) -> _Plan | Sequence[Device]:
        if not specs.is_valid_name(claim.uid):
            raise GpuyardError(f"{claim.uid!r:.80} is not a UID")
        driver, pool = hardware.profile.driver, self._node.name
        body = await resourceclaim.fetch(self._client, claim.namespace, claim.name)
        results = resourceclaim.allocation_results(body, claim.uid, driver, pool)
        if served := mps_pod.served_claim(results):
            return [await self._mps_pods_device(hardware, results[0], served, shared)]
        await self._pods.refresh_if_in_doubt()
        gpus = await hardware.find_devices([result.device for result in results])
        wishes = [self._admit(hardware.profile, claim, *pair) for pair in zip(results, gpus, strict=True)]
        held = tuple(replace(w.device, request=r.full_request) for w, r in zip(wishes, results, strict=True))
        pods, pod_claim_name = (
            tuple(resourceclaim.reserved_pod_names(body, claim.uid)),
            resourceclaim.pod_claim_name(body),
        )
        hold = PreparedClaim(
            driver, claim.uid, claim.namespace, claim.name, held, pods=pods, pod_claim_name=pod_claim_name
        )
        gpus = await self.fitter.configure(hardware, hold, wishes)
        devices = [
            Device(
                request_names=[result.request],
                pool_name=pool,
                device_name=result.device,
                cdi_device_ids=[specs.device_id(hold.key, device)],
            )
            for result, device in zip(results, hold.devices, strict=True)
        ]
        files = self._renderer.render(hardware, hold, gpus, shared) if gpus else ClaimFiles(b"", {})
        return _Plan(hold, files, devices)

    async def _mps_pods_device(
        self,
        hardware: VendorHardware,
        result: resourceclaim.AllocationResult,
        served: str,
        shared: Callable[[], ContainerEdits],
    ) -> Device:
        """The served claim's own prepare waits for this pod, so its spec has to be written here."""
        if not (specs.is_valid_name(served) and (multiplexer := mps_pod.multiplexer_of(hardware))):
            raise GpuyardError(f"{result.device} is not a device of this node")
        await multiplexer.wait_for_orders(served)
        key = hardware.profile.driver, served
        if not (hold := next((hold for hold in await self.holds() if hold.key == key), None)):
            raise GpuyardError(f"the claim with UID {served}, which it is to serve, has ended")
        files = self._renderer.render(hardware, hold, list(map(hardware.usable_device, hold.devices)), shared)
        await self._in_order(self._ledger.restore, [(hold, files.spec)], {}, {key: files.metadata})
        return Device(
            request_names=[result.request],
            pool_name=self._node.name,
            device_name=result.device,
            cdi_device_ids=[specs.mps_pod_id(key)],
        )

    def _admit(
        self, dialect: VendorProfile, claim: Claim, result: resourceclaim.AllocationResult, gpu: Gpu
    ) -> DeviceRequest:
        for taken, holder in () if result.admin else externally_allocated_gpus(self._node.state, dialect):
            if taken.address in (gpu.address, gpu.parent) and holder.claim != (claim.namespace, claim.name):
                raise GpuyardError(f"{result.device} is still held by a pod that another plugin prepared")
        if gpu.parent and not result.admin:
            state = self._node.state
            if parent_name(state, dialect, gpu) in {
                gpu_name_of(name) for hold in state.claims for name in hold.occupied
            }:
                raise GpuyardError(f"the card of {result.device} is still held by another claim")
        shape = (
            desired_layouts(self._node.state, dialect).get(gpu.parent or gpu.address)
            if result.shared
            else None
        )
        return device_request(dialect, result, gpu, shape.sharing if shape else None)

    async def _in_order(self, method: Callable[..., T], *arguments: Any) -> T:
        if self._pods.loop.problem == STARTING:  # A rebuild should know what the kubelet knows.
            await self._pods.loop.run_and_wait()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, method, *arguments)
        except OSError as error:
            raise GpuyardError(f"cannot update the checkpoint or the CDI files: {error}") from None


def _warm(shared: Callable[[], ContainerEdits]) -> None:
    with suppress(GpuyardError, OSError):  # The claim that needs them gets the error.
        shared()
