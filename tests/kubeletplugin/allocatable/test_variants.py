"""What is offered of a card, and the slices for it on each release of Kubernetes."""

from dataclasses import replace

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

DIALECT = vendor_profiles()["nvidia"]


def state(gpus, *groups, **fields):
    rules = AgentConfig(["nvidia"], mig_on_demand=True, manage_binding=True)
    known = {"cordons": (), "foreign": (), "classes": (), "entries": {}} | fields
    return NodeState(rules, Mode.DRA, {"nvidia": gpus}, layouts=[Layout("a", 1, "", {}, groups)], **known)


def offered(state, features=ALL_FEATURES):
    return [DIALECT.device_name(gpu) for gpu in allocatable_devices(state, DIALECT, Mode.DRA, features)]


@pytest.mark.parametrize("place", resourceslices.CounterPlacement)
def test_sixteen_gpus_with_every_placement_are_within_each_releases_limits(simulate, scanner, place):
    gpus = allocatable_devices(
        state(scanner("nvidia", simulate("h100:16,l4")).scan()), DIALECT, Mode.DRA, ALL_FEATURES
    )
    specs = [item["spec"] for item in resourceslices.build_slices("node", DIALECT, gpus, None, place)]
    devices = [device for spec in specs for device in spec.get("devices", ())]
    sets = {own["name"]: own["counters"] for spec in specs for own in spec.get("sharedCounters", ())}
    assert len({device["name"] for device in devices}) == len(devices) == 16 * 27 + 2
    assert {spec["pool"]["resourceSliceCount"] for spec in specs} == {len(specs)}
    for spec in specs:
        own, used = (
            spec.get("sharedCounters", []),
            [c for d in spec.get("devices", ()) for c in d["consumesCounters"]],
        )
        assert len(spec.get("devices", ())) <= 64
        assert all(
            0 < len(c["counters"]) <= 32 and c["counters"].keys() <= sets[c["counterSet"]].keys()
            for c in used
        )
        if place is resourceslices.CounterPlacement.BESIDE:
            assert sum(len(one["counters"]) for one in own) <= 32
            assert sum(len(c["counters"]) for c in used) <= 1024
            assert {c["counterSet"] for c in used} == {one["name"] for one in own}
        else:
            assert bool(own) != bool(used)
            assert len(own) <= 8
    assert (
        devices[0]["consumesCounters"][0]["counters"]
        == devices[1]["consumesCounters"][0]["counters"]
        == sets[GPU[0]]
    )


def test_a_shared_partition_in_a_class_has_as_many_attributes_as_a_device_may(simulate, scanner):
    write_mig((host := simulate("h100")).root, SLOTS[0], [(0, 0, [7])])
    pooled = {"classes": [GpuClass("all", {})], "entries": {SLOTS[0]: PhysicalGpuLabels({"a": "b"})}}
    gpus = allocatable_devices(
        state(scanner("nvidia", host).scan(), {"sharing": {"shares": 2}}, **pooled),
        DIALECT,
        Mode.DRA,
        ALL_FEATURES,
    )
    ((device,),) = [item["spec"]["devices"] for item in resourceslices.build_slices("node", DIALECT, gpus)]
    assert device["attributes"]["gpuyard.dev/classes"]["string"]
    assert len(device["attributes"]) + len(device["capacity"]) == 32


def test_a_card_that_a_claim_has_in_another_form_is_not_offered_until_it_is_free(simulate, scanner):
    gpus, shared = scanner("nvidia", simulate("l4:2")).scan(), {"sharing": {"memoryMiB": 10_000}}
    held = state(gpus, shared, claims=[PreparedClaim(NVIDIA, "uid", None, None, (PreparedDevice(GPU[0]),))])
    assert offered(held) == [GPU[1]]
    assert offered(held, SliceFeatures()) == [f"{GPU[1]}-share-0", f"{GPU[1]}-share-1"]
    part = [PreparedClaim(NVIDIA, "uid", None, None, (PreparedDevice(GPU[0], shared=True),))]
    assert offered(replace(held, claims=part)) == GPU[:2]
    assert offered(state(gpus, claims=part)) == [GPU[1], f"{GPU[1]}-vfio"]


def test_replicas_are_preferred_one_from_each_gpu_and_the_least_used_first(simulate, scanner):
    free = allocatable_devices(
        state(scanner("nvidia", simulate("l4:2")).scan(), {"sharing": {"shares": 3}}), DIALECT, Mode.DRA
    )
    assert [gpu.address for gpu in preferred_gpus(free[1:], [], 3)] == [SLOTS[1], SLOTS[0], SLOTS[1]]
