"""Resets the idle GPUs whose layout waits for a reset, as a change of MIG mode does on an A100.

A GPU is reset only while no pod uses it and it is not advertised. The node is not cordoned, and its other
GPUs stay in service.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuyard.api.errors import GpuyardError
from gpuyard.api.maintenance import agent_maintenance_mode
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.planner import LayoutPhase, PartitionPlan
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import STRAGGLER_SECONDS
from gpuyard.kubeletplugin.checkpoint.prepared_claims import PreparedClaims
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.deviceconfig.configurator import DeviceConfigurator
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder

log = logging.getLogger(__name__)

# Each attempt closes the driver for all of the node's GPUs, so a failing reset is retried ever more rarely.
_LONGEST_RETRY_SECONDS = 600


@dataclass
class _PendingReset:
    layout: tuple[str, int]
    """The name and generation of the layout that needs the reset."""
    not_before: float
    retry_seconds: float
    failure: str | None = None


class MigModeResetter:
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        events: EventRecorder,
        pod_resources: PodResources,
        claims: PreparedClaims,
        configurator: DeviceConfigurator,
        hardware: VendorHardware,
    ) -> None:
        self._first_retry_seconds = settings.recheck_interval
        self._store = store
        self._events = events
        self._pod_resources = pod_resources
        self._claims = claims
        self._configurator = configurator
        self._hardware = hardware
        self._pending: dict[str, _PendingReset] = {}

    @property
    def failures(self) -> dict[str, str]:
        """Why the last reset failed, by PCI address."""
        return {address: reset.failure for address, reset in self._pending.items() if reset.failure}

    async def reconcile(self, loop: ControlLoop) -> None:
        """Reset the GPUs that are due, and trigger `loop` when the next ones will be."""
        plans = variants.partition_plans(self._store.state, self._hardware.profile)
        idle = self._idle_gpus(plans)
        self._update_pending(plans, idle)
        if not idle:
            return
        # GPUs that began to wait at about the same time wait for each other, so that one reset covers them.
        untried = [self._pending[address] for address in idle if not self._pending[address].failure]
        for reset in untried:
            reset.not_before = max(other.not_before for other in untried)
        due = [address for address in idle if self._pending[address].not_before <= time.monotonic()]
        # NVLink peers may have to be reset together, but one GPU that is in use must not hold up the rest.
        reset_together = len(due) > 1 and not await self._reset(due)
        if not reset_together:
            for address in due:
                loop.report_progress()
                if failure := await self._reset([address]):
                    self._record_failure(address, failure)
        next_due = min(self._pending[address].not_before for address in idle)
        loop.trigger_after(max(next_due - time.monotonic(), 0))

    def _idle_gpus(self, plans: Mapping[str, PartitionPlan]) -> list[str]:
        """Return the addresses of the GPUs that wait for a reset, and are neither in use nor advertised."""
        state = self._store.state
        vendor = self._hardware.profile.vendor
        published = state.published.get(vendor)
        if published is None or agent_maintenance_mode(state.labels, vendor):
            return []
        advertised = {device.gpu_address for device in published}
        return [
            address
            for address, plan in plans.items()
            if plan.phase is LayoutPhase.RESETTING and address not in advertised
        ]

    def _update_pending(self, plans: Mapping[str, PartitionPlan], idle: Sequence[str]) -> None:
        """Start the wait for each GPU that has become idle, or that has been given another layout."""
        # A GPU keeps its failure through a maintenance, and while it is unresponsive and so has no plan.
        moved_on = {address for address, plan in plans.items() if plan.phase is not LayoutPhase.RESETTING}
        self._pending = {
            address: reset
            for address, reset in self._pending.items()
            if address in idle or (reset.failure and address not in moved_on)
        }
        desired = variants.desired_layouts(self._store.state, self._hardware.profile) if idle else {}
        for address in idle:
            layout = desired[address].source, desired[address].generation
            if address not in self._pending or self._pending[address].layout != layout:
                # A pod that was scheduled just before the GPU was withdrawn may still be on its way.
                not_before = time.monotonic() + STRAGGLER_SECONDS
                self._pending[address] = _PendingReset(layout, not_before, self._first_retry_seconds)

    async def _reset(self, addresses: Sequence[str]) -> str | None:
        """Reset those of the GPUs that are still idle, and return why that failed, if it did."""
        try:
            gpus = await self._reset_if_idle(addresses)
        except GpuyardError as error:
            return str(error)
        failure = None
        for gpu in gpus:
            if gpu.problem and not gpu.responsive:
                failure = f"the GPU does not answer afterwards: {gpu.problem.message}"
            elif gpu.partitioning and gpu.partitioning.changing:
                failure = "the driver reported success, but the mode is as it was"
            else:
                self._events.normal("GPUPartitionsChanged", f"GPU {gpu.address}: reset to change its mode")
        return failure

    async def _reset_if_idle(self, addresses: Sequence[str]) -> list[Gpu]:
        profile = self._hardware.profile
        await self._pod_resources.refresh()
        async with self._configurator.exclusive():
            # The kubelet's list and the checkpoint were just read, and may show a new pod on one of the GPUs.
            state = self._store.state
            idle = set(self._idle_gpus(variants.partition_plans(state, profile))).intersection(addresses)
            gpus = [gpu for gpu in state.gpus[profile.vendor] if gpu.address in idle]
            if not gpus:
                return []
            async with self._claims.withheld(profile.driver, list(map(profile.device_name, gpus))):
                return await self._hardware.reset(gpus)

    def _record_failure(self, address: str, failure: str) -> None:
        reset = self._pending[address]
        if failure != reset.failure:
            log.warning("cannot reset: %s", failure, extra={"gpu": address})
        reset.failure = failure
        reset.not_before = time.monotonic() + reset.retry_seconds
        reset.retry_seconds = min(reset.retry_seconds * 2, _LONGEST_RETRY_SECONDS)
