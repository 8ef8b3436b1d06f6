"""A claim that is reserved for a PodGroup, and so names none of its pods.

Kubernetes 1.34 has no PodGroups. Its API server stores such a reservation, but its kubelet does not start the
pods, so the test binds them and prepares the claim.
"""

from e2e.sandbox.controller_env import entries_of_kind
from e2e.sandbox.kubeapi import POLICIES, claims, pods
from e2e.sandbox.names import GPU
from e2e.sandbox.waiting import until_equal
from e2e.suites.scenario import Scenario

GROUP = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "training", "uid": "1"}


class TestPodGroupClaim(Scenario):
    def test_the_history_finds_the_groups_pods(self, env, real_node):
        def add_pod(name, reference, **fields):
            main = {"name": "main", "image": "busybox:1.37", "command": ["sleep", "600"]}
            spec = {"containers": [main], "terminationGracePeriodSeconds": 0, **fields}
            spec["resourceClaims"] = [{"name": "gpu", **reference}]
            env.api.create(pods("default"), {"metadata": {"name": name}, "spec": spec})

        def add_bound_pod(name, claim_name):
            """Kubernetes 1.34 would add a bound pod to `reservedFor` if its spec named the claim itself."""
            add_pod(name, {"resourceClaimTemplateName": "template"}, nodeName=real_node.name)
            made = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": claim_name}]}
            env.api.patch(f"{pods('default')}/{name}/status", {"status": made})

        env.controller.start_with_policy()
        real_node.simulate("h100:2")
        real_node.start_agent()
        real_node.wait_for_phases("Ready", "Ready")
        self.claim = real_node.allocate("shared", GPU[0])
        env.api.patch(f"{claims('default')}/shared/status", {"status": {"reservedFor": [GROUP]}})
        add_bound_pod("worker", "shared")
        add_bound_pod("neighbour", "another")
        add_pod("waiting", {"resourceClaimName": "shared"}, schedulingGates=[{"name": "test"}])
        assert not real_node.prepare(self.claim).error
        history = env.controller.history(
            lambda found: entries_of_kind(found, "hold"), gpu=real_node.serials()[0]
        )
        assert entries_of_kind(history, "hold", "pod") == [("default/worker",)]

    def test_teardown_waits_for_the_groups_pods(self, env, real_node):
        # From here on the agent knows of no pod, as it does before the kubelet has got to one.
        real_node.unprepare(self.claim)
        env.api.delete(f"{POLICIES}/default")
        env.controller.wait_for_condition("Ready", "ClaimsInUse", "claims: default/waiting, default/worker")
        assert real_node.claim("shared")["status"]["reservedFor"] == [GROUP]

    def test_a_drain_evicts_the_groups_bound_pods(self, env, real_node):
        env.kubectl_gpu("drain", real_node.serials()[0], "--reason=test", "--force", "--timeout=60")
        until_equal(lambda: env.names(pods("default")), ["neighbour", "waiting"])

    def test_teardown_waits_for_a_group_with_no_pod(self, env):
        env.api.delete(f"{pods('default')}/waiting")
        env.controller.wait_for_condition(
            "Ready", "ClaimsInUse", "claims: default/training (in podgroups, with no pod yet)"
        )
