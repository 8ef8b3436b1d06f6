"""The pod annotation, in a cluster whose admission policy rejects it."""

from e2e.sandbox.kubeapi import pods
from e2e.sandbox.waiting import until

ADMISSION = "/apis/admissionregistration.k8s.io/v1"
NAME = "no-devices-annotation"
ANNOTATION = "dgxc.nvidia.com/devices"


def test_a_rejection_with_the_status_forbidden_is_not_counted_as_a_failure(env, real_node):
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["pods"],
    }
    validation = {
        "expression": f"!('{ANNOTATION}' in object.metadata.?annotations.orValue({{}}))",
        "reason": "Forbidden",
    }
    for plural, spec in (
        (
            "validatingadmissionpolicies",
            {"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]},
        ),
        ("validatingadmissionpolicybindings", {"policyName": NAME, "validationActions": ["Deny"]}),
    ):
        env.api.create(f"{ADMISSION}/{plural}", {"metadata": {"name": NAME}, "spec": spec})
        env.callback(env.api.delete, f"{ADMISSION}/{plural}/{NAME}")
    trial = {
        "metadata": {"name": "trial", "annotations": {ANNOTATION: "{}"}},
        "spec": {"containers": [{"name": "main", "image": "none"}]},
    }

    def is_enforced():
        response = env.api.send("POST", pods("default"), trial, {"dryRun": "All"}, allow=403)
        return NAME in response.text

    until("the policy to be enforced", is_enforced)
    env.controller.start_with_policy()
    real_node.simulate("l4")
    real_node.start_agent()
    real_node.run_pod("train")
    assert "cannot annotate the pod" in real_node.wait_for_event("PodAnnotationFailing")
    assert real_node.metric_values("metadata_collector_pod_mapper_failures_total") == [0]
