"""What is forecast for the pods that rely on a container toolkit, and what `doctor` says of it."""

import pytest

from gpuyard.cli.kubectl.commands.doctor.runtime_classes import class_findings, pod_findings
from gpuyard.cli.kubectl.shared.runtime_classes import RuntimeClasses, needs_toolkit
from tests.controller.clusterpolicy.builders import spec
from tests.support.runtime_classes import gpu_node, runtime_class

NODE = gpu_node("host", "runc", "nvidia", "gpu")
OPERATORS = runtime_class("nvidia", "nvidia", operators=True)
OF_K3S = runtime_class("nvidia", "nvidia")
OURS = runtime_class("nvidia", "runc", ours=True)
OUR_TOOLKIT = {"configure": ["containerd"], "toolkitImage": "toolkit:1"}
EVERY_GPU = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]


def facts(stored=None, node=NODE, *, operator=True, **runtime):
    toolkits = [{"spec": {"template": {"spec": {}}}}] if operator else []
    classes = {stored["metadata"]["name"]: stored} if stored else {}
    return RuntimeClasses(spec(runtime=runtime), classes, [node], operator, toolkits)


@pytest.mark.parametrize(
    ("known", "name", "after_move", "after_removal"),
    [
        (facts(OPERATORS), "nvidia", True, True),
        (facts(OPERATORS, runtimeClasses=[]), "nvidia", True, False),
        (facts(OPERATORS, **OUR_TOOLKIT, nodeSelector={"pool": "other"}), "nvidia", True, False),
        (facts(OPERATORS, gpu_node("host", "runc")), "nvidia", False, True),
        (facts(OPERATORS, gpu_node("host", "nvidia", "kata")), "nvidia", True, False),
        (facts(runtime_class("gpu", "gpu", operators=True)), "gpu", True, False),
        (facts(runtime_class("gpu", "gpu", operators=True), runtimeClasses=["gpu"]), "gpu", True, True),
        (facts(OF_K3S), "nvidia", True, False),
        (facts(OF_K3S, **OUR_TOOLKIT), "nvidia", True, True),
        (facts(OF_K3S, operator=False), "nvidia", True, True),
        (
            facts(OF_K3S | {"scheduling": {"nodeSelector": {"a": "b"}}}, operator=False),
            "nvidia",
            False,
            False,
        ),
        (facts(), "nvidia", False, True),
        (facts(operator=False), "nvidia-cdi", True, True),
        (facts(operator=False, node=gpu_node("host", "nvidia")), "nvidia", True, True),
        (facts(operator=False), "kata", False, False),
    ],
)
def test_a_pod_is_forecast_to_start_only_where_its_class_and_handler_will_be(
    known, name, after_move, after_removal
):
    (node,) = known.nodes
    assert known.after_move(name, node).starts == after_move
    assert known.after_removal(name, node).starts == after_removal


@pytest.mark.parametrize(
    ("known", "result", "message", "fix"),
    [
        (facts(OPERATORS), "ok", "go with the operator, and gpuyard then creates", ""),
        (facts(OPERATORS, runtimeClasses=[]), "warning", "could not start on host", "Add nvidia to runtime."),
        (
            facts(OF_K3S),
            "warning",
            "its handler nvidia goes with the operator on host",
            "delete runtimeclass",
        ),
        (facts(OF_K3S, gpu_node("host", "runc"), operator=False), "warning", "missing on host", "k3s"),
        (facts(OF_K3S, operator=False), "ok", "is left alone", ""),
        (facts(OF_K3S, gpu_node("host"), operator=False), "ok", "not every node reports", ""),
        (
            facts(node=gpu_node("host", runtime="containerd://1.7.2")),
            "warning",
            "CDI may go off",
            "configure",
        ),
    ],
)
def test_doctor_says_what_becomes_of_a_class(known, result, message, fix):
    (finding,) = class_findings(known, known.nodes)
    assert finding.result == result
    assert message in finding.message
    assert fix in finding.fix


def test_doctor_has_nothing_to_say_where_gpuyard_provides():
    assert list(class_findings(facts(OURS, operator=False), [NODE])) == []
    old = gpu_node("host", runtime="containerd://1.7.2")
    assert list(class_findings(facts(node=old, configure=["containerd"]), [old])) == []


@pytest.mark.parametrize(
    ("container", "needs"),
    [
        ({"env": EVERY_GPU}, True),
        ({"env": EVERY_GPU, "resources": {"limits": {"nvidia.com/gpu": "0"}}}, True),
        ({"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "valueFrom": {}}]}, True),
        ({"env": EVERY_GPU, "resources": {"limits": {"nvidia.com/gpu.shared": "1"}}}, False),
        ({"env": EVERY_GPU, "resources": {"claims": [{"name": "gpu"}]}}, False),
        ({"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]}, False),
        ({}, False),
    ],
)
def test_a_container_needs_the_toolkit_if_it_only_sets_the_variable(container, needs):
    assert needs_toolkit({"containers": [container]}) == needs


def test_doctor_names_the_pods_that_depend_on_a_toolkit():
    def pod(name, **container):
        fields = {"nodeName": "host", "runtimeClassName": "nvidia", "containers": [container]}
        return {"metadata": {"namespace": "team", "name": name}, "spec": fields}

    def said(known):
        findings = pod_findings(known, {"host": NODE}, [pod("train"), pod("plex", env=EVERY_GPU)])
        return [finding.message for finding in findings]

    cannot_restart, no_gpu = said(facts(OPERATORS))
    assert cannot_restart.endswith("goes: team/plex, team/train")
    assert no_gpu.endswith("gives none once the operator has gone: team/plex")
    (no_gpu,) = said(facts(OURS, operator=False))
    assert no_gpu.endswith("gives none without a toolkit: team/plex")
    assert said(facts(OPERATORS, **OUR_TOOLKIT)) == []
