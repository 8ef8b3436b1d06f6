"""Reads one GPU in separate threads, because any read may block in the driver for ever."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Generic, TypeVar

from gpuyard.domain.pci import PciDevice
from gpuyard.domain.telemetry import Sample
from gpuyard.runtime.threads import start_daemon_thread
from gpuyard.vendors.hardware.blocking import wait
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.intel.hardware.probe import Probe, probe
from gpuyard.vendors.intel.hardware.sensors import Sensors

T = TypeVar("T")

_MAX_ATTEMPTS = 2


class GpuReader:
    """Reads one GPU for as long as its driver stays bound."""

    def __init__(self, host: Host, device: PciDevice) -> None:
        self.facts: Probe | None = None
        self.sample: Sample | None = None
        self.sensors: Sensors | None = None
        self._host = host
        self._device = device
        self._probes = _Attempts[Probe](host.driver_timeout)
        self._measurements = _Attempts[Sample](host.driver_timeout)

    async def identify(self) -> bool:
        """Read the GPU's fixed facts, and return whether it has answered.

        That wakes it, so it is done once.
        """
        work = partial(probe, self._host, self._device)
        self.facts = self.facts or self._probes.result() or await self._probes.run(lambda _: work)
        return self.facts is not None

    async def measure(self) -> bool:
        """Read the sensors, and return whether the GPU has answered."""
        self.sample = await self._measurements.run(self._sensor_read)
        return self.sample is not None

    def _sensor_read(self, is_retry: bool) -> Callable[[], Sample]:
        # The first attempt may still be running, and two threads must not share the counters' last readings.
        if is_retry or not self.sensors:
            self.sensors = Sensors(self._host, self._device)
        return self.sensors.read


class _Attempts(Generic[T]):
    """Gives a read that is overdue a second attempt. While both are stuck, no third thread is started."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._futures: list[Future[T]] = []

    def result(self) -> T | None:
        return next((future.result() for future in reversed(self._futures) if future.done()), None)

    async def run(self, make_read: Callable[[bool], Callable[[], T]]) -> T | None:
        self._futures = [future for future in self._futures if not future.done()]
        for attempt in range(_MAX_ATTEMPTS - len(self._futures)):
            self._futures.append(start_daemon_thread(make_read(attempt > 0)))
            await wait(self._futures, self._seconds)
            if (result := self.result()) is not None:
                return result
        return None
