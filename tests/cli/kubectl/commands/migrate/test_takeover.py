"""`migrate start` for one node, and the rollout over several."""

import asyncio
import json
from itertools import count
from types import SimpleNamespace

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.offer import NodeOffer
from gpuyard.cli.kubectl.commands.migrate.rollout import move_nodes
from gpuyard.cli.kubectl.commands.migrate.saved_state import ANNOTATION, SavedState
from tests.cli.kubectl.commands.migrate.fake_node import (
    DRA_STACK,
    GPU,
    MODE,
    PLUGIN_STACK,
    PRODUCT,
    SHARED,
    SWITCH,
    FakeNode,
    Killed,
    cluster_facts,
    daemon_set,
    operator_daemon_sets,
)

MOVES = [(PLUGIN_STACK, Mode.DP), (PLUGIN_STACK, Mode.DRA), (DRA_STACK, Mode.DRA), (DRA_STACK, Mode.DP)]
NO_RESOURCES = NodeOffer({}, {PRODUCT: "NVIDIA-L4-SHARED"})


def prediction(target):
    """The fake cluster has no DRA extended resources."""
    return NO_RESOURCES if target is Mode.DRA else None


def test_only_the_driver_the_toolkit_and_the_validator_that_they_wait_for_stay():
    node = FakeNode()
    assert node.start() == "served by gpuyard's device plugin"
    assert node.running == {*SHARED, "nvidia-operator-validator"}
    assert node.labels[MODE] == "dp"
    assert "gpuyard.dev/observed-for" not in node.labels
    assert (node.node["spec"], node.warnings) == ({}, [])


@pytest.mark.parametrize(("stack", "target"), MOVES)
@pytest.mark.parametrize("goes_on", [True, False])
def test_a_start_that_is_killed_at_any_write_can_be_continued_or_undone(stack, target, goes_on):
    finished = FakeNode(stack)
    finished.start(target, prediction(target))
    for writes in range(finished.patches):
        node = FakeNode(stack)
        node.killed_after = writes
        with pytest.raises(Killed):
            node.start(target, prediction(target))
        node.killed_after = None
        if goes_on:
            node.start(target, prediction(target))
        else:
            node.back()
        node.settle()
        assert node.node == (finished if goes_on else FakeNode(stack)).node


def test_a_dry_run_and_a_second_start_write_nothing():
    node = FakeNode()
    assert node.start(dry_run=True).endswith(
        "MIG manager, device plugin, feature discovery, metrics exporter"
    )
    assert node.patches == 0
    node.start()
    node.killed_after = node.patches
    assert node.start().startswith("served by")


def test_a_node_that_offers_less_stays_stuck_until_that_is_accepted():
    node = FakeNode()
    node.agent_offers = 2
    for _ in range(2):
        with pytest.raises(
            GpuyardError, match=r"nvidia.com/gpu: 20 -> 2\); `kubectl gpu migrate back node-0`"
        ):
            node.start()
        assert node.node["spec"] == {}
    node.start(predicted=NodeOffer({GPU: 2}, NO_RESOURCES.labels), force=True)
    assert node.warnings == ["node-0: as the plan foresaw, these differ: nvidia.com/gpu: 20 -> 2"]


def test_a_label_with_another_value_makes_a_node_stuck():
    node = FakeNode()
    node.killed_after = 3
    with pytest.raises(Killed):
        node.start()
    node.killed_after = None
    node.labels[PRODUCT] = "NVIDIA-L4"
    with pytest.raises(GpuyardError, match="product: NVIDIA-L4-SHARED -> NVIDIA-L4"):
        node.start()


def test_a_mig_manager_that_the_operator_has_yet_to_switch_on_is_kept_off():
    node = FakeNode()
    del node.labels[f"{SWITCH}mig-manager"]
    node.start()
    assert node.labels[f"{SWITCH}mig-manager"] == "false"
    node.back()
    assert f"{SWITCH}mig-manager" not in node.labels


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("nvidia.com/gpu-driver-upgrade-state", "cordon-required"),
        ("nvidia.com/gpu-driver-upgrade-state", "upgrade-failed"),
        (f"{SWITCH}dcgm-exporter", "paused-for-driver-upgrade"),
        (f"{SWITCH}device-plugin", "paused-for-mig-change"),
        ("nvidia.com/mig.config.state", "pending"),
    ],
)
def test_a_node_is_refused_while_the_operator_changes_its_driver_or_its_layout(key, value):
    node = FakeNode()
    node.labels[key] = value
    with pytest.raises(GpuyardError, match=f"{key}={value}"):
        node.start(force=True)
    assert node.patches == 0


