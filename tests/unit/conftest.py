import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.waiting import until
from gpuyard.vendors import registry
from gpuyard.vendors.host import Host

SHARED_CAPTURES = Path(__file__).parents[3] / "shared/data/nvidia-smi"


@pytest.fixture
def gpuyard():
    def run(*arguments, env=None):
        command = [Path(sys.executable).with_name("gpuyard"), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=env)

    return run


@pytest.fixture
def discover(gpuyard):
    def run(*arguments, output="json"):
        done = gpuyard("discover", *arguments, "-o", output)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout if output == "table" else json.loads(done.stdout)

    return run


@pytest.fixture
def real_capture():
    if not SHARED_CAPTURES.is_dir():
        pytest.skip("the real nvidia-smi captures in ../shared are absent")
    return lambda name: SHARED_CAPTURES / f"{name}.xml"


class Scanner:
    """An adapter, driven from a test that is not async."""

    def __init__(self, runner, vendor, host):
        self._runner = runner
        self.adapter = registry.adapters(host)[vendor]

    def scan(self):
        return self._runner.run(self.adapter.scan())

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
            runner.run(made.adapter.close())
