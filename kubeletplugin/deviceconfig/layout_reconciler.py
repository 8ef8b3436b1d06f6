"""Gives each card the shape that a layout or the vendor's label asks of it."""

import logging
import time
from collections.abc import Collection
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.names import base_name
from gpuyard.domain.partitions.planner import LayoutPhase, PartitionPlan
from gpuyard.domain.text import decode
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import STRAGGLER_SECONDS
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.deviceconfig.mig_mode_reset import MigModeResetter
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.dra.prepare import ClaimPreparer
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**18

# The longest step is a reset, which may take ten of the driver's timeouts, and the scan that follows it.
_DRIVER_TIMEOUTS = 30


class LayoutReconciler:
    """What will go is first taken off offer, so that no pod is on its way to it."""

    def __init__(
        self,
        settings: Settings,
        node: StateStore,
        events: EventRecorder,
        pods: PodResources,
        preparer: ClaimPreparer,
        hardware: Collection[VendorHardware],
    ) -> None:
        self._file = settings.mig_config_file
        self._retry_seconds = settings.recheck_interval
        self._node = node
        self._events = events
        self._pods = pods
        self._preparer = preparer
        self._hardware = hardware
        self._not_before: dict[str, tuple[Collection[str], float]] = {}
        self._resetters = [MigModeResetter(settings, node, events, pods, preparer, each) for each in hardware]
        waits = settings.host.driver_timeout * _DRIVER_TIMEOUTS
        self.loop = ControlLoop(
            "layouts", self._reconcile, settings.recheck_interval if self._file else None, waits
        )
        self._read_file()
        node.subscribe(self.loop.trigger)

    def _read_file(self) -> None:
        if self._file and str(text := _read(self._file)) != str(self._node.state.mig_config):
            self._node.update(mig_config=text)

    async def _reconcile(self) -> None:
        self._read_file()
        state = self._node.state
        if not (state.is_leader and state.has_synced):
            return
        due = [
            (hardware, address)
            for hardware in self._hardware
            for address, plan in variants.partition_plans(state, hardware.profile).items()
            if plan.phase is LayoutPhase.PARTITIONING
        ]
        self._not_before = {
            address: self._not_before[address] for _, address in due if address in self._not_before
        }
        self._node.update(
            partition_failures={
                at: why for at, why in state.partition_failures.items() if at in self._not_before
            }
        )
        for hardware, address in due:
            if self._is_due(hardware, address):
                await self._attempt(hardware, address)
                self.loop.report_progress()
        for resetter in self._resetters:
            await resetter.reconcile(self.loop)
        failures = {at: why for resetter in self._resetters for at, why in resetter.failures.items()}
        self._node.update(reset_failures=failures)

    def _is_due(self, hardware: VendorHardware, address: str) -> bool:
        plan, published = (
            self._plan(hardware, address),
            self._node.state.published.get(hardware.profile.vendor),
        )
        doomed = self._removed_devices(hardware, address, plan) if plan else ()
        if not plan or published is None or any(base_name(offer.device) in doomed for offer in published):
            self._not_before.pop(address, None)
            return False
        waited_for, at = self._not_before.get(address, ((), 0))
        if address not in self._not_before or not set(waited_for).issuperset(doomed):
            self._not_before[address] = doomed, (at := time.monotonic() + STRAGGLER_SECONDS * bool(doomed))
        if (left := at - time.monotonic()) > 0:
            self.loop.trigger_after(left)
        return left <= 0

    async def _attempt(self, hardware: VendorHardware, address: str) -> None:
        driver = hardware.profile.driver
        try:
            await self._pods.loop.run_and_wait()
            if self._pods.loop.problem:
                raise GpuyardError(f"it is not known which GPUs pods hold: {self._pods.loop.problem}")
            async with self._preparer.fitter.exclusive():
                await self._preparer.holds()
                if not (self._is_due(hardware, address) and (plan := self._plan(hardware, address))):
                    return
                async with self._preparer.withheld(
                    driver, self._removed_devices(hardware, address, plan, unmade=False)
                ):
                    await hardware.repartition(address, plan.change)
        except GpuyardError as error:
            # A mode that did not change at once may now wait for a reset, and that is no failure.
            await hardware.loop.run_and_wait()
            if not self._plan(hardware, address):
                return
            waited_for, _ = self._not_before.get(address, ((), 0))
            self._not_before[address] = waited_for, time.monotonic() + self._retry_seconds
            self.loop.trigger_after(self._retry_seconds)
            if str(error) != self._node.state.partition_failures.get(address):
                log.warning("cannot partition: %s", error, extra={"gpu": address})
                self._node.update(
                    partition_failures={**self._node.state.partition_failures, address: str(error)}
                )
            return
        # If the card does not show the change, it is not made again at once.
        self._not_before[address] = self._not_before[address][0], time.monotonic() + self._retry_seconds
        self._events.normal("GPUPartitionsChanged", f"GPU {address}: {plan.change}")

    def _plan(self, hardware: VendorHardware, address: str) -> PartitionPlan | None:
        plan = variants.partition_plans(self._node.state, hardware.profile).get(address)
        return plan if plan and plan.phase is LayoutPhase.PARTITIONING else None

    def _removed_devices(
        self, hardware: VendorHardware, address: str, plan: PartitionPlan, *, unmade: bool = True
    ) -> set[str]:
        """The names of the devices that the change takes away."""
        gpus = [
            gpu
            for gpu in self._node.state.gpus[hardware.profile.vendor]
            if address in (gpu.address, gpu.parent)
        ]
        staying = {partition.key for partition in (*plan.keep, *plan.change.create)}

        def goes(device: Gpu) -> bool:
            return not (
                device.partition and device.partition.key in staying and not device.partition.slices_used
            )

        on_demand = unmade and self._node.state.config.mig_on_demand  # Any placement may have been on offer.
        devices = [
            d
            for gpu in gpus
            for d in (
                *variants.existing_devices(gpu),
                *(variants.possible_partitions(gpu) if on_demand else ()),
            )
        ]
        return {hardware.profile.device_name(device) for device in devices if goes(device)}


def _read(path: Path) -> str | GpuyardError:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        return GpuyardError(f"cannot read the MIG configuration {path}: {error.strerror}")
    if len(data) > MAX_FILE_BYTES:
        return GpuyardError(f"the MIG configuration is larger than {MAX_FILE_BYTES // 1024} KiB")
    return decode(data)
