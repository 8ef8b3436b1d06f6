"""How an agent that only observes gets the driver of NVIDIA's own stack."""

import pytest

from gpuyard.controller.clusterpolicy.components import (
    agent,
)
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import Installation
from tests.controller.clusterpolicy.builders import spec


def agent_template(access):
    installation = Installation("gpuyard", "image", driver_access=access)
    return agent.plan(Snapshot(spec(resourceRegistration="none"), installation, {})).objects[-1]["spec"][
        "template"
    ]


BY_RUNTIME_CLASS = {"runtimeClassName": "nvidia"}
BY_NRI_PLUGIN = {"runtimeClassName": "nvidia", "nriPlugin": {"enabled": True}}


def test_a_runtime_class_is_asked_for_the_driver():
    template = agent_template(BY_RUNTIME_CLASS)
    assert template["spec"]["runtimeClassName"] == "nvidia"
    assert template["metadata"]["annotations"] == {}
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in template["spec"]["containers"][0]["env"]


def test_the_nri_plugin_is_preferred_to_a_runtime_class():
    template = agent_template(BY_NRI_PLUGIN)
    assert template["metadata"]["annotations"] == {
        "nvidia.cdi.k8s.io/container.agent": "management.nvidia.com/gpu=all"
    }
    assert "runtimeClassName" not in template["spec"]


@pytest.mark.parametrize(
    ("access", "injected"), [(BY_RUNTIME_CLASS, True), (BY_NRI_PLUGIN, True), ({}, False)]
)
def test_the_agent_is_told_of_an_injected_driver_without_requesting_a_gpu(access, injected):
    (container,) = agent_template(access)["spec"]["containers"]
    assert ("--injected-driver" in container["args"]) == injected
    assert container["resources"] == {}
