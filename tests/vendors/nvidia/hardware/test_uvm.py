"""CUDA needs the module nvidia-uvm, which many hosts load only when a program first asks for it."""

import os

import pytest

from gpuyard.domain.partitioning import PartitionChange
from gpuyard.vendors.nvidia.hardware import uvm


@pytest.fixture
def unloaded(simulate, running_kernel):
    if os.geteuid():
        pytest.skip("running the simulated host's modprobe needs chroot, and so root")
    return lambda **fields: running_kernel(simulate("l4", uvm_loaded=False, **fields))


@pytest.mark.parametrize("driver_root", ["/", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia"])
def test_the_agent_loads_it_once(unloaded, scanner, driver_root):
    host = unloaded(installed_modules=["nvidia-uvm"], driver_root=driver_root)
    nvidia = scanner("nvidia", host, may_load_modules=True)
    assert nvidia.problems() == [None]
    assert nvidia.problems() == [None]
    assert host.machine.modprobe_runs == 1


@pytest.mark.parametrize("driver_root", ["/", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia"])
def test_discover_never_loads_it(unloaded, discover, driver_root):
    host = unloaded(installed_modules=["nvidia-uvm"], driver_root=driver_root)
    (gpu,) = discover("--host-root", host.root)["gpus"]
    assert "modprobe nvidia-uvm" in gpu["problem"]["message"]
    assert host.machine.modprobe_runs == 0


def test_a_failure_is_the_gpus_problem_until_a_retry_after_a_pause(unloaded, scanner, monkeypatch):
    host = unloaded(installed_modules=[])
    nvidia = scanner("nvidia", host, may_load_modules=True)
    (gpu,) = nvidia.scan()
    assert "`modprobe nvidia-uvm` failed: modprobe: FATAL: Module nvidia-uvm not found" in gpu.problem.message
    with host.change() as machine:
        machine.installed_modules = ["nvidia-uvm"]
    assert nvidia.scan() == nvidia.run(nvidia.backend.repartition(gpu, PartitionChange())) == [gpu]
    assert host.machine.modprobe_runs == 1
    monkeypatch.setattr(uvm, "_RETRY_SECONDS", 0)
    assert nvidia.problems() == [None]


def test_a_missing_modprobe_is_reported(unloaded, scanner):
    (gpu,) = scanner("nvidia", unloaded(), may_load_modules=True).scan()
    assert "the node has no modprobe" in gpu.problem.message


@pytest.mark.usefixtures("unloaded")
def test_a_modprobe_that_never_ends_is_reported(simulate, scanner):
    silent = simulate("l4", uvm_loaded=False, installed_modules=["nvidia-uvm"])  # Its kernel never answers.
    (gpu,) = scanner("nvidia", silent, may_load_modules=True, driver_timeout=1).scan()
    assert "modprobe did not answer within 2 s" in gpu.problem.message


def test_nothing_is_loaded_while_the_driver_is_down_or_released(unloaded, scanner):
    """It would pull in nvidia.ko again, from under an upgrade."""
    host = unloaded(installed_modules=["nvidia-uvm"], nvml={"nvmlInitWithFlags": 9})
    nvidia = scanner("nvidia", host, may_load_modules=True)
    nvidia.scan()
    (gpu,) = nvidia.run(nvidia.backend.release_driver())
    nvidia.run(nvidia.backend.repartition(gpu, PartitionChange()))
    assert host.machine.modprobe_runs == 0
