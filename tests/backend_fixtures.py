"""Fixtures that run a vendor's real `HardwareBackend` on a simulated host."""

import asyncio
from contextlib import ExitStack
from threading import Event, Thread

import pytest

from e2e.sandbox.waiting import until
from gpuyard.vendors import registry
from gpuyard.vendors.hardware.host import Host


class Scanner:
    """Drives a `HardwareBackend` from a test that is not async."""

    def __init__(self, runner, vendor, host):
        self.run = runner.run
        self.incidents = []
        self.backend = registry.hardware_backend(vendor, host, self.incidents.append)

    def scan(self):
        return self.run(self.backend.scan())

    def measure(self):
        return [self.backend.samples()[gpu.address].values for gpu in self.scan()]

    def metadata(self):
        return self.run(self.backend.collect_metadata(self.scan()))

    def problems(self):
        return [gpu.problem and gpu.problem.kind for gpu in self.scan()]

    def wait_for(self, problems):
        until(f"the problems to be {problems}", lambda: self.problems() == problems)


@pytest.fixture
def scanner():
    scanners = []
    with asyncio.Runner() as runner:

        def make(vendor, simulated, **settings):
            scanners.append(Scanner(runner, vendor, Host(simulated.root, **settings)))
            return scanners[-1]

        yield make
        for made in scanners:
            runner.run(made.backend.close())


@pytest.fixture
def running_kernel():
    """Has a simulated host answer writes to its sysfs, as a kernel would, until the test ends."""
    with ExitStack() as stack:

        def start(host):
            def react():
                while not stop.wait(0.02):
                    host.react()

            stop = Event()
            thread = Thread(target=react)
            thread.start()
            stack.callback(thread.join)
            stack.callback(stop.set)
            return host

        yield start
