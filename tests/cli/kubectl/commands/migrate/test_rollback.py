"""`migrate back` for one node."""

import json

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.saved_state import ANNOTATION
from tests.cli.kubectl.commands.migrate.fake_node import (
    DRA_STACK,
    MODE,
    OUR_DEVICE,
    PLUGIN_STACK,
    PRODUCT,
    SWITCH,
    FakeNode,
    Killed,
)
from tests.cli.kubectl.commands.migrate.test_takeover import MOVES, prediction


def moved(stack=PLUGIN_STACK, target=Mode.DP):
    node = FakeNode(stack)
    node.start(target, prediction(target))
    node.patches = 0
    return node


@pytest.mark.parametrize(("stack", "target"), MOVES)
@pytest.mark.parametrize("goes_on", [True, False])
def test_a_return_that_is_killed_at_any_write_can_be_continued_or_undone(stack, target, goes_on):
    finished = moved(stack, target)
    finished.back()
    assert finished.node == FakeNode(stack).node
    for writes in range(finished.patches):
        node = moved(stack, target)
        node.killed_after = writes
        with pytest.raises(Killed):
            node.back()
        node.killed_after = None
        if goes_on:
            node.back()
        else:
            node.start(target, prediction(target))
        assert node.node == (finished if goes_on else moved(stack, target)).node


@pytest.mark.parametrize(("stack", "warns"), [(DRA_STACK, True), (PLUGIN_STACK, False)])
def test_only_a_return_to_a_dra_driver_warns_of_the_claims_that_it_remembers(stack, warns):
    node = moved(stack, Mode.DRA)
    node.back()
    assert any("until the node is rebooted" in warning for warning in node.warnings) == warns


def test_a_dry_run_and_a_node_that_has_not_moved_get_no_write():
    node, unmoved = moved(), FakeNode()
    assert node.back(dry_run=True) == "would move to a device plugin"
    assert unmoved.back() == "has not been moved"
    assert node.patches == unmoved.patches == 0


@pytest.mark.parametrize(
    ("stack", "target", "device"),
    [(PLUGIN_STACK, Mode.DRA, OUR_DEVICE), (DRA_STACK, Mode.DRA, OUR_DEVICE), (DRA_STACK, Mode.DP, None)],
)
def test_the_vendors_stack_does_not_return_to_gpus_that_it_would_take_for_free(stack, target, device):
    node = moved(stack, target)
    node.add_pod("train", device)
    with pytest.raises(GpuyardError, match="to others, so end them first: team/train"):
        node.back(force=True)
    assert node.patches == 0


@pytest.mark.parametrize(
    ("stack", "target", "device"), [(PLUGIN_STACK, Mode.DP, None), (DRA_STACK, Mode.DRA, "gpu-0")]
)
def test_pods_whose_devices_the_vendors_stack_knows_may_stay(stack, target, device):
    node = moved(stack, target)
    node.add_pod("train", device)
    assert node.back().startswith("served by")


def test_the_mig_manager_does_not_return_to_another_layout_under_a_pod():
    node = moved()
    node.labels["nvidia.com/mig.config"] = "all-3g.40gb"
    node.add_pod("serve")
    with pytest.raises(GpuyardError, match="MIG manager may redo it under these pods, so end them first"):
        node.back(force=True)
    node.workloads.clear()
    assert node.back().startswith("served by")


def test_shares_that_the_vendors_plugin_does_not_have_need_force():
    node = moved()
    node.agent_offers = 40
    node.add_pod("serve")
    with pytest.raises(GpuyardError, match="offers more than before"):
        node.back()
    assert node.back(force=True).startswith("served by")


def test_a_node_does_not_return_to_an_operator_that_has_been_removed():
    node = moved()
    node.daemon_sets = []
    with pytest.raises(GpuyardError, match="no longer installed"):
        node.back()


@pytest.mark.parametrize("is_removed", [False, True])
def test_after_a_second_move_the_node_returns_to_the_operator_if_that_still_exists(is_removed):
    node = moved()
    if is_removed:
        node.daemon_sets = []
    node.start(Mode.DRA, prediction(Mode.DRA))
    node.back()
    assert node.labels[MODE] == ("dp" if is_removed else "none")


def test_what_has_changed_while_the_node_was_ours_is_not_waited_for():
    node = moved()
    node.labels[PRODUCT] = "NVIDIA-L40-SHARED"
    assert node.back().startswith("served by")


def test_a_node_that_an_earlier_release_has_moved_returns_as_an_observer():
    node = FakeNode({"nvidia-device-plugin-daemonset": "device-plugin"})
    switch = f"{SWITCH}device-plugin"
    node.labels.update({MODE: "dra", switch: "false"})
    stored = {"version": 1, "labels": {MODE: None, switch: "true"}, "pluginGone": 0}
    node.node["metadata"]["annotations"][ANNOTATION] = json.dumps(stored)
    node.settle()
    node.back()
    assert (node.labels[MODE], node.labels[switch]) == ("none", "true")
