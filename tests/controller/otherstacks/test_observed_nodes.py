"""Which mode labels the controller sets and removes beside an operator, and which labels it leaves to it."""

from types import SimpleNamespace

import pytest

from gpuyard.api.modes import MODE_LABEL, OBSERVED_FOR_LABEL, Mode
from gpuyard.api.timestamps import timestamp
from gpuyard.controller.cache.views import CrdView
from gpuyard.controller.otherstacks.reconciler import mode_label_changes
from gpuyard.controller.otherstacks.views import NodeModeView
from gpuyard.controller.otherstacks.watcher import OtherStacks
from gpuyard.kube import kinds
from gpuyard.kube.store import Store
from gpuyard.vendors.running_operators import RunningOperators
from tests.controller.clusterpolicy.builders import spec
from tests.support.other_stacks import DISCOVERY, MIG_MANAGER, PLUGIN, daemon_set, operand

RUNNING = RunningOperators(frozenset({PLUGIN}))
ON = {PLUGIN: "true"}
OURS = {MODE_LABEL: "none", OBSERVED_FOR_LABEL: "nvidia"}
OWNED = {"ownerReferences": [{"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy"}]}
CRD = "clusterpolicies.nvidia.com"
COUNT, PRODUCT, STATE = "gpuyard.dev/gpu.count", "nvidia.com/gpu.product", "nvidia.com/mig.config.state"


def node(labels, *writers):
    """Each of `writers` is the labels that one field manager has written."""
    entries = [
        {"fieldsV1": {"f:metadata": {"f:labels": {f"f:{key}": {} for key in keys}}}} for keys in writers
    ]
    metadata = {"name": "node", "labels": labels, "creationTimestamp": timestamp(), "managedFields": entries}
    return {"metadata": metadata}


def other_stacks(daemon_sets, labels=None, crds=(), level="privileged"):
    def listed(make_view, items):
        store = Store(make_view)
        stores.append((store, items))
        return store

    namespace = {"name": "gpu-operator", "labels": {"pod-security.kubernetes.io/enforce": level}}
    objects = {
        kinds.NODE: [node(labels or {})],
        kinds.DAEMON_SET: daemon_sets,
        kinds.NAMESPACE: [{"metadata": namespace}],
    }
    stores = []
    cache = SimpleNamespace(
        watch=lambda kind, make_view: listed(make_view, objects[kind]),
        crds=listed(
            lambda crd: CrdView(crd["metadata"]["name"], 1, True, False, frozenset()),
            [{"metadata": {"name": name}} for name in crds],
        ),
    )
    stacks = OtherStacks(SimpleNamespace(cache=cache))
    for store, items in stores:
        assert not stacks.has_synced
        store.add_page(items)
        store.finish_listing(1)
    assert stacks.has_synced
    return stacks


@pytest.mark.parametrize(
    ("item", "operators", "changes"),
    [
        (node(ON), RUNNING, OURS),
        (node(ON | OURS, OURS), RUNNING, {}),
        (node({PLUGIN: "paused-for-mig-change"} | OURS), RUNNING, {}),
        (node({PLUGIN: "false"} | OURS, OURS), RUNNING, dict.fromkeys(OURS)),
        (node(ON | OURS, OURS), RunningOperators(), dict.fromkeys(OURS)),
        (node(ON), RunningOperators(), {}),
        (node(ON | {MODE_LABEL: "dp"}), RUNNING, {}),
        (node(ON | {MODE_LABEL: "none"}), RunningOperators(), {}),
        (node(ON | OURS | {MODE_LABEL: "dra"}), RUNNING, {OBSERVED_FOR_LABEL: None}),
        # A person has set another mode and then `none` again, while no controller ran.
        (node(ON | OURS, [MODE_LABEL], [OBSERVED_FOR_LABEL]), RunningOperators(), {OBSERVED_FOR_LABEL: None}),
    ],
)
def test_the_controller_changes_no_mode_label_but_its_own(item, operators, changes):
    assert mode_label_changes(NodeModeView.from_object(item), operators, Mode.DRA) == changes


def test_a_policy_that_only_observes_needs_no_label():
    assert mode_label_changes(NodeModeView.from_object(node(ON)), RUNNING, Mode.NONE) == {}


def test_only_a_real_operator_is_expected_to_label_new_nodes():
    def operators(metadata, crds):
        return other_stacks([operand(PLUGIN, **metadata)], crds=crds).operators(["nvidia"])

    assert operators(OWNED, [CRD]) == RunningOperators(frozenset({PLUGIN}), label_new_nodes=True)
    assert operators(OWNED, []) == operators({}, [CRD]) == RUNNING


def test_a_plugin_holds_nothing_if_it_cannot_run_or_its_vendor_is_not_managed():
    assert other_stacks([operand(PLUGIN)], level="baseline").operators(["nvidia"]) == RunningOperators()
    assert other_stacks([operand(PLUGIN)]).operators(["intel"]) == RunningOperators()


@pytest.mark.parametrize(
    ("daemon_sets", "labels", "written"),
    [
        ([], {PLUGIN: "true", DISCOVERY: "true", MIG_MANAGER: "true"}, {COUNT, PRODUCT, STATE}),
        ([operand(PLUGIN)], ON, {COUNT}),
        ([operand(PLUGIN, **OWNED)], {}, {COUNT}),
        ([operand(PLUGIN)], ON | {MODE_LABEL: "dp"}, {COUNT, PRODUCT, STATE}),
        ([operand(DISCOVERY)], {DISCOVERY: "true"}, {COUNT, STATE}),
        ([operand(DISCOVERY)], {DISCOVERY: "false"}, {COUNT, PRODUCT, STATE}),
        ([daemon_set("nvdp-gpu-feature-discovery")], {}, {COUNT, STATE}),
        ([operand(MIG_MANAGER)], {MIG_MANAGER: "true"}, {COUNT, PRODUCT}),
    ],
)
def test_labels_are_left_to_a_component_that_writes_them_on_that_node(daemon_sets, labels, written):
    stacks = other_stacks(daemon_sets, labels, [CRD])
    changes = {COUNT: "1", PRODUCT: None, STATE: "success"}
    assert stacks.uncontested("node", changes, spec()).keys() == written
