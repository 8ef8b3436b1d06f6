import json
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

SHARED_CAPTURES = Path(__file__).parents[2] / "shared/data/nvidia-smi"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def simulate(tmp_path):
    numbers = count()

    def create(gpus, **fields):
        name = f"host-{next(numbers)}"
        machine = models.machine(gpus, seed=name)
        vars(machine).update(fields)
        return SimulatedHost.create(tmp_path / name, machine)

    return create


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


from tests.backend_fixtures import running_kernel, scanner  # noqa: E402, F401
