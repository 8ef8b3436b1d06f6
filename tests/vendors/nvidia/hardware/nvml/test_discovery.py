"""What a scan asks of NVML, and that nothing which a prepare needs waits for one."""

import asyncio
import os
import signal
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import GPU, SLOTS
from e2e.sandbox.processes import children
from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.device_config import GpuSettings
from gpuyard.domain.partitioning import Partition, PartitionChange
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.simulator.partitions import write_mig
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.registry import vendor_profiles
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(120)

SENSOR = "nvmlDeviceGetPowerUsage"
GPU_IS_LOST = 15
# Longer than a test may take, so that no blocked scan ends by itself.
FOR_EVER = 600


def set_answer(host, index, function, answer):
    with host.change() as machine:
        machine.cards[index].nvml[function] = answer


async def hang_of(host, function):
    await until(lambda: host.has_hung(function))


class BlockedScan:
    """A scan that has read the first GPU, and is stuck in a sensor of the second."""

    def __init__(self, host, nvidia):
        self.host = host
        self.nvidia = nvidia
        self.gpus = nvidia.scan()
        set_answer(host, 1, SENSOR, "hang")
        self.task = nvidia.run(self._start())

    async def _start(self):
        task = asyncio.create_task(self.nvidia.backend.scan())
        await hang_of(self.host, SENSOR)
        return task

    def finish(self):
        async def result():
            return await self.task

        assert not self.task.done()
        set_answer(self.host, 1, SENSOR, 0)
        return self.nvidia.run(result())


@pytest.fixture
def host(simulate, running_kernel):
    return running_kernel(simulate("h100:2"))


@pytest.fixture
def nvidia(host, scanner):
    return scanner("nvidia", host, driver_timeout=FOR_EVER)


def one_partition(gpu):
    return PartitionChange(enabled=True, create=[Partition(gpu.partitioning.profiles[0], 0)])


@pytest.mark.parametrize("index", [0, 1])
def test_a_scan_does_not_undo_a_change_that_was_made_during_it(host, nvidia, index):
    scan = BlockedScan(host, nvidia)
    gpu = scan.gpus[index]
    nvidia.run(nvidia.backend.apply_settings(gpu, GpuSettings(time_slice=1)))
    (made,) = nvidia.run(nvidia.backend.repartition(gpu, one_partition(gpu)))[index].partitions
    assert made.uuid
    assert scan.finish()[index].partitions == nvidia.scan()[index].partitions == (made,)


def test_closing_nvml_for_one_gpu_during_a_scan_leaves_its_neighbour_as_it_was(host, nvidia):
    scan = BlockedScan(host, nvidia)
    measured = nvidia.backend.samples()[SLOTS[1]]
    gpu, neighbour = nvidia.run(nvidia.backend.bind_to_vfio(scan.gpus[0]))
    assert gpu.pci.on_vfio is True
    assert neighbour.problem is None
    assert neighbour.uuid == scan.gpus[1].uuid
    gpu, neighbour = nvidia.run(nvidia.backend.rebind_to_host(gpu, "nvidia"))
    assert gpu.problem is None
    assert gpu.uuid == scan.gpus[0].uuid
    assert neighbour == scan.gpus[1]
    assert nvidia.run(nvidia.backend.reset([gpu])) == [gpu, neighbour]
    assert nvidia.backend.samples()[SLOTS[1]] == measured
    assert scan.finish() == [gpu, neighbour]


def test_a_prepare_finds_a_gpu_that_was_rebound_without_waiting_for_the_scan(host, nvidia, tmp_path):
    node = StateStore("node", AgentConfig(vendors=["nvidia"]))
    node.update(mode=Mode.DRA)
    settings = SimpleNamespace(
        host=Host(host.root),
        state_dir=tmp_path,
        scan_interval=1,
        config=AgentConfig(check_interval_seconds=1),
    )
    hardware = VendorHardware(
        settings,
        node,
        vendor_profiles()["nvidia"],
        SimpleNamespace(process_scan=lambda *_: None, with_fabric_problems=list),
        [],
    )
    hardware.backend = nvidia.backend
    nvidia.run(hardware._scan())
    scan = BlockedScan(host, nvidia)
    with host.change() as machine:
        machine.cards[0].minor = 5
        machine.cards[0].bindings = 1
    (gpu,) = nvidia.run(hardware.find_devices([GPU[0]]))
    assert gpu.nodes == ("/dev/nvidia5",)
    assert scan.finish()[0].nodes == gpu.nodes


def test_a_change_during_a_scan_survives_the_death_of_their_process(host, nvidia):
    create = "nvmlGpuInstanceCreateComputeInstance"
    others = set(children(os.getpid()))
    set_answer(host, 0, create, "hang")
    scan = BlockedScan(host, nvidia)

    async def partition():
        change = asyncio.create_task(nvidia.backend.repartition(scan.gpus[0], one_partition(scan.gpus[0])))
        await hang_of(host, create)
        (worker,) = set(children(os.getpid())) - others
        os.kill(worker, signal.SIGKILL)
        set_answer(host, 0, create, 0)
        return await change

    (made,) = nvidia.run(partition())[0].partitions
    assert made.uuid
    gpu, neighbour = scan.finish()
    assert gpu.partitions == (made,)
    assert neighbour.problem is None


def test_a_prepare_does_not_clear_a_lost_gpu(host, nvidia):
    set_answer(host, 0, SENSOR, GPU_IS_LOST)
    lost, _ = nvidia.scan()
    with pytest.raises(GpuyardError, match="GPU is lost"):
        nvidia.run(nvidia.backend.repartition(lost, PartitionChange()))


def test_a_prepare_does_not_open_a_driver_that_was_released(nvidia):
    _, gpu = nvidia.scan()
    released = nvidia.run(nvidia.backend.release_driver())
    assert nvidia.run(nvidia.backend.repartition(gpu, PartitionChange())) == released
    with pytest.raises(GpuyardError, match=released[1].problem.message):
        nvidia.run(nvidia.backend.repartition(gpu, one_partition(gpu)))


def test_a_scan_repeats_neither_the_pcie_sampling_nor_the_walk_of_the_mig_devices(host, nvidia):
    write_mig(host.root, SLOTS[0], [(9, 0, [3]), (19, 4, [1])])
    before = nvidia.scan()
    for slow in ("nvmlDeviceGetPcieThroughput", "nvmlDeviceGetMigDeviceHandleByIndex"):
        set_answer(host, 0, slow, GPU_IS_LOST)  # A scan that made the call would lose the GPU.
    assert nvidia.scan() == before
    assert len(before[0].partitions) == 2
    assert nvidia.measure()[0].items() >= {"pcie_sending": 600 * 1024, "pcie_receiving": 500 * 1024}.items()


def test_the_next_scan_sees_instances_that_somebody_else_has_changed(host, nvidia):
    for instances, devices in (
        ([(9, 0, [3])], [(0, True)]),
        ([(9, 4, [3])], [(4, True)]),
        ([(9, 4, [1, 1])], [(4, True), (4, True)]),
        ([(9, 4, [])], [(4, False)]),
        ([], []),
    ):
        write_mig(host.root, SLOTS[0], instances)
        assert [(found.start, bool(found.uuid)) for found in nvidia.scan()[0].partitions] == devices
