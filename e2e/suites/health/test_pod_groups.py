"""A claim that is reserved for a PodGroup, and so names none of its pods.

Kubernetes 1.34 has no PodGroups. Its API server stores such a reservation, but its kubelet does not start the
pods, so the test binds them and prepares the claim.
"""

from e2e.sandbox.cluster_env import of_kind, serials
from e2e.sandbox.kubeapi import POLICIES, claims, pods
from e2e.sandbox.names import GPU
from e2e.sandbox.waiting import until_equal

GROUP = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "training", "uid": "1"}


def test_the_history_a_drain_and_teardown_find_the_pods_of_a_group(site, real):
    def add_pod(name, reference, **fields):
        main = {"name": "main", "image": "busybox:1.37", "command": ["sleep", "600"]}
        spec = {"containers": [main], "terminationGracePeriodSeconds": 0, **fields}
        spec["resourceClaims"] = [{"name": "gpu", **reference}]
        site.api.create(pods("default"), {"metadata": {"name": name}, "spec": spec})

    def add_bound_pod(name, claim_name):
        """Kubernetes 1.34 would add a bound pod to `reservedFor` if its spec named the claim itself."""
        add_pod(name, {"resourceClaimTemplateName": "template"}, nodeName=real.node.name)
        made = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": claim_name}]}
        site.api.patch(f"{pods('default')}/{name}/status", {"status": made})

    site.open()
    real.simulate("h100:2")
    real.start()
    site.wait_for_phases(real, "Ready", "Ready")
    claim = real.allocate("shared", GPU[0])
    site.api.patch(f"{claims('default')}/shared/status", {"status": {"reservedFor": [GROUP]}})
    add_bound_pod("worker", "shared")
    add_bound_pod("neighbour", "another")
    add_pod("waiting", {"resourceClaimName": "shared"}, schedulingGates=[{"name": "test"}])
    assert not real.prepare(claim).error
    held = site.history(lambda found: of_kind(found, "hold"), gpu=serials(real)[0])
    assert of_kind(held, "hold", "pod") == [("default/worker",)]

    # From here on the agent knows of no pod, as it does before the kubelet has got to one.
    real.unprepare(claim)
    site.api.delete(f"{POLICIES}/default")
    site.wait_for("Ready", "ClaimsInUse", "claims: default/waiting, default/worker")
    assert real.claim("shared")["status"]["reservedFor"] == [GROUP]
    site.kubectl_gpu("drain", serials(real)[0], "--reason=test", "--force", "--timeout=60")
    until_equal(lambda: site.names(pods("default")), ["neighbour", "waiting"])
    site.api.delete(f"{pods('default')}/waiting")
    site.wait_for("Ready", "ClaimsInUse", "claims: default/training (in podgroups, with no pod yet)")
