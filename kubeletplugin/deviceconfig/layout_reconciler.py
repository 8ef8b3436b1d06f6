"""Gives each GPU the partitions that a GPUPartitionLayout, or the vendor's node label, asks for."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.names import base_name
from gpuyard.domain.partitions.planner import LayoutPhase, PartitionPlan
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import STRAGGLER_SECONDS
from gpuyard.kubeletplugin.checkpoint.prepared_claims import PreparedClaims
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.deviceconfig.configurator import DeviceConfigurator
from gpuyard.kubeletplugin.deviceconfig.mig_mode_reset import MigModeResetter
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**18

# The longest step is a reset, which may take ten of the driver's timeouts, and the scan that follows it.
_TIMEOUTS_FOR_A_STEP = 30


@dataclass
class _PendingChange:
    withdrawn_devices: set[str]
    """The devices that were already withdrawn when the wait began."""
    not_before: float


class LayoutReconciler:
    """A device is withdrawn for a while before it is destroyed, so that no pod is on its way to it."""

    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        events: EventRecorder,
        pod_resources: PodResources,
        claims: PreparedClaims,
        configurator: DeviceConfigurator,
        hardware: Collection[VendorHardware],
    ) -> None:
        self._mig_config_file = settings.mig_config_file
        self._retry_seconds = settings.recheck_interval
        self._store = store
        self._events = events
        self._pod_resources = pod_resources
        self._claims = claims
        self._configurator = configurator
        self._hardware = hardware
        self._pending: dict[str, _PendingChange] = {}
        self._resetters = [
            MigModeResetter(settings, store, events, pod_resources, claims, configurator, vendor_hardware)
            for vendor_hardware in hardware
        ]
        interval = settings.recheck_interval if self._mig_config_file else None
        longest_wait = settings.host.driver_timeout * _TIMEOUTS_FOR_A_STEP
        self.loop = ControlLoop("layouts", self._reconcile, interval, longest_wait)
        self._load_mig_config()
        store.subscribe(self.loop.trigger)

    def _load_mig_config(self) -> None:
        if self._mig_config_file:
            config = _read_mig_config(self._mig_config_file)
            if repr(config) != repr(self._store.state.mig_config):  # Exceptions compare by identity.
                self._store.update(mig_config=config)

    async def _reconcile(self) -> None:
        self._load_mig_config()
        state = self._store.state
        if not (state.is_leader and state.has_synced):
            return
        to_change = {
            address: hardware
            for hardware in self._hardware
            for address, plan in variants.partition_plans(state, hardware.profile).items()
            if plan.phase is LayoutPhase.PARTITIONING
        }
        self._pending = {address: change for address, change in self._pending.items() if address in to_change}
        failures = {
            address: why for address, why in state.partition_failures.items() if address in self._pending
        }
        self._store.update(partition_failures=failures)
        for address, hardware in to_change.items():
            if self._plan_if_due(hardware, address):
                await self._attempt(hardware, address)
                self.loop.report_progress()
        reset_failures: dict[str, str] = {}
        for resetter in self._resetters:
            await resetter.reconcile(self.loop)
            reset_failures |= resetter.failures
        self._store.update(reset_failures=reset_failures)

    def _plan_if_due(self, hardware: VendorHardware, address: str) -> PartitionPlan | None:
        """Return the GPU's plan once the devices that it removes have been withdrawn for long enough."""
        plan = self._plan(hardware, address)
        published = self._store.state.published.get(hardware.profile.vendor)
        # With MIG on demand, any placement may have been advertised, whether or not it exists.
        on_demand = self._store.state.config.mig_on_demand
        removed = self._removed_devices(hardware, address, plan, possible=on_demand) if plan else set()
        if not plan or published is None or any(base_name(entry.device) in removed for entry in published):
            self._pending.pop(address, None)
            return None
        pending = self._pending.get(address)
        if not (pending and pending.withdrawn_devices >= removed):
            delay = STRAGGLER_SECONDS if removed else 0
            pending = self._pending[address] = _PendingChange(removed, time.monotonic() + delay)
        remaining = pending.not_before - time.monotonic()
        if remaining > 0:
            self.loop.trigger_after(remaining)
            return None
        return plan

    async def _attempt(self, hardware: VendorHardware, address: str) -> None:
        try:
            await self._pod_resources.refresh()
            async with self._configurator.exclusive():
                # The kubelet's list and the checkpoint were just read, and may show a new pod on the GPU.
                plan = self._plan_if_due(hardware, address)
                if not plan:
                    return
                removed = self._removed_devices(hardware, address, plan, possible=False)
                async with self._claims.withheld(hardware.profile.driver, removed):
                    await hardware.repartition(address, plan.change)
        except GpuyardError as error:
            # A MIG mode that did not change at once may now wait for a reset, which is not a failure.
            await hardware.loop.run_and_wait()
            if self._plan(hardware, address):
                self._record_failure(address, str(error))
            return
        self._postpone(address)  # If the GPU does not show the change, it is not made again at once.
        self._events.normal("GPUPartitionsChanged", f"GPU {address}: {plan.change}")

    def _postpone(self, address: str) -> None:
        pending = self._pending.setdefault(address, _PendingChange(set(), 0))
        pending.not_before = time.monotonic() + self._retry_seconds

    def _record_failure(self, address: str, failure: str) -> None:
        self._postpone(address)
        self.loop.trigger_after(self._retry_seconds)
        failures = self._store.state.partition_failures
        if failure != failures.get(address):
            log.warning("cannot partition: %s", failure, extra={"gpu": address})
            self._store.update(partition_failures={**failures, address: failure})

    def _plan(self, hardware: VendorHardware, address: str) -> PartitionPlan | None:
        """Return the GPU's plan if it has a change to apply."""
        plan = variants.partition_plans(self._store.state, hardware.profile).get(address)
        return plan if plan and plan.phase is LayoutPhase.PARTITIONING else None

    def _removed_devices(
        self, hardware: VendorHardware, address: str, plan: PartitionPlan, *, possible: bool
    ) -> set[str]:
        """Name the devices that the plan removes. `possible` adds the placements that do not exist yet."""
        devices: list[Gpu] = []
        for gpu in self._store.state.gpus[hardware.profile.vendor]:
            if address in (gpu.address, gpu.parent):
                devices += variants.existing_devices(gpu)
                if possible:
                    devices += variants.possible_partitions(gpu)
        staying = {partition.key for partition in (*plan.keep, *plan.change.create)}

        def stays(device: Gpu) -> bool:
            partition = device.partition
            return partition is not None and partition.key in staying and not partition.slices_used

        return {hardware.profile.device_name(device) for device in devices if not stays(device)}


def _read_mig_config(path: Path) -> bytes | GpuyardError:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        return GpuyardError(f"cannot read the MIG configuration {path}: {error.strerror}")
    if len(data) > MAX_FILE_BYTES:
        return GpuyardError(f"the MIG configuration is larger than {MAX_FILE_BYTES // 1024} KiB")
    return data
