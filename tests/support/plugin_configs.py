"""Builds device plugin configs, and the state of a node that follows one."""

import json

from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.kubeletplugin.state import NodeState

CONFIG_LABEL = "nvidia.com/device-plugin.config"


def plugin_config(replicas, flags=None, **settings):
    """`replicas` has a count for each resource, whose name may leave out `nvidia.com/`."""
    resources = [{"name": name, "replicas": count} for name, count in replicas.items()]
    sharing = {"timeSlicing": {"resources": resources, **settings}} if resources else {}
    return json.dumps({"version": "v1", "flags": flags or {}, "sharing": sharing}).encode()


def state_with_config(gpus, text, mode=Mode.DP, **fields):
    """The node's label names the config `a`, which has `text`."""
    read = dict.fromkeys(("cordons", "external_allocations", "classes", "layouts", "drivers_with_slices"), ())
    defaults = {
        "config": AgentConfig(),
        "labels": {CONFIG_LABEL: "a"},
        "plugin_configs": {"a": text},
        "physical_gpus": {},
        "is_leader": True,
    }
    return NodeState(mode=mode, gpus={"nvidia": gpus}, **(read | defaults | fields))
