"""The plugin takes DeviceTaintRules into account, which the real scheduler obeys and no slice shows."""

import json

import pytest

from e2e.sandbox.kubeapi import POLICIES
from e2e.sandbox.manifests import request
from e2e.sandbox.names import GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.kubectl.pods import is_held, remove, submit, wait_placed
from e2e.suites.scenario import Scenario

RULES = "/apis/resource.k8s.io/v1alpha3/devicetaintrules"
TAINT = {"key": "example.com/repair", "value": "fan", "effect": "NoSchedule"}


def ask(env, *arguments, code=0, **variables):
    return json.loads(env.kubectl_gpu(*arguments, "-ojson", code=code, **variables).stdout)


def free(env, **variables):
    rows = ask(env, "free", **variables)["classes"]
    return [(row["free"], row["outOfService"]) for row in rows if row["class"] == NVIDIA]


def wait_for_count(env, wanted):
    until_equal(lambda: env.api.get(f"{POLICIES}/default")["status"]["gpus"], wanted)


def wait_until_unschedulable(env, asked):
    """Submit the pod `pending` until the scheduler refuses it, and leave it there."""

    def is_refused():
        submit(env, "pending", asked)
        return is_held(env, "pending") or remove(env, "pending")

    until("the scheduler to know of the rule", is_refused)


@pytest.fixture(scope="class")
def node(env):
    node = env.add_schedulable_node("h100:2,l4")
    node.wait_for_devices(GPU[:3])
    node.wait_for_phases(*["Ready"] * 3)
    wait_for_count(env, 3)
    return node


class TestDeviceTaintRules(Scenario):
    def test_a_tainted_gpu_is_out_of_service(self, env, node):
        named = {"driver": NVIDIA, "pool": node.name, "device": GPU[0]}
        env.add_object(RULES, "repair", spec={"deviceSelector": named, "taint": TAINT})
        env.add_object(RULES, "elsewhere", spec={"deviceSelector": {"driver": INTEL}, "taint": TAINT})
        wait_for_count(env, 2)
        assert free(env) == [(1, 1), (1, 0)]
        status = ask(env, "status")
        assert status["states"] == {"ready": 2, "tainted": 1}
        assert [(entry["slot"], entry["why"]) for entry in status["exceptions"]] == [
            (SLOTS[0], "the DeviceTaintRule repair keeps new pods off it")
        ]

    def test_explain_names_the_rule(self, env):
        wait_until_unschedulable(env, request(count=3))
        found = ask(env, "explain", "pending", code=3)
        assert found["cause"] == "DeviceTaints"
        assert found["message"].endswith("example.com/repair=fan:NoSchedule of the DeviceTaintRule repair.")
        remove(env, "pending")

    def test_a_claim_that_tolerates_the_taint_fits(self, env):
        tolerant = request(count=3, tolerations=[{"key": TAINT["key"], "operator": "Exists"}])
        submit(env, "unscheduled", tolerant, schedulerName="absent")
        assert ask(env, "explain", "unscheduled", code=3)["fits"]
        submit(env, "tolerant", tolerant)
        wait_placed(env, "tolerant")
        remove(env, "tolerant")

    def test_a_rule_with_no_selector_taints_every_gpu(self, env):
        # The scheduler applies a rule that has no selector to every device, despite the API reference.
        env.add_object(RULES, "bare", spec={"taint": TAINT})
        wait_until_unschedulable(env, request())
        assert free(env) == [(0, 2), (0, 1)]
        wait_for_count(env, 0)
        remove(env, "pending")

    def test_the_policy_says_that_it_ignores_a_cel_rule(self, env):
        # Only Kubernetes 1.34 selects by class or by CEL. The controller has no CEL library, and says so.
        env.api.delete(RULES)
        small = {"cel": {"expression": f"device.attributes['{NVIDIA}'].productName.contains('L4')"}}
        env.add_object(RULES, "small", spec={"deviceSelector": {"selectors": [small]}, "taint": TAINT})
        assert free(env) == [(2, 0), (0, 1)]
        noted = "ignores DeviceTaintRules that need CEL: small"
        env.controller.wait_for_condition("Ready", "Ready", noted)

    def test_a_rule_can_select_by_class(self, env):
        env.add_object(
            RULES, "by-class", spec={"deviceSelector": {"deviceClassName": NVIDIA}, "taint": TAINT}
        )
        assert free(env) == [(0, 2), (0, 1)]
        wait_for_count(env, 0)


def test_a_caller_who_may_not_list_the_rules_gets_an_answer_that_says_so(env, node):
    roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles"
    rules = [
        rule | {"resources": [name for name in rule["resources"] if name != "devicetaintrules"]}
        for rule in env.api.get(f"{roles}/gpuyard-on-call")["rules"]
    ]
    env.add_object(roles, "earlier-on-call", rules=rules)
    subjects = [{"kind": "ServiceAccount", "name": "gpuyard-monitor", "namespace": "gpuyard"}]

    def bind(role):
        reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role}
        env.add_object(
            f"{roles.removesuffix('s')}bindings", f"as-{role}", roleRef=reference, subjects=subjects
        )

    bind("earlier-on-call")
    caller = {"KUBECONFIG": str(env.cluster.write_kubeconfig("caller", env.cluster.token("gpuyard-monitor")))}
    env.add_object(RULES, "repair", spec={"deviceSelector": {"device": GPU[0]}, "taint": TAINT})
    submit(env, "unscheduled", request(count=3), schedulerName="absent")
    for arguments, code in ((["free"], 0), (["status"], 0), (["explain", "unscheduled"], 3)):
        assert "may not list DeviceTaintRules" in env.kubectl_gpu(*arguments, code=code, **caller).stdout
    assert not ask(env, "free", **caller)["exact"]
    bind("gpuyard-tenant")
    until_equal(lambda: free(env, **caller), [(1, 1), (1, 0)])
