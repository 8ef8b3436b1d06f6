"""Which pods count as the consumers of a claim's devices."""

from gpuyard.api.labels import MANAGED_BY
from gpuyard.kube.consumers import ClaimAllocation, consumers_of

POD = {"resource": "pods", "name": "train", "uid": "1"}
GROUP = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "team", "uid": "2"}


def claim(reserved_for, labels=None, **result):
    results = [{"driver": "gpu.test", "pool": "node", "device": "gpu-0", **result}]
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": [reserved_for]}
    metadata = {"namespace": "a", "name": "gpus", "labels": labels or {}}
    return ClaimAllocation.from_object({"metadata": metadata, "status": status})


def pod(name, uid):
    spec = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpus"}]}
    return {f"a/{name}": {"metadata": {"namespace": "a", "name": name, "uid": uid}, "spec": spec}}


def test_a_reserved_pod_counts_before_it_has_been_seen():
    (consumer,) = consumers_of([claim(POD)], {})
    assert consumer.name == "a/train"
    assert consumer.node == "node"
    assert consumer.devices == {("gpu.test", "node", "gpu-0")}


def test_a_new_pod_under_the_reserved_name_does_not_count():
    assert consumers_of([claim(POD)], pod("train", "another")) == []


def test_a_groups_pods_are_found_by_the_claims_name():
    assert [consumer.name for consumer in consumers_of([claim(GROUP)], pod("worker", "3"))] == ["a/worker"]


def test_admin_access_occupies_nothing():
    assert consumers_of([claim(POD, adminAccess=True)], {}) == []


def test_our_own_admin_pod_still_needs_an_agent():
    (consumer,) = consumers_of([claim(POD, MANAGED_BY, adminAccess=True)], {}, every_reservation=True)
    assert consumer.ours


def test_a_group_without_pods_still_needs_an_agent():
    (consumer,) = consumers_of([claim(GROUP)], {}, every_reservation=True)
    assert consumer.name == "a/team (in podgroups, with no pod yet)"
