"""What is offered of a card, and the slices for it on each release of Kubernetes."""

from dataclasses import replace

import pytest

from gpuyard.api.gpuclass.members import GpuClass
from gpuyard.api.modes import Mode
from gpuyard.api.partitions.shapes import Layout
from gpuyard.kubeletplugin import slices
from gpuyard.kubeletplugin.composer import EVERYTHING
from gpuyard.kubeletplugin.deviceplugin.preference import prefer
from gpuyard.kubeletplugin.holds import HeldDevice, Hold
from gpuyard.kubeletplugin.offers import offer
from gpuyard.kubeletplugin.partitions.forms import Features
from gpuyard.kubeletplugin.settings import Rules
from gpuyard.kubeletplugin.state import Entry, NodeState
from gpuyard.simulator.partitions import write_mig
from gpuyard.vendors.registry import dialects
from tests.names import GPU, NVIDIA, SLOTS

DIALECT = dialects()["nvidia"]


def state(gpus, *groups, **fields):
    rules = Rules(["nvidia"], on_demand=True, rebinding=True)
    known = {"cordons": (), "foreign": (), "classes": (), "entries": {}} | fields
    return NodeState(rules, Mode.DRA, {"nvidia": gpus}, layouts=[Layout("a", 1, "", {}, groups)], **known)


def offered(state, features=EVERYTHING):
    return [DIALECT.device_name(gpu) for gpu in offer(state, DIALECT, Mode.DRA, features)]


@pytest.mark.parametrize("place", slices.Counters)
def test_sixteen_gpus_with_every_placement_are_within_each_releases_limits(simulate, scanner, place):
    gpus = offer(state(scanner("nvidia", simulate("h100:16,l4")).scan()), DIALECT, Mode.DRA, EVERYTHING)
    specs = [item["spec"] for item in slices.desired("node", DIALECT, gpus, None, place)]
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
        if place is slices.Counters.BESIDE:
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
    pooled = {"classes": [GpuClass("all", {})], "entries": {SLOTS[0]: Entry({"a": "b"})}}
    gpus = offer(
        state(scanner("nvidia", host).scan(), {"sharing": {"shares": 2}}, **pooled),
        DIALECT,
        Mode.DRA,
        EVERYTHING,
    )
    ((device,),) = [item["spec"]["devices"] for item in slices.desired("node", DIALECT, gpus)]
    assert device["attributes"]["gpuyard.dev/classes"]["string"]
    assert len(device["attributes"]) + len(device["capacity"]) == 32


def test_a_card_that_a_claim_has_in_another_form_is_not_offered_until_it_is_free(simulate, scanner):
    gpus, shared = scanner("nvidia", simulate("l4:2")).scan(), {"sharing": {"memoryMiB": 10_000}}
    held = state(gpus, shared, claims=[Hold(NVIDIA, "uid", None, None, (HeldDevice(GPU[0]),))])
    assert offered(held) == [GPU[1]]
    assert offered(held, Features()) == [f"{GPU[1]}-share-0", f"{GPU[1]}-share-1"]
    part = [Hold(NVIDIA, "uid", None, None, (HeldDevice(GPU[0], shared=True),))]
    assert offered(replace(held, claims=part)) == GPU[:2]
    assert offered(state(gpus, claims=part)) == [GPU[1], f"{GPU[1]}-vfio"]


def test_replicas_are_preferred_one_from_each_gpu_and_the_least_used_first(simulate, scanner):
    free = offer(
        state(scanner("nvidia", simulate("l4:2")).scan(), {"sharing": {"shares": 3}}), DIALECT, Mode.DRA
    )
    assert [gpu.address for gpu in prefer(free[1:], [], 3)] == [SLOTS[1], SLOTS[0], SLOTS[1]]
