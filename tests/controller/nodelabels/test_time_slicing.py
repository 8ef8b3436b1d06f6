"""The labels of a node that follows a device plugin config, as GPU Feature Discovery would write them."""

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import Mode
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.nodelabels.desired import label_changes
from gpuyard.domain.gpu import MachineInfo
from gpuyard.kubeletplugin.physicalgpu.desired import desired_physical_gpus
from gpuyard.simulator.partitions import write_mig
from gpuyard.vendors.registry import vendor_profiles
from tests.support.plugin_configs import plugin_config, state_with_config

H100 = "NVIDIA-H100-80GB-HBM3"
TWO_SMALL = [(19, 0, [1]), (19, 1, [1])]
MIXED = {"migStrategy": "mixed"}


def labels_of(gpus, text, mode=Mode.DP, *, agent_mode=None, gate=False):
    state = state_with_config(gpus, text, agent_mode or mode)
    written = desired_physical_gpus("node", MachineInfo(), state, vendor_profiles(), {})
    views = [
        PhysicalGpuView.from_object(
            {"metadata": each.metadata | {"name": name, "generation": 1}, "status": each.status}
        )
        for name, each in written.items()
    ]
    spec = PolicySpec.model_validate({"resourceRegistration": mode, "nvidia": {"devicePluginConfigMap": "c"}})
    node = NodeView.from_object({"metadata": {"name": "node"}})
    changes = label_changes(node, views, spec, dra_extended_resources=gate).items()
    return {key.removeprefix("nvidia.com/"): value for key, value in changes if key.startswith("nvidia.com/")}


def described(labels, prefix):
    return [labels[f"{prefix}.{name}"] for name in ("product", "count", "replicas", "sharing-strategy")]


@pytest.mark.parametrize(
    ("instances", "text", "wanted"),
    [
        ([], plugin_config({"gpu": 10}), {"gpu": [f"{H100}-SHARED", "1", "10", "time-slicing"]}),
        ([], plugin_config({"gpu": 10}, renameByDefault=True), {"gpu": [H100, "1", "10", "time-slicing"]}),
        (
            TWO_SMALL,
            plugin_config({"gpu": 3}),
            {"gpu": [f"{H100}-MIG-1g.10gb-SHARED", "2", "3", "time-slicing"]},
        ),
        (
            [*TWO_SMALL, (9, 4, [3])],
            plugin_config({"gpu": 3}),
            {"gpu": [f"{H100}-MIG-INVALID", "0", "0", ""]},
        ),
        (
            [*TWO_SMALL, (9, 4, [3])],
            plugin_config({"gpu": 3, "mig-1g.10gb": 4}, MIXED),
            {
                "gpu": [H100, "1", "0", "none"],
                "mig-1g.10gb": [f"{H100}-MIG-1g.10gb-SHARED", "2", "4", "time-slicing"],
                "mig-3g.40gb": [f"{H100}-MIG-3g.40gb", "1", "1", "none"],
            },
        ),
    ],
    ids=["shared", "renamed", "single", "invalid", "mixed"],
)
def test_each_resource_is_described_alike_in_both_modes(simulate, scanner, instances, text, wanted):
    host = simulate("h100")
    if instances:
        write_mig(host.root, SLOTS[0], instances)
    gpus = scanner("nvidia", host).scan()
    labels = labels_of(gpus, text)
    assert {prefix: described(labels, prefix) for prefix in wanted} == wanted
    assert not any(".shared" in key for key in labels)
    assert labels_of(gpus, text, Mode.DRA, gate=True) == labels
    assert described(labels_of(gpus, text, Mode.DRA), "gpu") == [H100, "1", "1", "none"]


def test_a_gpu_that_has_no_mig_is_labelled_with_the_strategy_too(simulate, scanner):
    gpus = scanner("nvidia", simulate("l4")).scan()
    assert labels_of(gpus, plugin_config({}, MIXED))["mig.strategy"] == "mixed"
    assert "mig.strategy" not in labels_of(gpus, plugin_config({}, {"migStrategy": "none"}))


def test_a_takeover_writes_none_until_the_agent_has_said_how_it_shares(simulate, scanner):
    gpus = scanner("nvidia", simulate("l4")).scan()
    assert labels_of(gpus, plugin_config({"gpu": 10}), agent_mode=Mode.NONE) == {}
