"""What a validation pod asks for."""

import pytest

from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.validation import pod_spec
from tests.controller.maintenance.fake_cluster import FakeContext, physical_gpu

RDMA = "rdma/hca"


def validation_pod(allocatable=None, **policy):
    context = FakeContext(**policy)
    context.add_node(allocatable=allocatable or {})
    gpu = physical_gpu(partitioning=None).gpu
    return pod_spec.pod_spec(FleetSnapshot.from_cache(context), "node", "claim", [gpu])


def test_it_gets_the_rdma_resource_of_a_node_that_has_it():
    (container,) = validation_pod({RDMA: "4"}, validation={"rdmaResource": RDMA})["containers"]
    assert container["resources"]["limits"] == {RDMA: 1}
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]


def test_it_stays_unprivileged_on_a_node_that_lacks_the_rdma_resource():
    (container,) = validation_pod(validation={"rdmaResource": RDMA})["containers"]
    assert container["resources"]["limits"] == {}
    assert container["securityContext"]["runAsNonRoot"] is True


@pytest.mark.parametrize(
    ("mode", "resources"),
    [
        ("dra", {"limits": {}, "claims": [{"name": "gpus"}]}),
        ("dp", {"limits": {"nvidia.com/gpu": 1}, "claims": []}),
    ],
)
def test_it_asks_for_its_gpus_as_any_pod_does_in_that_mode(mode, resources):
    (container,) = validation_pod(resourceRegistration=mode)["containers"]
    assert container["resources"] == resources


def test_the_pod_says_which_vendors_it_tests():
    assert pod_spec.tested_vendors({"spec": validation_pod()}) == ["nvidia"]
