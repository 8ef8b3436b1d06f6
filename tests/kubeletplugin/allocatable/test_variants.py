"""The devices that one GPU is advertised as, and their slices on each release of Kubernetes."""

import pytest

from e2e.sandbox.names import GPU, NVIDIA, SLOTS
from gpuyard.api.modes import Mode
from gpuyard.domain import resourceslices
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpuclass_membership import GpuClass
from gpuyard.domain.partitions.layouts import Layout
from gpuyard.kubeletplugin.allocatable.devices import allocatable_devices
from gpuyard.kubeletplugin.allocatable.variants import SliceFeatures
from gpuyard.kubeletplugin.allocations import PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.deviceplugin.preferred_allocation import preferred_gpus
from gpuyard.kubeletplugin.resourceslice.feature_probe import ALL_FEATURES
from gpuyard.kubeletplugin.state import NodeState, PhysicalGpuLabels
from gpuyard.simulator.partitions import write_mig
from gpuyard.vendors.registry import vendor_profiles

PROFILE = vendor_profiles()["nvidia"]
BY_MEMORY = {"sharing": {"memoryMiB": 10_000}}


def node_state(gpus, *layout_groups, **fields):
    config = AgentConfig(["nvidia"], mig_on_demand=True, manage_binding=True)
    layouts = [Layout("a", 1, "", {}, layout_groups)]
    known = {"cordons": (), "external_allocations": (), "classes": (), "physical_gpus": {}} | fields
    return NodeState(config, Mode.DRA, {"nvidia": gpus}, layouts=layouts, **known)


def devices_of(state, features=ALL_FEATURES):
    return allocatable_devices(state, PROFILE, Mode.DRA, features)


def advertised(state, features=ALL_FEATURES):
    return list(map(PROFILE.device_name, devices_of(state, features)))


def claims_on_first_gpu(*, shared):
    return [PreparedClaim(NVIDIA, "uid", None, None, (PreparedDevice(GPU[0], shared=shared),))]


@pytest.fixture
def two_gpus(simulate, scanner):
    return scanner("nvidia", simulate("l4:2")).scan()


@pytest.mark.parametrize("placement", resourceslices.CounterPlacement)
def test_sixteen_gpus_with_every_placement_are_within_each_releases_limits(simulate, scanner, placement):
    gpus = devices_of(node_state(scanner("nvidia", simulate("h100:16,l4")).scan()))
    specs = [item["spec"] for item in resourceslices.build_slices("node", PROFILE, gpus, None, placement)]
    devices = [device for spec in specs for device in spec.get("devices", ())]
    counters = {
        entry["name"]: entry["counters"] for spec in specs for entry in spec.get("sharedCounters", ())
    }
    assert len({device["name"] for device in devices}) == len(devices) == 16 * 27 + 2
    assert {spec["pool"]["resourceSliceCount"] for spec in specs} == {len(specs)}
    for spec in specs:
        declared = spec.get("sharedCounters", [])
        consumed = [entry for device in spec.get("devices", ()) for entry in device["consumesCounters"]]
        assert len(spec.get("devices", ())) <= 64
        for entry in consumed:
            assert 0 < len(entry["counters"]) <= 32
            assert entry["counters"].keys() <= counters[entry["counterSet"]].keys()
        if placement is resourceslices.CounterPlacement.BESIDE:
            assert sum(len(entry["counters"]) for entry in declared) <= 32
            assert sum(len(entry["counters"]) for entry in consumed) <= 1024
            assert {entry["counterSet"] for entry in consumed} == {entry["name"] for entry in declared}
        else:
            assert bool(declared) != bool(consumed)
            assert len(declared) <= 8
    whole, vfio = devices[:2]
    assert whole["consumesCounters"][0]["counters"] == counters[GPU[0]]
    assert vfio["consumesCounters"][0]["counters"] == counters[GPU[0]]


def test_a_shared_partition_in_a_class_has_as_many_attributes_as_a_device_may(simulate, scanner):
    host = simulate("h100")
    write_mig(host.root, SLOTS[0], [(0, 0, [7])])
    state = node_state(
        scanner("nvidia", host).scan(),
        {"sharing": {"shares": 2}},
        classes=[GpuClass("all", {})],
        physical_gpus={SLOTS[0]: PhysicalGpuLabels({"a": "b"})},
    )
    (only_slice,) = resourceslices.build_slices("node", PROFILE, devices_of(state))
    (device,) = only_slice["spec"]["devices"]
    assert device["attributes"]["gpuyard.dev/classes"]["string"]
    assert len(device["attributes"]) + len(device["capacity"]) == 32


def test_a_gpu_that_a_claim_has_whole_is_not_advertised_as_shared(two_gpus):
    state = node_state(two_gpus, BY_MEMORY, claims=claims_on_first_gpu(shared=False))
    assert advertised(state) == [GPU[1]]
    assert advertised(state, SliceFeatures()) == [f"{GPU[1]}-share-0", f"{GPU[1]}-share-1"]


def test_a_gpu_of_which_a_claim_has_a_share_stays_advertised_as_shared(two_gpus):
    assert advertised(node_state(two_gpus, BY_MEMORY, claims=claims_on_first_gpu(shared=True))) == GPU[:2]


def test_a_gpu_of_which_a_claim_has_a_share_is_not_advertised_whole(two_gpus):
    state = node_state(two_gpus, claims=claims_on_first_gpu(shared=True))
    assert advertised(state) == [GPU[1], f"{GPU[1]}-vfio"]


def test_replicas_are_spread_over_the_gpus_from_the_least_used(two_gpus):
    free = devices_of(node_state(two_gpus, {"sharing": {"shares": 3}}), SliceFeatures())
    assert [gpu.address for gpu in preferred_gpus(free[1:], [], 3)] == [SLOTS[1], SLOTS[0], SLOTS[1]]
