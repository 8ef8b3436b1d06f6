"""Creates simulated hosts: folders that hold the sysfs, device nodes and driver of a machine with GPUs."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

HostFactory = Callable[..., SimulatedHost]


def host_factory(folder: Path) -> HostFactory:
    """Return a function that creates a new host in `folder`, with serials of its own, at each call.

    The function takes the GPUs, such as "h100:2,flex170", and any fields to set on the simulated machine.
    """
    numbers = count()

    def create(gpus: str, **fields: Any) -> SimulatedHost:
        name = f"host-{next(numbers)}"
        machine = models.machine(gpus, seed=name)
        vars(machine).update(fields)
        return SimulatedHost.create(folder / name, machine)

    return create
