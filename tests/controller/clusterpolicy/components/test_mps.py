"""The pods that the controller runs for claims with MPS, and the claims of those pods."""

from e2e.sandbox.names import NVIDIA
from gpuyard.controller.clusterpolicy import mps_allocator
from gpuyard.controller.clusterpolicy.components import mps as mps_component
from gpuyard.kube import kinds
from tests.controller.clusterpolicy.builders import node, snapshot, spec


def plan(*, allowed, running=()):
    made = {kinds.DAEMON_SET: [{"metadata": {"name": f"gpuyard-mps-{uid}"}} for uid in running]}
    claims = frozenset((uid, NVIDIA, "node") for uid in ("new", "old"))
    policy = spec(nvidia={"allowMPS": True}) if allowed else spec()
    return mps_component.plan(snapshot(policy, made, nodes=node("node"), mps_claims=claims))


def test_by_default_a_claim_gets_no_pod():
    refused = plan(allowed=False)
    assert refused.objects == []
    assert refused.condition.reason == "NotAllowed"
    assert refused.condition.is_error is False
    assert "nvidia.allowMPS" in refused.condition.message


def test_a_claim_that_has_a_pod_keeps_it_when_mps_is_not_allowed():
    template, daemon_set = plan(allowed=False, running=["old"]).objects
    assert [template, daemon_set] == plan(allowed=True).objects[2:]
    # An earlier release's DaemonSet has the same name and selector, so its pod is not replaced.
    assert daemon_set["metadata"]["name"] == "gpuyard-mps-old"
    assert daemon_set["spec"]["updateStrategy"] == {"type": "OnDelete"}
    assert daemon_set["spec"]["selector"]["matchLabels"] == {
        "app.kubernetes.io/name": "gpuyard-mps",
        "app.kubernetes.io/instance": "old",
    }


def test_a_users_copy_of_an_mps_pods_claim_is_not_allocated():
    metadata = plan(allowed=True).objects[0]["spec"]["metadata"] | {"name": "gpus", "resourceVersion": "1"}
    found = [
        mps_allocator.PendingClaim.from_object("gpuyard", {"metadata": metadata | {"namespace": namespace}})
        for namespace in ("gpuyard", "team-a")
    ]
    assert found == [mps_allocator.PendingClaim("gpus", "1", "new"), None]
