"""The activity counters and the MIG instances' memory, as the NVML process reads them."""

import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until
from gpuyard.domain.gpu import MIB
from gpuyard.domain.partitioning import Partition, PartitionChange
from gpuyard.domain.telemetry import Measure
from gpuyard.simulator.machine import SETTINGS_FOLDER
from gpuyard.simulator.partitions import write_mig
from gpuyard.vendors.backend import ScanOptions

# A 3g instance at slice 0, which has the ID 1, and a 1g instance at slice 4.
TWO_INSTANCES = [(9, 0, [3]), (19, 4, [1])]
MEMORY = {Measure.MEMORY_USED, Measure.MEMORY_FREE, Measure.MEMORY_RESERVED}
UNKNOWN_ERROR = 999


def answer(host, index, answers):
    with host.change() as machine:
        machine.cards[index].nvml |= answers


def sample(nvidia, index=0):
    assert all(gpu.responsive for gpu in nvidia.scan())
    return nvidia.backend.samples()[SLOTS[index]]


def activity(nvidia, index=0):
    return {number: of.get(Measure.ENGINE_ACTIVE) for number, of in sample(nvidia, index).partitions.items()}


def wait_for_activity(nvidia, expected, index=0):
    until(f"the activity {expected}", lambda: activity(nvidia, index) == expected)


def samples_in_use(host):
    path = host.root / SETTINGS_FOLDER / "gpm_samples"
    return int(path.read_text()) if path.exists() else 0


@pytest.fixture
def partitioned(simulate):
    def make(gpus="h100", **system):
        host = simulate(gpus)
        with host.change() as machine:
            machine.nvml |= {"count_gpm_samples": 1, **system}
        write_mig(host.root, SLOTS[0], TWO_INSTANCES)
        host.set_load(SLOTS[0], 80, memory_mib=1000, start=0)
        return host

    return make


def test_only_a_gpu_with_gpm_has_activity_and_each_figure_stands_alone(simulate, scanner):
    host = simulate("h100:2,a100,l4")
    answer(host, 0, {"gpm.1": 62.5, "gpm.2": 129, "gpm.3": "nan", "gpm.5": -4, "gpm.20": 3, "gpm.61": 2.5})
    answer(host, 1, {"nvmlGpmSampleGet": UNKNOWN_ERROR})
    with host.change() as machine:
        del machine.cards[0].nvml["gpm.11"]
    nvidia = scanner("nvidia", host)
    assert Measure.ENGINE_ACTIVE not in sample(nvidia).values
    until("a second sample", lambda: Measure.ENGINE_ACTIVE in sample(nvidia).values)
    first, *others = nvidia.measure()

    expected = {
        Measure.ENGINE_ACTIVE: 0.625,
        Measure.SM_ACTIVE: 1,
        Measure.SM_OCCUPANCY: None,
        Measure.TENSOR_ACTIVE: None,
        Measure.FP64_ACTIVE: None,
        Measure.FP32_ACTIVE: 0,
        Measure.PCIE_SENDING: 3 * MIB,
        Measure.LINK_SENDING: 2.5 * MIB,
    }
    assert {name: first.get(name) for name in expected} == expected
    for values in others:
        assert [name for name in values if name.endswith("_active")] == []
        assert values[Measure.PCIE_SENDING] == 600 * 1024


def test_instances_have_their_own_memory_and_with_gpm_their_own_activity(partitioned, scanner):
    host = partitioned("h100,a100")
    write_mig(host.root, SLOTS[1], [(9, 0, [1, 2]), (19, 4, [])])
    host.set_load(SLOTS[1], 80, memory_mib=7, start=0)
    nvidia = scanner("nvidia", host)
    nvidia.scan()
    answer(host, 0, {"nvmlDeviceGetMigDeviceHandleByIndex": "hang"})  # A check walks no MIG devices.
    wait_for_activity(nvidia, {1: 0.8, 2: 0})
    with_gpm, without = sample(nvidia), sample(nvidia, 1)

    memory = [(of["memory_used"] / MIB, of["memory_free"] / MIB) for of in with_gpm.partitions.values()]
    assert sorted(memory) == [(0, 9984), (1000, 39448)]
    assert not {Measure.BUSY, Measure.ENGINE_ACTIVE} & with_gpm.values.keys()
    assert {number: (set(of), of["memory_used"]) for number, of in without.partitions.items()} == {
        1: (MEMORY, 7 * MIB)
    }


def test_samples_are_freed_with_their_instance_and_a_reset_gives_no_figure(partitioned, scanner):
    host = partitioned()
    nvidia = scanner("nvidia", host)
    wait_for_activity(nvidia, {1: 0.8, 2: 0})
    assert samples_in_use(host) == 6

    answer(host, 0, {"gpm_resets": 1})
    until("the reset", lambda: activity(nvidia)[1] is None)
    wait_for_activity(nvidia, {1: 0.8, 2: 0})

    (gpu,) = nvidia.scan()
    large = gpu.partitions[0]
    again = PartitionChange(destroy=[large], create=[Partition(large.profile, large.start)])
    nvidia.run(nvidia.backend.repartition(gpu, again))
    assert list(nvidia.backend.samples()[SLOTS[0]].partitions) == [2]
    assert activity(nvidia) == {1: None, 2: 0}
    wait_for_activity(nvidia, {1: 0.8, 2: 0})
    assert samples_in_use(host) == 6

    write_mig(host.root, SLOTS[0], [])
    assert (activity(nvidia), samples_in_use(host)) == ({}, 2)


def test_a_refused_sample_leaves_the_gpu_usable_and_no_old_figure(partitioned, scanner):
    host = partitioned()
    nvidia = scanner("nvidia", host)
    wait_for_activity(nvidia, {1: 0.8, 2: 0})
    answer(host, 0, {"nvmlGpmMigSampleGet": UNKNOWN_ERROR})
    wait_for_activity(nvidia, {1: None, 2: None})
    answer(host, 0, {"nvmlGpmMigSampleGet": 0})
    wait_for_activity(nvidia, {1: 0.8, 2: 0})
    assert samples_in_use(host) == 6


@pytest.mark.parametrize("case", ["observer", "driver 535", "driver with no GPM"])
def test_no_sample_is_taken_where_it_is_useless_or_harmful(partitioned, scanner, case):
    host = partitioned(**({"driver_version": "535.129.03"} if case == "driver 535" else {}))
    if case == "driver with no GPM":
        with host.change() as machine:
            machine.missing_symbols = ["nvmlGpmQueryDeviceSupport"]
    nvidia = scanner("nvidia", host)
    (gpu,) = nvidia.run(nvidia.backend.scan(ScanOptions(observing=case == "observer")))
    measured = nvidia.backend.samples()[gpu.address]
    assert [set(of) for of in measured.partitions.values()] == [MEMORY, MEMORY]
    assert Measure.PCIE_SENDING in measured.values
    assert samples_in_use(host) == 0
