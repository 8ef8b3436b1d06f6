from itertools import count

import pytest
from hypothesis import HealthCheck, settings

from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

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
