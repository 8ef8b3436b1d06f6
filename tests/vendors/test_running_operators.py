"""When a node's labels say that a vendor's operator has it, and what the agent then leaves alone."""

from dataclasses import replace

import pytest

from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.partitions.layouts import Layout
from gpuyard.kubeletplugin.allocatable.variants import desired_layouts
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.registry import vendor_profile
from gpuyard.vendors.running_operators import NEW_NODE_SECONDS, RunningOperators
from tests.support.other_stacks import MIG_MANAGER, PLUGIN, SWITCH

STAND_IN = RunningOperators(frozenset({PLUGIN, MIG_MANAGER}))
OPERATOR = replace(STAND_IN, label_new_nodes=True)
FOUND = {"feature.node.kubernetes.io/pci-10de.present": "true"}


@pytest.mark.parametrize(
    ("labels", "vendor"),
    [
        ({PLUGIN: "true"}, "nvidia"),
        ({PLUGIN: "paused-for-driver-upgrade"}, "nvidia"),
        ({PLUGIN: "paused-for-mig-change"}, "nvidia"),
        (FOUND, "nvidia"),
        (FOUND | {PLUGIN: "false"}, None),
        (FOUND | {SWITCH + "operands": "false"}, None),
        ({MIG_MANAGER: "true"}, None),
        ({SWITCH + "dra-driver": "true"}, None),
        ({}, None),
    ],
)
def test_an_operator_has_the_nodes_on_which_its_plugin_runs_or_soon_will(labels, vendor):
    assert OPERATOR.vendor_serving(labels) == vendor
    assert RunningOperators().vendor_serving(labels) is None, "a removed operator's labels hold nothing"


def test_a_new_node_waits_until_its_hardware_has_been_labelled():
    assert OPERATOR.seconds_to_wait({}, 20) == NEW_NODE_SECONDS - 20
    assert not OPERATOR.seconds_to_wait({}, NEW_NODE_SECONDS + 1)
    assert not OPERATOR.seconds_to_wait({"feature.node.kubernetes.io/kernel-version.major": "6"}, 20)
    assert not OPERATOR.seconds_to_wait({PLUGIN: "false"}, 20)


def test_nothing_waits_for_labels_that_no_operator_would_set():
    assert not STAND_IN.seconds_to_wait({}, 20)
    assert STAND_IN.vendor_serving(FOUND) is None


def test_beside_an_operator_the_agent_observes_until_it_has_read_its_node():
    state = NodeState(AgentConfig(mode=Mode.DRA))
    assert not state.observing
    assert replace(state, operators=OPERATOR).observing
    assert not replace(state, operators=OPERATOR, mode=Mode.DRA).observing


def test_partitions_are_left_to_a_mig_manager_that_still_runs(simulate, scanner):
    gpus = {"nvidia": scanner("nvidia", simulate("h100")).scan()}

    def layouts(operators, switch, declared=()):
        labels = {"nvidia.com/mig.config": "all-3g.40gb", MIG_MANAGER: switch}
        state = NodeState(mode=Mode.DP, gpus=gpus, labels=labels, layouts=declared, operators=operators)
        return list(desired_layouts(state, vendor_profile("nvidia")).values())

    assert layouts(OPERATOR, "true") == []
    for operators, switch in ((OPERATOR, "false"), (RunningOperators(), "true")):
        assert [layout.profiles for layout in layouts(operators, switch)] == [{"3g.40gb": 2}]
    declared = Layout("halves", 1, "", {}, [{"migProfiles": {"3g.40gb": 2}}])
    assert [layout.error for layout in layouts(OPERATOR, "false", [declared])] == [None]
    assert "MIG manager" in layouts(OPERATOR, "true", [declared])[0].error
