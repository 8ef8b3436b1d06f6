"""The causes that the allocator finds on a small fleet."""

import pytest

from gpuyard.allocator.availability import Availability, availability_by_model
from gpuyard.allocator.device import Device
from gpuyard.allocator.diagnosis import Cause, diagnose
from gpuyard.allocator.errors import MissingClass
from gpuyard.allocator.requests import pod_requests
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.health import CORDONED_TAINT

DRIVER = "gpu.nvidia.com"


@pytest.fixture
def fleet():
    """Two nodes, each with two L4s that are on different NUMA nodes."""
    device_class = {"metadata": {"name": DRIVER, "creationTimestamp": "2026"}, "spec": {}}
    nodes = {name: {"metadata": {"name": name}, "spec": {}} for name in ("node-0", "node-1")}
    snapshot = Snapshot({DRIVER: device_class}, nodes)
    for node in nodes:
        for index in range(2):
            attributes = {"productName": {"string": "L4"}, "numa": {"int": index}}
            snapshot.add(Device(DRIVER, node, node, {"name": f"gpu-{index}", "attributes": attributes}))
    return snapshot


def explain(fleet, count=1, constraints=(), device_class=DRIVER, admin_access=False, **pod):
    exactly = {"deviceClassName": device_class, "count": count, "adminAccess": admin_access}
    claim = {"devices": {"requests": [{"name": "gpu", "exactly": exactly}], "constraints": constraints}}
    return diagnose(fleet, pod_requests(fleet, {"claim": claim}, {}), pod)


def allocate_all(fleet):
    for device in fleet.all_devices():
        fleet.mark_allocated(device)


def test_a_request_that_fits_names_its_node(fleet):
    assert explain(fleet, count=2).message == "The pod's devices are available on node-0."


def test_free_devices_on_different_nodes_are_too_few(fleet):
    for devices in fleet.devices.values():
        fleet.mark_allocated(devices[0])
    diagnosis = explain(fleet, count=2)
    assert diagnosis.cause is Cause.TOO_FEW
    assert diagnosis.message == (
        f"The pod needs 2 devices of {DRIVER} on one node. "
        "4 devices match: 2 in use, 2 free (at most 1 on any node)."
    )


def test_a_full_fleet_is_all_in_use(fleet):
    allocate_all(fleet)
    assert explain(fleet).cause is Cause.ALL_IN_USE


def test_admin_access_fits_on_devices_that_are_in_use(fleet):
    allocate_all(fleet)
    assert explain(fleet, count=2, admin_access=True).fits


@pytest.mark.parametrize(
    ("kind", "cause"), [("matchAttribute", Cause.CONSTRAINT), ("distinctAttribute", Cause.NONE)]
)
def test_a_constraint_compares_the_chosen_devices(fleet, kind, cause):
    assert explain(fleet, count=2, constraints=[{kind: f"{DRIVER}/numa"}]).cause is cause


def test_cordoned_devices_are_out_of_service(fleet):
    for device in fleet.all_devices():
        device.body["taints"] = [{"key": CORDONED_TAINT, "effect": "NoSchedule"}]
    assert explain(fleet).cause is Cause.CORDONED


def test_a_cordoned_node_counts_as_tainted(fleet):
    for node in fleet.nodes.values():
        node["spec"]["unschedulable"] = True
    diagnosis = explain(fleet)
    assert diagnosis.cause is Cause.NODE_TAINTS
    assert "node.kubernetes.io/unschedulable:NoSchedule" in diagnosis.message


def test_a_node_selector_can_rule_out_every_node(fleet):
    assert explain(fleet, nodeSelector={"pool": "none"}).cause is Cause.NODE_SELECTOR


def test_a_misspelt_class_gets_a_suggestion(fleet):
    with pytest.raises(MissingClass, match=f"did you mean {DRIVER}"):
        explain(fleet, device_class="gpu.nvidia.con")


def test_the_free_devices_of_a_cordoned_node_are_not_available(fleet):
    fleet.nodes["node-0"]["spec"]["unschedulable"] = True
    fleet.mark_allocated(fleet.devices["node-1"][0])
    assert availability_by_model(fleet, DRIVER) == [
        Availability(
            "L4", free=1, in_use=1, out_of_service=2, largest_request=1, largest_request_node="node-1"
        )
    ]
