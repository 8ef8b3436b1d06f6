"""Which RuntimeClasses the controller wants, and with which handler."""

from dataclasses import replace

import pytest

from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.clusterpolicy.component import WAITING_FOR_CACHE
from gpuyard.controller.clusterpolicy.components import driver_injection, runtime_classes, runtimes
from gpuyard.controller.clusterpolicy.ignored_fields import ignored_fields
from gpuyard.controller.config import Installation
from gpuyard.controller.maintenance.runtime_rollout import uses_our_toolkit
from gpuyard.kube.kinds import DAEMON_SET, RUNTIME_CLASS
from tests.controller.clusterpolicy.builders import snapshot, spec
from tests.support.runtime_classes import NAMES, gpu_node, runtime_class

TOOLKIT = {"configure": ["containerd"], "toolkitImage": "toolkit:1"}
WITHOUT_TOOLKIT = dict.fromkeys(NAMES, "runc")
WITH_TOOLKIT = {name: name for name in NAMES}


def cluster(policy=None, nodes=(), stored=None, daemon_sets=(), **fields):
    classes = [runtime_class(name, handler, ours=True) for name, handler in (stored or {}).items()]
    views = {node["metadata"]["name"]: NodeView.from_object(node) for node in nodes}
    return snapshot(policy, {RUNTIME_CLASS: classes, DAEMON_SET: daemon_sets}, nodes=views, **fields)


def handlers(plan):
    return {item["metadata"]["name"]: item["handler"] for item in plan.objects}


def wanted(*arguments, **fields):
    return handlers(runtime_classes.plan(cluster(*arguments, **fields)))


@pytest.mark.parametrize(
    ("reported", "handler"),
    [
        ([], "runc"),
        ([[]], "runc"),
        ([["", "crun"]], "crun"),
        ([["", "crun", "runc"], []], "runc"),
        ([["crun", "runc"], ["crun"]], "crun"),
        ([["nvidia", "runc"]], "runc"),
        ([["nvidia", "runc"], ["nvidia", "crun"]], "runc"),
        ([["", "nvidia"]], "nvidia"),
    ],
)
def test_the_handler_is_one_that_the_gpu_nodes_have(reported, handler):
    nodes = [gpu_node(f"node-{index}", *names) for index, names in enumerate(reported)]
    assert wanted(nodes=nodes) == dict.fromkeys(NAMES, handler)


def test_nodes_without_gpus_decide_only_until_one_with_gpus_is_known():
    others = [gpu_node(name, "crun", labels={}) for name in "ab"]
    assert wanted(nodes=others)["nvidia"] == "crun"
    assert wanted(nodes=[*others, gpu_node("c", "runc")])["nvidia"] == "runc"


def test_a_handler_that_serves_as_well_as_any_other_stays():
    stored = dict.fromkeys(NAMES, "crun")
    assert wanted(nodes=[gpu_node("a", "runc", "crun")], stored=stored) == stored


def test_the_nodes_of_a_mixed_fleet_that_lack_the_handler_are_named():
    assert runtime_classes.plan(cluster(nodes=[gpu_node("a")])).condition is None
    nodes = [gpu_node("a"), gpu_node("b", "runc"), gpu_node("odd", "crun")]
    condition = runtime_classes.plan(cluster(nodes=nodes)).condition
    assert condition.reason == "HandlerMissing"
    assert "on odd, whose container runtime lacks the handler runc" in condition.message


def test_somebody_elses_class_is_not_wanted():
    assert list(wanted(foreign_runtime_classes={"nvidia"})) == ["nvidia-cdi", "nvidia-legacy"]


def test_our_classes_make_way_for_the_gpu_operator():
    assert wanted(stored=WITHOUT_TOOLKIT, has_gpu_operator=True) == {}
    assert runtime_classes.plan(cluster(has_gpu_operator=None)) is WAITING_FOR_CACHE


@pytest.mark.parametrize(
    "fields", [{"resourceRegistration": "none"}, {"vendors": ["intel"]}, {"runtime": {"runtimeClasses": []}}]
)
def test_no_class_is_wanted_where_none_is_of_use(fields):
    assert wanted(spec(**fields), [gpu_node("a")]) == {}


def test_the_policy_may_name_other_classes():
    policy = spec(runtime={"runtimeClasses": ["gpu"]})
    assert wanted(policy) == {"gpu": "runc"}
    assert ignored_fields(policy, {policy.resource_registration}) == {}


def test_the_classes_change_to_the_toolkit_only_once_it_is_on_every_node():
    policy = spec(runtime=TOOLKIT)

    def daemon_sets(ready):
        status = {"observedGeneration": 1, "desiredNumberScheduled": 2, "updatedNumberScheduled": 2}
        return [
            item
            | {"metadata": item["metadata"] | {"generation": 1}, "status": status | {"numberReady": ready}}
            for item in runtimes.plan(cluster(policy)).objects
        ]

    assert wanted(policy, stored=WITHOUT_TOOLKIT) == WITHOUT_TOOLKIT
    assert wanted(policy, stored=WITHOUT_TOOLKIT, daemon_sets=daemon_sets(1)) == WITHOUT_TOOLKIT
    assert wanted(policy, stored=WITHOUT_TOOLKIT, daemon_sets=daemon_sets(2)) == WITH_TOOLKIT
    assert wanted(policy, stored=WITH_TOOLKIT, daemon_sets=daemon_sets(1)) == WITH_TOOLKIT, (
        "a node has joined"
    )


def test_the_classes_leave_the_toolkit_at_once():
    assert wanted(stored=WITH_TOOLKIT) == WITHOUT_TOOLKIT


def test_a_teardown_first_deletes_only_the_toolkits_classes():
    stored = {"nvidia": "nvidia", "gpu": "runc"}
    assert handlers(runtime_classes.leaving(cluster(stored=stored))) == {"gpu": "runc"}


@pytest.mark.parametrize(
    ("stored", "created", "uses"),
    [
        (None, "2031", True),
        (runtime_class("nvidia", "nvidia", ours=True), "2031", True),
        (runtime_class("nvidia", "nvidia"), "2029", False),
        (runtime_class("nvidia", "runc", ours=True), "2029", True),
        (runtime_class("nvidia", "runc", ours=True), "2031", False),
    ],
)
def test_only_pods_that_started_with_our_toolkit_hold_up_a_restore(stored, created, uses):
    pod = {
        "metadata": {"creationTimestamp": f"{created}-01-01T00:00:00Z"},
        "spec": {"runtimeClassName": "nvidia"},
    }
    assert uses_our_toolkit(pod, {"nvidia": stored} if stored else {}) == uses


def test_the_agent_does_not_expect_a_driver_from_a_class_that_has_no_toolkit():
    installation = Installation("gpuyard", "image", driver_access={"runtimeClassName": "nvidia"})

    def injects(stored):
        observer = cluster(spec(resourceRegistration="none"), stored=stored)
        return driver_injection.additions(replace(observer, installation=installation)).injects

    assert injects(WITH_TOOLKIT)
    assert not injects(WITHOUT_TOOLKIT)
