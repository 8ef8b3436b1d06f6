"""Which pod gets which MIG instance's figures, in the metrics and in the busy hours."""

import asyncio
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import GPU, NVIDIA, NVIDIA_GPU, SLOTS
from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import MIB, Gpu, Unavailability, UnavailableReason
from gpuyard.domain.partitioning import Partition, Partitioning, PartitionProfile
from gpuyard.domain.partitions import names
from gpuyard.domain.partitions.layouts import MIG
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.telemetry import Measure, Sample, gpu_utilization
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocations import KubeletUsage, PodDevice
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.journal.recorder import JournalRecorder
from gpuyard.kubeletplugin.journal.store import JournalStore
from gpuyard.kubeletplugin.journal.utilization import UtilizationTracker
from gpuyard.kubeletplugin.metrics.collector import AgentCollector
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.metrics import exposition
from gpuyard.vendors import registry
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.profile.xids import incident
from tests.kubeletplugin.health.test_monitor import on_a_loop

SMALL = PartitionProfile("1g.10gb", 19, 9984, 1, 7, {}, range(7), 1)
LARGE = PartitionProfile("3g.40gb", 9, 40448, 3, 2, {}, (0, 4), 4)
PARTITIONS = (
    Partition(LARGE, 0, "MIG-large-a", (2, 0), slices_used=1),
    Partition(LARGE, 0, "MIG-large-b", (2, 1), slices_used=2),
    Partition(SMALL, 4, "MIG-four", (11, 0)),
    Partition(SMALL, 5, "MIG-five", (12, 0)),
    Partition(SMALL, 6, None, (13,)),
)
CARD = Gpu(
    "nvidia",
    PciDevice(SLOTS[0], 0x10DE),
    uuid="GPU-1",
    partitioning=Partitioning(MIG, True, total_slices=7, profiles=(SMALL, LARGE), partitions=PARTITIONS),
    problem=Unavailability(UnavailableReason.PARTITIONED, ""),
)
OF_CARD = {Measure.POWER: 300, Measure.MEMORY_USED: 999 * MIB, Measure.XIDS_WATCHED: 1}
OF_INSTANCES = {
    2: {Measure.ENGINE_ACTIVE: 0.9, Measure.MEMORY_USED: 30 * MIB},
    11: {Measure.ENGINE_ACTIVE: 0.1, Measure.MEMORY_USED: 4 * MIB},
    12: {Measure.ENGINE_ACTIVE: 0, Measure.MEMORY_USED: 5 * MIB},
}
WITHOUT_GPM = {number: {Measure.MEMORY_USED: MIB} for number in OF_INSTANCES}


def under_dra(pod, index, replica=None):
    return PodDevice(
        f"team/{pod}", NVIDIA, names.replica_name(names.device_name(GPU[0], PARTITIONS[index]), replica)
    )


def from_plugin(pod, index, resource=NVIDIA_GPU, suffix=""):
    return PodDevice(f"team/{pod}", resource, PARTITIONS[index].uuid + suffix)


class Agent:
    """The parts of an agent that turn samples into metrics and busy time."""

    def __init__(self, folder, *devices):
        config = AgentConfig(["nvidia"])
        profiles = registry.vendor_profiles().values()
        attribution = GpuAttribution(profiles)
        store = StateStore("node", config)
        containers = frozenset((device, "main", "claim") for device in devices)
        usage = KubeletUsage(pod_devices=frozenset(devices), containers=containers)
        gpus = {"nvidia": [CARD], "intel": []}
        store.update(is_leader=True, mode=Mode.DRA, usage=usage, gpus=gpus, layouts=())
        (folder / "sys").mkdir()
        settings = SimpleNamespace(config=config, state_dir=folder, cdi_dir=folder, host=Host(folder))
        self.monitor = HealthMonitor(settings, store)
        self.collector = AgentCollector(store, profiles, self.monitor, attribution)
        kubelet = ControlLoop("kubelet", None, None)
        kubelet.problem = None
        self.journal = JournalStore(folder / "journal", "node")
        self.recorder = JournalRecorder(self.journal, store, kubelet, attribution, "", UtilizationTracker(5))
        self.check(OF_INSTANCES)

    def check(self, instances):
        sample = Sample(time.monotonic(), OF_CARD, partitions=instances)
        self.monitor.process_scan([CARD], {SLOTS[0]: sample})

    def series(self, name, *labels):
        found = [
            series for family in self.collector.collect() for series in family.samples if series.name == name
        ]
        by_labels = {tuple(map(series.labels.get, labels)): series.value for series in found}
        assert len(by_labels) == len(found)
        return by_labels

    async def busy_ratios(self, instances):
        running = asyncio.create_task(self.recorder.loop.run())
        await self.recorder.loop.run_and_wait()
        for moment in (5, 10, 15):
            self.recorder.record_samples({SLOTS[0]: Sample(moment, OF_CARD, partitions=instances)})
        await self.recorder.close()
        running.cancel()
        entries = [entry for entry in self.journal.read("", 0, 0)["spans"] if entry["kind"] == "busy"]
        return {
            pod: busy / measured for entry in entries for _, pod, measured, busy in entry["data"]["tallies"]
        }


