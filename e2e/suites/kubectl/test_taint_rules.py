"""DeviceTaintRules, which the real scheduler obeys and no slice shows."""

import json

import pytest

from e2e.sandbox.kubeapi import POLICIES
from e2e.sandbox.names import GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.node_env import request
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.kubectl.pods import is_held, remove, submit, wait_placed

RULES = "/apis/resource.k8s.io/v1alpha3/devicetaintrules"
TAINT = {"key": "example.com/repair", "value": "fan", "effect": "NoSchedule"}


def ask(site, *arguments, code=0, **env):
    return json.loads(site.kubectl_gpu(*arguments, "-ojson", code=code, **env).stdout)


def free(site, **env):
    rows = ask(site, "free", **env)["classes"]
    return [(row["free"], row["outOfService"]) for row in rows if row["class"] == NVIDIA]


def wait_for_count(site, wanted):
    until_equal(lambda: site.api.get(f"{POLICIES}/default")["status"]["gpus"], wanted)


def wait_until_the_scheduler_holds(site, asked):
    """It leaves the pod `held` there."""

    def holds():
        submit(site, "held", asked)
        return is_held(site, "held") or remove(site, "held")

    until("the scheduler to know of the rule", holds)


@pytest.fixture
def rig(site):
    rig = site.bare("h100:2,l4")
    rig.wait_for_offer(GPU[:3])
    site.wait_for_phases(rig, *["Ready"] * 3)
    wait_for_count(site, 3)
    return rig


def test_a_gpu_that_a_rule_taints_is_out_of_service_everywhere(site, rig):
    named = {"driver": NVIDIA, "pool": rig.node.name, "device": GPU[0]}
    site.add(RULES, "repair", spec={"deviceSelector": named, "taint": TAINT})
    site.add(RULES, "elsewhere", spec={"deviceSelector": {"driver": INTEL}, "taint": TAINT})
    wait_for_count(site, 2)
    assert free(site) == [(1, 1), (1, 0)]
    status = ask(site, "status")
    assert (status["states"], [(entry["slot"], entry["why"]) for entry in status["exceptions"]]) == (
        {"ready": 2, "tainted": 1},
        [(SLOTS[0], "the DeviceTaintRule repair keeps new pods off it")],
    )
    wait_until_the_scheduler_holds(site, request(count=3))
    found = ask(site, "explain", "held", code=3)
    assert found["cause"] == "DeviceTaints"
    assert found["message"].endswith("example.com/repair=fan:NoSchedule of the DeviceTaintRule repair.")
    remove(site, "held")

    tolerant = request(count=3, tolerations=[{"key": TAINT["key"], "operator": "Exists"}])
    submit(site, "unscheduled", tolerant, schedulerName="absent")
    assert ask(site, "explain", "unscheduled", code=3)["fits"]
    submit(site, "tolerant", tolerant)
    wait_placed(site, "tolerant")
    remove(site, "tolerant")

    # The scheduler applies a rule that has no selector to every device, whatever the API's reference says.
    site.add(RULES, "bare", spec={"taint": TAINT})
    wait_until_the_scheduler_holds(site, request())
    assert free(site) == [(0, 2), (0, 1)]
    wait_for_count(site, 0)
    remove(site, "held")

    # Only Kubernetes 1.34 selects by class or by CEL. The controller has no CEL library, and says so.
    site.api.delete(RULES)
    small = {"cel": {"expression": f"device.attributes['{NVIDIA}'].productName.contains('L4')"}}
    site.add(RULES, "small", spec={"deviceSelector": {"selectors": [small]}, "taint": TAINT})
    assert free(site) == [(2, 0), (0, 1)]
    noted = "ignores DeviceTaintRules that need CEL: small"
    site.wait_for("Ready", "Ready", noted)
    site.add(RULES, "by-class", spec={"deviceSelector": {"deviceClassName": NVIDIA}, "taint": TAINT})
    assert free(site) == [(0, 2), (0, 1)]
    wait_for_count(site, 0)


def test_a_caller_who_may_not_list_the_rules_gets_an_answer_that_says_so(site, rig):
    roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles"
    rules = [
        rule | {"resources": [name for name in rule["resources"] if name != "devicetaintrules"]}
        for rule in site.api.get(f"{roles}/gpuyard-on-call")["rules"]
    ]
    site.add(roles, "earlier-on-call", rules=rules)
    subjects = [{"kind": "ServiceAccount", "name": "gpuyard-monitor", "namespace": "gpuyard"}]

    def bind(role):
        reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role}
        site.add(f"{roles.removesuffix('s')}bindings", f"as-{role}", roleRef=reference, subjects=subjects)

    bind("earlier-on-call")
    caller = {
        "KUBECONFIG": str(site.cluster.write_kubeconfig("caller", site.cluster.token("gpuyard-monitor")))
    }
    site.add(RULES, "repair", spec={"deviceSelector": {"device": GPU[0]}, "taint": TAINT})
    submit(site, "unscheduled", request(count=3), schedulerName="absent")
    for arguments, code in ((["free"], 0), (["status"], 0), (["explain", "unscheduled"], 3)):
        assert "may not list DeviceTaintRules" in site.kubectl_gpu(*arguments, code=code, **caller).stdout
    assert not ask(site, "free", **caller)["exact"]
    bind("gpuyard-tenant")
    until_equal(lambda: free(site, **caller), [(1, 1), (1, 0)])