def test_labels_that_a_removed_operator_has_left_hold_up_nothing():
    node = FakeNode()
    node.daemon_sets = []
    node.labels.update(
        {"nvidia.com/gpu-driver-upgrade-state": "upgrade-failed", f"{SWITCH}dcgm": "paused-for-x"}
    )
    node.settle()
    assert node.start().startswith("served by")


def test_the_mps_daemon_is_not_stopped_under_its_clients():
    node = FakeNode(PLUGIN_STACK | {"nvidia-device-plugin-mps-control-daemon": "device-plugin"})
    node.add_pod("client")
    with pytest.raises(GpuyardError, match="with the MPS daemon, so end them first: team/client"):
        node.start(force=True)
    node.workloads.clear()
    node.start()
    assert "nvidia-device-plugin-mps-control-daemon" not in node.running


def test_the_dra_driver_is_not_stopped_under_a_compute_domain():
    node = FakeNode(DRA_STACK)
    node.add_pod("nccl", "channel-0", driver="compute-domain.nvidia.com")
    with pytest.raises(GpuyardError, match="compute domains of these pods, so end them first: team/nccl"):
        node.start(Mode.DRA)


@pytest.mark.parametrize("uses_node_feature", ["true", "false"])
def test_a_daemon_set_that_selects_on_labels_that_go_needs_force(uses_node_feature):
    node = FakeNode()
    env = [{"name": "USE_NODE_FEATURE_API", "value": uses_node_feature}]
    node.daemon_sets = operator_daemon_sets(PLUGIN_STACK, env=env)
    node.daemon_sets.append(daemon_set("cache", {PRODUCT: "NVIDIA-L4-SHARED"}, "team"))
    node.settle()
    if uses_node_feature == "false":
        with pytest.raises(GpuyardError, match="team/cache"):
            node.start()
    assert node.start(force=uses_node_feature == "false").startswith("served by")


def test_the_default_target_is_the_saved_one_or_for_another_stacks_node_the_policys():
    node = FakeNode()
    in_dp, in_none = (cluster_facts(node.daemon_sets, mode) for mode in (Mode.DP, Mode.NONE))
    assert (in_dp.default_target(node.node), in_none.default_target(node.node)) == (Mode.DP, Mode.DRA)
    node.start()
    assert in_none.default_target(node.node) is Mode.DP
    node.node["metadata"]["annotations"].clear()
    assert in_dp.default_target(node.node) is Mode.DRA


def test_an_annotation_cannot_make_the_command_set_the_drivers_label_or_any_other():
    labels = {f"{SWITCH}driver": "false", "node-role.kubernetes.io/control-plane": "", MODE: "dp"}
    annotations = {ANNOTATION: json.dumps({"version": 1, "labels": labels})}
    assert SavedState.of({"metadata": {"annotations": annotations}}).labels == {MODE: "dp"}


@pytest.mark.parametrize("text", ["[]", "{", '{"version": 3, "labels": {}}', '{"version": 2, "labels": {}}'])
def test_an_unreadable_annotation_is_named(text):
    with pytest.raises(GpuyardError, match="before-migration of a cannot be read"):
        SavedState.of({"metadata": {"name": "a", "annotations": {ANNOTATION: text}}})


def test_no_node_starts_after_one_is_stuck():
    turns = count()

    async def run():
        if next(turns) == 1:
            raise GpuyardError("it offers less")
        return "moved"

    moves = [SimpleNamespace(name=name, run=run) for name in "abc"]
    result = asyncio.run(move_nodes(SimpleNamespace(report=print), moves, 1, dry_run=False))
    assert [entry["result"] for entry in result.data["nodes"]] == [
        "moved",
        "stuck: it offers less",
        "not started",
    ]
    assert result.found_problem
