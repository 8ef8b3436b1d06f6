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
    assert "--expect=nvidia=1" in validation_pod()["containers"][0]["args"]


def test_the_policys_stages_run_in_order_without_privilege_and_with_their_vendors_gpus():
    stages = [
        {
            "name": "any",
            "image": "a",
            "command": ["run"],
            "args": ["-v"],
            "env": [{"name": "N", "value": "1"}],
        },
        {"name": "media", "image": "b", "vendor": "intel"},
    ]
    context = FakeContext(resourceRegistration="dra", validation={"stages": stages})
    context.add_node()
    snapshot = FleetSnapshot.from_cache(context)
    gpus = [physical_gpu(partitioning=None, vendor=vendor).gpu for vendor in ("nvidia", "intel")]
    pod = pod_spec.pod_spec(snapshot, "node", "claim", gpus)
    built_in, first, second = pod["initContainers"] + pod["containers"]
    assert built_in["name"] == "validate"
    assert (first["command"], first["args"], first["env"]) == (["run"], ["-v"], stages[0]["env"])
    assert first["resources"]["claims"] == [{"name": "gpus"}]
    assert second["resources"]["claims"] == [{"name": "gpus", "request": "gpu-1"}]
    assert second["securityContext"]["runAsUser"] == 65532
    assert second["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert pod["automountServiceAccountToken"] is False
    (last,) = pod_spec.pod_spec(snapshot, "node", "claim", gpus[:1])["containers"]
    assert last["name"] == "stage-any"
