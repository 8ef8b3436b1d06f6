"""The sandbox's API server has GKE's rule: a pod of a system priority class needs a ResourceQuota."""

import pytest
import yaml

from e2e.sandbox import chart, programs
from e2e.sandbox.kubeapi import AGENTS, Refused, pods
from e2e.sandbox.waiting import until

QUOTA = "/api/v1/namespaces/gpuyard/resourcequotas/gpuyard-priority"
CRITICAL = "--set=controller.priorityClassName=system-cluster-critical"


def quotas(*flags):
    """Return the chart's ResourceQuotas, by the Helm hook that each belongs to."""
    programs.install()
    text = chart.render(chart.WITH_HOOKS, *flags)
    return {
        item["metadata"].get("annotations", {}).get("helm.sh/hook"): item
        for item in yaml.safe_load_all(text)
        if item and item["kind"] == "ResourceQuota"
    }


def classes(quota):
    return quota["spec"]["scopeSelector"]["matchExpressions"][0]["values"]


def test_a_refusal_is_named_until_the_charts_quota_lets_the_agents_in(env):
    quota = quotas()[None]
    env.callback(env.cluster.kubectl, "apply", "--filename=-", input=yaml.safe_dump(quota))
    env.api.delete(QUOTA)
    env.add_node_object("refusing", {"kubernetes.io/os": "linux"})
    env.controller.start()
    env.controller.create_policy()
    for condition in ("AgentReady", "Ready"):
        said = env.controller.wait_for_condition(
            condition, "FailedCreate", "insufficient quota to match these scopes"
        )["message"]
        assert "the DaemonSet gpuyard-agent" in said
        assert "priorityQuota" in said

    env.api.create(QUOTA.rpartition("/")[0], quota)
    # A change to the DaemonSet ends the pause that its controller takes after a failure.
    env.api.patch(AGENTS, {"metadata": {"annotations": {"try": "again"}}})
    env.controller.wait_for_condition("AgentReady", "RollingOut", "0 of 1 agents")


def test_the_upgrade_hook_is_admitted_by_a_quota_of_its_own(env):
    found = quotas(CRITICAL)
    assert classes(found[None]) == ["system-node-critical", "system-cluster-critical"]
    spec = {"priorityClassName": "system-cluster-critical", "containers": [{"name": "a", "image": "none"}]}

    def create_pod():
        return env.api.create(pods("gpuyard"), {"metadata": {"name": "hook"}, "spec": spec}, dryRun="All")

    with pytest.raises(Refused, match="insufficient quota"):
        create_pod()
    env.add_object(QUOTA.rpartition("/")[0], "gpuyard-crds", spec=found["pre-upgrade"]["spec"])
    until("the pod to be admitted", create_pod)


@pytest.mark.parametrize(
    ("flag", "made"),
    [
        ("--set=priorityQuota=false", False),
        ("--set=agent.priorityClassName=", False),
        ("--namespace=default", False),
        ("--set=priorityQuota=null", True),
    ],
)
def test_no_quota_is_made_where_it_is_unwanted_or_would_serve_anybody(flag, made):
    assert bool(quotas(flag)) == made
