"""How the policy's fields reach the agent."""

from dataclasses import replace

import pytest

from gpuyard.controller.clusterpolicy.components import (
    agent,
)
from gpuyard.controller.clusterpolicy.components.agent_arguments import arguments
from gpuyard.domain.agent_config import AgentConfig
from tests.controller.clusterpolicy.builders import snapshot, spec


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
    assert f"--log-level={level}" in arguments(spec(**fields))


def config_of_agent(**fields):
    """Return the settings that an agent reads from the arguments of its pod."""
    (text,) = (flag for flag in arguments(spec(**fields)) if flag.startswith("--policy-config="))
    return AgentConfig.from_json(text.removeprefix("--policy-config="))


def agent_pod_spec(**fields):
    return agent.plan(snapshot(spec(**fields))).objects[-1]["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("fields", "setting", "value"),
    [
        ({"health": {"deviceTaints": False}}, "device_taints", False),
        ({"health": {"waitForFabric": False}}, "wait_for_fabric", False),
        ({"health": {"promoteWarnings": ["PowerBrake"]}}, "promote_warnings", ("PowerBrake",)),
        ({"health": {"memoryTemperatureThreshold": 85}}, "memory_temperature_threshold", 85),
        ({"inventory": {"rescanIntervalSeconds": 60}}, "rescan_interval_seconds", 60),
        ({"inventory": {"podAnnotation": {"enabled": False}}}, "pod_annotation", False),
        ({"inventory": {"podAnnotation": {"maxConsecutiveFailures": 3}}}, "max_annotation_failures", 3),
        ({"nvidia": {"allowIDs": ["0x2330"]}}, "allow_ids", {"nvidia": ("0x2330",)}),
        ({"dp": {"denyIDs": ["0x4626"]}}, "deny_ids", {"intel": ("0x4626",)}),
        ({"dp": {"byPathMode": "all"}}, "by_path", {"intel": "all"}),
        ({"metrics": {"dcgmNames": True}}, "vendor_metrics", ("nvidia",)),
    ],
)
def test_a_field_changes_its_own_setting_of_the_agent_only(fields, setting, value):
    assert getattr(config_of_agent(), setting) != value
    assert config_of_agent(**fields) == replace(config_of_agent(), **{setting: value})


def test_reordering_a_list_rolls_no_pod():
    def with_order(order):
        ids, xids, vendors = ["0x2330", "0x27b8"][::order], [13, 31][::order], ["intel", "nvidia"][::order]
        return agent_pod_spec(vendors=vendors, nvidia={"allowIDs": ids}, health={"xids": {"ignored": xids}})

    assert with_order(1) == with_order(-1)


def test_the_agent_is_pointed_at_the_file_that_the_mig_config_map_is_mounted_as():
    pod = agent_pod_spec(nvidia={"migConfigMap": "layouts"})
    (container,) = pod["containers"]
    (volume,) = (each for each in pod["volumes"] if each.get("configMap", {}).get("name") == "layouts")
    (mount,) = (each for each in container["volumeMounts"] if each["name"] == volume["name"])
    assert f"--mig-config={mount['mountPath']}/config.yaml" in container["args"]
    # A missing ConfigMap must not keep the agent from starting.
    assert volume["configMap"]["optional"]


def test_the_agent_gets_the_device_plugins_configs_and_the_default():
    pod = agent_pod_spec(nvidia={"devicePluginConfigMap": "plugin", "defaultDevicePluginConfig": "any"})
    (container,) = pod["containers"]
    (volume,) = (each for each in pod["volumes"] if each.get("configMap", {}).get("name") == "plugin")
    (mount,) = (each for each in container["volumeMounts"] if each["name"] == volume["name"])
    assert f"--device-plugin-configs={mount['mountPath']}" in container["args"]
    assert any('"default_device_plugin_config":"any"' in argument for argument in container["args"])
    assert volume["configMap"]["optional"]


def test_a_deployed_exporter_takes_its_metric_names_from_the_agent_unless_they_are_asked_for():
    xpu = {"resourceMonitoring": True, "xpu": {"image": "xpumd"}}
    assert config_of_agent(**xpu).no_vendor_metrics == ("intel",)
    both = config_of_agent(**xpu, dcgmExporter={"image": "dcgm"}, metrics={"xpuNames": True})
    assert both.no_vendor_metrics == ("nvidia",)
