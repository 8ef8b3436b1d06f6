"""Under DRA, each extended resource reaches the devices that the device plugin would advertise under it."""

from collections import Counter
from dataclasses import replace

import pytest
import yaml

from e2e.sandbox.names import NVIDIA, NVIDIA_GPU, SLOTS
from gpuyard.allocator.availability import availability_by_model
from gpuyard.allocator.device_classes import manifest, selector_attributes, whole_gpu_classes
from gpuyard.allocator.requests import class_filter, classes_by_resource
from gpuyard.allocator.resource_classes import needed_resources, resource_classes
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.resourceslices import build_slices
from gpuyard.kube.taint_rules import TaintRuleListing
from gpuyard.kubeletplugin.allocations import PreparedClaim
from gpuyard.kubeletplugin.dra.replica_limit import require_one_replica_per_container
from gpuyard.kubeletplugin.resourceclaim import AllocationResult
from gpuyard.kubeletplugin.resourceslice.devices import slice_devices
from gpuyard.kubeletplugin.resourceslice.feature_probe import ALL_FEATURES
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.simulator.partitions import write_mig
from gpuyard.vendors.registry import vendor_profiles

PROFILE = vendor_profiles()["nvidia"]
SHARED = "nvidia.com/gpu.shared"
HALF = "nvidia.com/mig-3g.40gb"
HALVES = [(9, 0, [3]), (9, 4, [3])]


def config(strategy="single", shared=None, flags=None, **time_slicing):
    body = {"version": "v1", "flags": {"migStrategy": strategy, **(flags or {})}}
    if shared:
        body["sharing"] = {"timeSlicing": {"resources": [{"name": shared, "replicas": 3}], **time_slicing}}
    return body


@pytest.fixture
def node(simulate, scanner):
    """Return the state of a node with two H100s, of which the first `partitioned` are cut in halves."""

    def state(partitioned, body):
        host = simulate("h100:2")
        for slot in SLOTS[:partitioned]:
            write_mig(host.root, slot, HALVES)
        return NodeState(
            AgentConfig(["nvidia"], default_device_plugin_config="any"),
            mode=Mode.DRA,
            gpus={"nvidia": scanner("nvidia", host).scan()},
            plugin_configs={"any": yaml.safe_dump(body).encode()},
            physical_gpus={},
            **dict.fromkeys(("layouts", "cordons", "external_allocations", "classes"), ()),
        )

    return state


def cluster_of(state):
    """Return the classes that the controller makes for the node's slices, and a snapshot with both."""
    slices = build_slices("node", PROFILE, slice_devices(state, PROFILE, ALL_FEATURES))
    devices = [device for item in slices for device in item["spec"]["devices"]]
    needed = needed_resources(selector_attributes(NVIDIA, device["attributes"]) for device in devices)
    classes = resource_classes(needed).added_to(whole_gpu_classes(["nvidia"]))
    stored = {each.name: manifest(each, extended=True) for each in classes}
    for item in stored.values():
        item["metadata"]["creationTimestamp"] = "2026"
    snapshot = Snapshot(stored, {"node": {"metadata": {"name": "node"}, "spec": {}}})
    snapshot.add_slices(slices, TaintRuleListing())
    return classes, snapshot


@pytest.mark.parametrize(
    ("partitioned", "body", "offered"),
    [
        (0, config(), {NVIDIA_GPU: 2}),
        (2, config(), {NVIDIA_GPU: 4}),
        (1, config(), {NVIDIA_GPU: 1}),
        (2, config("none"), {}),
        (1, config("mixed"), {NVIDIA_GPU: 1, HALF: 2}),
        (0, config(shared=NVIDIA_GPU), {NVIDIA_GPU: 6}),
        (0, config(shared=NVIDIA_GPU, renameByDefault=True), {SHARED: 6}),
        (2, config(shared=NVIDIA_GPU, renameByDefault=True), {SHARED: 12}),
        (1, config("mixed", HALF, renameByDefault=True), {NVIDIA_GPU: 1, f"{HALF}.shared": 6}),
    ],
)
def test_each_resource_has_as_many_devices_as_in_dp_mode(node, partitioned, body, offered):
    classes, snapshot = cluster_of(node(partitioned, body))
    free = Counter()
    for resource in classes_by_resource(snapshot):
        free[resource] = sum(row.free for row in availability_by_model(snapshot, resource))
    assert +free == offered
    resources = [each.resource for each in classes if each.resource]
    assert len(resources) == len(set(resources))
    for device in snapshot.all_devices():
        assert len(device.body["attributes"]) + len(device.body["capacity"]) <= 32
        assert class_filter(snapshot, NVIDIA)(device) == ("-mig-" not in device.body["name"])
        for each in classes:  # The controller's own test of a device agrees with the scheduler's CEL.
            attributes = selector_attributes(NVIDIA, device.body["attributes"])
            assert each.selects(attributes) == class_filter(snapshot, each.name)(device)


@pytest.mark.parametrize(("policy", "first_two"), [("distributed", 2), ("packed", 1)])
def test_the_first_replicas_are_on_different_gpus_unless_the_config_packs_them(node, policy, first_two):
    body = config(shared=NVIDIA_GPU, flags={"plugin": {"sharedDevicesAllocationPolicy": policy}})
    _, snapshot = cluster_of(node(0, body))
    assert len({device.slot for device in snapshot.devices["node"][:2]}) == first_two


def test_fail_requests_greater_than_one_refuses_only_a_new_container_with_several_replicas(node):
    state = node(0, config(shared=NVIDIA_GPU, failRequestsGreaterThanOne=True))
    gpus = slice_devices(state, PROFILE, ALL_FEATURES)[:2]
    generated = {"resource.kubernetes.io/extended-resource-claim": "true"}

    def prepare(requests, annotations=generated, state=state):
        results = [
            AllocationResult(request, PROFILE.device_name(gpu), False, False, None, ())
            for request, gpu in zip(requests, gpus, strict=True)
        ]
        claim = {"metadata": {"uid": "uid", "annotations": annotations}}
        require_one_replica_per_container(state, PROFILE, claim, results, gpus)

    with pytest.raises(GpuyardError, match="asks for 2 time-sliced replicas"):
        prepare("aa")
    prepare("ab")
    prepare("aa", annotations={})
    prepare("aa", state=replace(state, claims=[PreparedClaim(NVIDIA, "uid", None, None, ())]))
