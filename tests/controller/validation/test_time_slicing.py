"""A validation pod asks for what a node's device plugin config lets it have."""

from dataclasses import replace

import pytest

from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.validation.pod_spec import pod_spec
from gpuyard.controller.validation.selection import idle_gpus
from gpuyard.domain.plugin_config import PluginConfig
from tests.controller.maintenance.fake_cluster import FakeContext, physical_gpu


@pytest.mark.parametrize(
    ("settings", "limits"),
    [
        ({"renames": True}, {"nvidia.com/gpu.shared": 2}),
        ({"one_per_container": True}, {"nvidia.com/gpu": 1}),
        ({"packs": True}, {"nvidia.com/gpu": 1}),
    ],
)
def test_it_asks_for_the_replicas_that_one_container_can_get(settings, limits):
    context = FakeContext(resourceRegistration="dp")
    context.add_node()
    config = PluginConfig("a", replicas={"nvidia.com/gpu": 4}, **settings)
    view = physical_gpu(partitioning=None, sharing=None, plugin_config=config)
    context.gpus = [view, replace(view, name="second")]
    snapshot = FleetSnapshot.from_cache(context)
    (container,) = pod_spec(snapshot, "node", "claim", idle_gpus(snapshot, "node", ["nvidia"]))["containers"]
    assert container["resources"]["limits"] == limits