@pytest.mark.parametrize(
    "devices",
    [
        [under_dra("big", 1), under_dra("one", 2, 0), under_dra("two", 2, 1)],
        [from_plugin("big", 1), from_plugin("one", 2, suffix="::0"), from_plugin("two", 2, suffix="::1")],
        [
            from_plugin("big", 1, "nvidia.com/mig-2c.3g.40gb"),
            from_plugin("one", 2, "nvidia.com/mig-1g.10gb.shared", "::0"),
            from_plugin("two", 2, "nvidia.com/mig-1g.10gb.shared", "::1"),
        ],
    ],
    ids=["dra", "single", "mixed"],
)
@on_a_loop
async def test_each_instance_has_one_series_and_names_its_only_pod(tmp_path, devices):
    agent = Agent(tmp_path, *devices)
    assert agent.series("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "UUID", "GPU_I_ID", "GPU_I_PROFILE", "pod") == {
        ("GPU-1", "2", "3g.40gb", "big"): 0.9,
        ("GPU-1", "11", "1g.10gb", None): 0.1,
        ("GPU-1", "12", "1g.10gb", None): 0,
    }
    assert agent.series("gpuyard_gpu_holder_partition_share_ratio", "partition", "pod") == {
        ("2", "big"): 1,
        ("11", "one"): 0.5,
        ("11", "two"): 0.5,
    }
    anonymous = exposition(agent.collector.collect(with_pod_names=False)).decode()
    assert 'GPU_I_ID="2"' in anonymous
    assert [
        name for name in ("team", "big", '"one"', "main", "claim", "MIG-large") if name in anonymous
    ] == []
    assert await agent.busy_ratios(OF_INSTANCES) == {"team/big": 0.9, "team/one": 0.1, "team/two": 0.1}


@on_a_loop
async def test_instances_repeat_the_cards_dcgm_fields_but_not_its_memory(tmp_path):
    agent = Agent(tmp_path, under_dra("big", 1))
    assert agent.series("DCGM_FI_DEV_POWER_USAGE", "GPU_I_ID") == {(n,): 300 for n in ("2", "11", "12", "13")}
    assert agent.series("DCGM_FI_DEV_FB_USED", "GPU_I_ID", "dra_mig_profile", "dra_mig_device_uuid") == {
        ("2", "3g.40gb", "MIG-large-b"): 30,
        ("11", None, None): 4,
        ("12", None, None): 5,
    }
    assert agent.series("gpuyard_gpu_power_watts") == {(): 300}
    assert agent.series("DCGM_FI_DEV_GPU_UTIL") == agent.series("gpuyard_gpu_utilization_ratio") == {}


@on_a_loop
async def test_an_instances_xid_is_not_shown_on_its_neighbours(tmp_path):
    agent = Agent(tmp_path)
    shown = []
    for xid, ids in ((31, (11, 0)), (13, (2, 1)), (79, ())):
        agent.monitor.process_driver_event(replace(incident(SLOTS[0], xid), partition_ids=ids))
        shown.append(list(agent.series("DCGM_FI_DEV_XID_ERRORS", "GPU_I_ID").values()))
    assert shown == [[0, 31, 0, 0], [13, 31, 0, 0], [79, 79, 79, 79]]


@on_a_loop
async def test_a_pods_instances_count_by_their_size(tmp_path):
    agent = Agent(tmp_path, under_dra("both", 1), under_dra("both", 2), under_dra("idle", 3))
    expected = {"team/both": pytest.approx((2 * 0.9 + 0.1) / 3, abs=0.001), "team/idle": 0}
    assert await agent.busy_ratios(OF_INSTANCES) == expected
    assert gpu_utilization(CARD, Sample(0, {}, partitions=OF_INSTANCES)) == pytest.approx((3 * 0.9 + 0.1) / 7)


@on_a_loop
async def test_without_gpm_there_are_memory_and_pods_and_the_busy_time_is_unknown(tmp_path):
    agent = Agent(tmp_path, under_dra("small", 2))
    agent.check(WITHOUT_GPM)
    assert agent.series("DCGM_FI_DEV_FB_USED", "GPU_I_ID", "pod")["11", "small"] == 1
    assert agent.series("DCGM_FI_PROF_GR_ENGINE_ACTIVE") == {}
    assert agent.series("gpuyard_gpu_partition_utilization_ratio") == {}
    assert await agent.busy_ratios(WITHOUT_GPM) == {}
    assert gpu_utilization(CARD, Sample(0, {}, partitions=WITHOUT_GPM)) is None


@on_a_loop
async def test_a_pod_is_not_judged_by_only_some_of_its_instances(tmp_path):
    agent = Agent(tmp_path, under_dra("both", 1), under_dra("both", 3))
    assert await agent.busy_ratios(OF_INSTANCES | {2: {}}) == {}
