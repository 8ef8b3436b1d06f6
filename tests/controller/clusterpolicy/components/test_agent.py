"""The controller's pure parts, for what the sandbox cannot show."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from e2e.sandbox.names import NVIDIA, NVIDIA_GPU
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.cache import managed_kinds
from gpuyard.controller.cache.views import AgentPod, CrdView, NodeView
from gpuyard.controller.clusterpolicy.components import (
    agent,
    agent_pod,
    agent_scheduling,
    builtin_device_classes,
    kueue_quotas,
    nfd,
)
from gpuyard.controller.clusterpolicy.ignored_fields import ignored_fields
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import Installation
from gpuyard.controller.kueue.config import KueueConfig
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from gpuyard.kube import kinds
from tests.support.policies import node_affinity


def spec(**fields):
    return PolicySpec.model_validate({"resourceRegistration": "dra"} | fields)


def snapshot(policy=None, made=None, **fields):
    made = dict.fromkeys(managed_kinds.MANAGED_KINDS, ()) if made is None else made
    return Snapshot(policy or spec(), Installation("gpuyard", "image"), made, **fields)


def node(name, ready=True, **gpus):
    return {name: NodeView(name, {}, ready, Decimal(1), Decimal(1), gpus)}


def config(text):
    return KueueConfig.of({"data": {"controller_manager_config.yaml": text}})


@pytest.mark.parametrize(
    ("fields", "level"),
    [
        ({}, "info"),
        ({"logLevel": 0}, "warning"),
        ({"logLevel": 0, "dp": {"logLevel": 1}, "dra": {"logLevel": 0}}, "warning"),
        ({"logLevel": 0, "dp": {"logLevel": 2}}, "info"),
        ({"dra": {"logLevel": 3}}, "debug"),
    ],
)
def test_no_default_hides_the_log_level_that_is_asked_for(fields, level):
    assert f"--log-level={level}" in agent_pod.arguments(spec(**fields))


@given(st.integers(0, 10**15), st.integers(1, 32))
def test_shares_add_up_differ_by_one_at_most_and_favour_the_first(total, count):
    shares = [kueue_quotas.share(total, position, count) for position in range(count)]
    assert (sum(shares), shares[0] - shares[-1] <= 1, shares) == (total, True, sorted(shares, reverse=True))


@pytest.mark.parametrize("gate", [True, False])
def test_a_device_plugins_gpus_count_for_the_class_that_kueue_charges_them_to(gate):
    mapped = KueueConfig({NVIDIA: "gpus"})
    seen = snapshot(nodes=node("a", **{NVIDIA_GPU: 4}), kueue_config=mapped, extended_resources=gate)
    assert kueue_quotas.gpu_quotas(seen).totals == {"gpus" if gate else NVIDIA_GPU: 4}


def test_kueues_configuration_reads_the_same_with_a_bom_and_crlf_and_only_counts_are_mappings():
    text = (
        "resources:\n  deviceClassMappings:\n  - {name: a, deviceClassNames: [x, y]}\n"
        "  - {name: b, deviceClassNames: [z], sources: [{counter: {}}]}\n"
    )
    assert config(text) == config("\ufeff" + text.replace("\n", "\r\n")) == KueueConfig({"x": "a", "y": "a"})


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a: [secret", "is not valid YAML at line 1"),
        ("[" * 10**5, "nests more than 32 deep"),
        ("secret", "controller_manager_config.yaml does not have the form"),
        (
            "resources: {deviceClassMappings: [{name: a secret}]}",
            "resources.deviceClassMappings.0.name does not",
        ),
    ],
    ids=["syntax", "depth", "scalar", "name"],
)
def test_a_bad_kueue_configuration_is_named_and_not_quoted(text, problem):
    assert (problem in config(text).problem, "secret" in config(text).problem) == (True, False)


def test_fields_with_no_effect_are_named_when_set_and_so_are_a_later_releases():
    assert ignored_fields(spec(dra={"manageBinding": False}, dp={"allowIDs": []}), ["dra"]) == {}
    later = spec(
        vendors=["nvidia"],
        dp={"denyIDs": ["0x4626"], "affinity": {"podAffinity": {"a": 1}}, "new": 1},
        amd={},
    )
    assert list(ignored_fields(later, ["dra"])) == [
        "spec.amd",
        "spec.dp.affinity",
        "spec.dp.denyIDs",
        "spec.dp.new",
    ]


def test_an_affinity_is_passed_on_without_what_needs_a_loaded_driver():
    needs = {"key": "nvidia.com/gpu.product", "operator": "In", "values": ["H100"]}
    avoids = {"key": "nvidia.com/gpu.count", "operator": "DoesNotExist"}

    policy = spec(dra={"affinity": node_affinity(needs, avoids)})
    anywhere = {"key": "kubernetes.io/os", "operator": "Exists"}
    assert agent_scheduling.scheduling_fields(snapshot(policy))["affinity"] == node_affinity(anywhere, avoids)
    assert list(agent_scheduling.ignored_selectors(policy)) == ["spec.dra.affinity[nvidia.com/gpu.product]"]


@pytest.mark.parametrize(
    ("node_ready", "waiting", "reason"),
    [(False, None, "AgentsReady"), (True, None, "RollingOut"), (True, "ImagePullBackOff", "AgentsFailing")],
)
def test_an_agent_that_is_not_ready_counts_unless_its_node_is_down(node_ready, waiting, reason):
    counts = {"desiredNumberScheduled": 2, "numberReady": 1, "updatedNumberScheduled": 2}
    stored = agent.plan(snapshot()).objects[0] | {"status": counts | {"observedGeneration": 1}}
    stored["metadata"]["generation"] = 1
    pods = [AgentPod("a", True, False, None), AgentPod("b", False, False, waiting)]
    seen = snapshot(made={kinds.DAEMON_SET: [stored]}, nodes=node("a") | node("b", node_ready), agents=pods)
    verdict = agent.plan(seen).condition
    assert (verdict.reason, "; b: " in verdict.message) == (reason, node_ready)


def test_dra_on_a_cluster_without_it_is_a_condition_and_dp_there_is_not():
    assert builtin_device_classes.plan(snapshot(made={})).condition.reason == "DRAUnavailable"
    assert builtin_device_classes.plan(snapshot(spec(resourceRegistration="dp"), made={})).condition is None


def test_the_rule_goes_into_our_namespace_where_nfds_are_namespaced():
    name = "nodefeaturerules.nfd.k8s-sigs.io"
    definitions = {name: CrdView(name, 1, True, True, frozenset())}
    (rule,) = nfd.plan(
        snapshot(spec(useNFDLabeling=True, vendors=["nvidia"]), crds=definitions)
    ).objects
    assert rule["metadata"]["namespace"] == "gpuyard"
    assert [entry["name"] for entry in rule["spec"]["rules"]] == ["gpuyard.pci", "nvidia.pci"]


def test_the_rule_stays_while_the_stored_daemon_set_still_selects_by_its_label():
    selecting = {kinds.DAEMON_SET: agent.plan(snapshot(spec(useNFDLabeling=True))).objects}
    assert (nfd.plan(snapshot(made=selecting)).frozen, nfd.plan(snapshot()).frozen) == (True, False)


@pytest.mark.parametrize(
    ("operator", "values", "key", "admitted"),
    [
        ("In", ["4"], "size", True),
        ("NotIn", ["4"], "size", False),
        ("NotIn", ["4"], "absent", True),
        ("DoesNotExist", [], "size", False),
        ("Gt", ["3"], "size", True),
        ("Lt", ["3"], "size", False),
        ("Lt", ["3"], "absent", False),
    ],
)
def test_a_node_affinity_is_read_as_kubernetes_reads_it(operator, values, key, admitted):
    pod = {"affinity": node_affinity({"key": key, "operator": operator, "values": values})}
    assert is_schedulable_on(pod, NodeView("a", {"size": "4"}, True, Decimal(), Decimal(), {})) == admitted


def agent_template(access):
    installation = Installation("gpuyard", "image", driver_access=access)
    return agent.plan(Snapshot(spec(resourceRegistration="none"), installation, {})).objects[-1]["spec"][
        "template"
    ]


def test_a_runtime_class_or_the_nri_plugin_is_asked_for_the_driver_and_for_no_gpu():
    by_class = agent_template({"runtimeClassName": "nvidia"})
    by_nri = agent_template({"runtimeClassName": "nvidia", "nriPlugin": {"enabled": True}})
    assert (by_class["spec"]["runtimeClassName"], by_class["metadata"]["annotations"]) == ("nvidia", {})
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in by_class["spec"]["containers"][0]["env"]
    assert by_nri["metadata"]["annotations"] == {
        "nvidia.cdi.k8s.io/container.agent": "management.nvidia.com/gpu=all"
    }
    assert "runtimeClassName" not in by_nri["spec"]
    for template, injected in ((by_class, True), (by_nri, True), (agent_template({}), False)):
        (container,) = template["spec"]["containers"]
        assert ("--injected-driver" in container["args"], container["resources"]) == (injected, {})
