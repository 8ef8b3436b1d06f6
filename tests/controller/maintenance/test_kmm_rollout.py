"""Which changes of `kernelModule` touch a node, and which KMM Modules they leave."""

import asyncio
import json
from decimal import Decimal

import pytest

from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.clusterpolicy.components import kmm
from gpuyard.controller.maintenance.kmm_modules import (
    FIRST_MODULE_NAME,
    MODULE_LABEL,
    VERSION_LABEL,
    wanted_driver,
)
from gpuyard.controller.maintenance.kmm_rollout import KernelModuleRollouts
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.kube import kinds
from tests.controller.clusterpolicy.builders import snapshot, spec
from tests.controller.maintenance.fake_cluster import FakeContext, physical_gpu

SELECTED = {"kubernetes.io/os": "linux", "intel.feature.node.kubernetes.io/gpu-pci": "true"}
READY = f"kmm.node.kubernetes.io/gpuyard.{FIRST_MODULE_NAME}.ready"
VERSION = f"kmm.node.kubernetes.io/version-module.gpuyard.{FIRST_MODULE_NAME}"
OLD, NEW = ({"regexp": "^6[.]8[.]", "containerImage": f"xe:{tag}"} for tag in (1, 2))
OTHER = {"regexp": "^7[.]", "containerImage": "xe:7"}


def released_module(**more):
    """As the first release made it, with the default that KMM's CRD adds."""
    container = {
        "modprobe": {"moduleName": "xe", "dirName": "/opt"},
        "kernelMappings": [OLD | {"inTreeModulesToRemove": ["xe"]}],
    }
    fields = {"selector": SELECTED, "tolerations": [], "moduleLoader": {"container": container | more}}
    return kinds.KMM_MODULE.manifest(FIRST_MODULE_NAME, "gpuyard", fields)


class Cluster:
    """One node, whose GPU is bound to the kernel driver `driver`."""

    def __init__(self, modules=(), labels=None, driver="xe"):
        self.context = FakeContext()
        self.context.add_node(labels=SELECTED | (labels or {}), nodeInfo={"kernelVersion": "6.8.0-1"})
        self.context.gpus = [physical_gpu(driver, vendor="intel")]
        self.modules = list(modules)

    @property
    def labels(self):
        return self.context.node()["metadata"]["labels"]

    def settle(self, *mappings, **fields):
        """Return whether the node needs a maintenance, once nothing else changes."""
        policy = spec(kernelModule={"kernelMappings": list(mappings), **fields}) if mappings else spec()
        self.context.cache.policy.spec = policy
        for _ in range(3):
            fleet = FleetSnapshot.from_cache(self.context)
            self.plan = kmm.plan(snapshot(policy, {kinds.KMM_MODULE: self.modules}, nodes=fleet.nodes))
            if not self.plan.frozen:
                self.modules = list(self.plan.objects)
            for module in self.modules:
                applied = json.dumps({"name": f"gpuyard/{module['metadata']['name']}"})
                module["metadata"]["annotations"] = {"gpuyard.dev/applied": applied}
            self.context.api.set_all(kinds.KMM_MODULE, self.modules)
            rollouts = asyncio.run(KernelModuleRollouts(self.context).rollouts(fleet))
        return any(rollout.tasks for rollout in rollouts)


def loaded(**more):
    cluster = Cluster([released_module(**more)], {READY: ""})
    assert not cluster.settle(OLD, **more)
    return cluster


@pytest.mark.parametrize("more", [{}, {"version": "1"}])
def test_an_upgrade_of_gpuyard_keeps_the_loaded_module_on_its_nodes(more):
    cluster = loaded(**more)
    (module,) = cluster.modules
    assert module["metadata"]["name"] == FIRST_MODULE_NAME
    assert module["spec"]["moduleLoader"] == released_module(**more)["spec"]["moduleLoader"]
    assert module["spec"]["selector"] == {MODULE_LABEL: cluster.labels[MODULE_LABEL]}
    assert module["spec"]["tolerations"] == [{"operator": "Exists"}]


def test_the_selector_is_not_narrowed_before_the_nodes_have_the_label():
    nodes = {"node": NodeView("node", {READY: ""}, True, Decimal(), Decimal(), {})}
    before = snapshot(made={kinds.KMM_MODULE: [released_module()]}, nodes=nodes)
    assert kmm.plan(before).frozen is True
    assert kmm.leaving(before).frozen is True


def test_the_revision_is_the_one_that_nodes_carry():
    assert wanted_driver(spec(kernelModule={"kernelMappings": [OLD]})).revision == "6c6e5e773a"


@pytest.mark.parametrize(
    ("mappings", "fields", "due", "reason"),
    [
        ([NEW], {}, True, "Upgrading"),
        ([OLD], {"firmwarePath": "/firmware"}, True, "Upgrading"),
        ([], {}, True, "Removing"),
        ([OLD], {"timeoutSeconds": 5}, False, "Loaded"),
        ([OTHER, OLD], {}, False, "Loaded"),
        ([OLD], {"version": "1"}, False, "Loaded"),
        ([NEW], {"version": "1"}, False, "Waiting"),
        ([OTHER], {}, False, "Waiting"),
        ([NEW | {"regexp": "^[[:digit:]]"}], {}, True, "Upgrading"),
    ],
)
def test_no_edit_reaches_a_loaded_driver_except_by_a_maintenance(mappings, fields, due, reason):
    cluster = loaded()
    module_spec = cluster.modules[0]["spec"]
    labels = dict(cluster.labels)
    assert cluster.settle(*mappings, **fields) == due
    assert cluster.plan.condition.reason == reason
    assert cluster.modules[0]["spec"] == module_spec
    assert cluster.labels == labels


@pytest.mark.parametrize("label", [VERSION_LABEL, VERSION])
def test_with_a_version_a_node_waits_for_its_label(label):
    """KMM would unload the first release's Module at a change of its label, so ours is asked for."""
    cluster = loaded(version="1")
    assert not cluster.settle(OLD, version="2")
    assert f"it lacks the label {VERSION_LABEL}=2" in cluster.plan.condition.message
    cluster.labels[label] = "2"
    assert cluster.settle(OLD, version="2")
    assert "version" not in cluster.modules[1]["spec"]["moduleLoader"]["container"]


def test_without_its_version_a_node_leaves_the_module_that_waits_for_that_label():
    cluster = loaded(version="1")
    assert not cluster.settle(OLD)
    del cluster.labels[READY]
    assert cluster.settle(OLD)


@pytest.mark.parametrize(("driver", "due"), [("xe", True), ("i915", False), (None, False)])
def test_the_first_load_is_a_maintenance_only_where_it_replaces_a_driver(driver, due):
    cluster = Cluster(driver=driver)
    assert cluster.settle(OLD) == due
    assert (MODULE_LABEL in cluster.labels) == (not due)


def test_a_node_that_no_agent_describes_keeps_its_driver():
    cluster = loaded()
    cluster.context.gpus = []
    assert not cluster.settle()
    assert len(cluster.modules) == 1
    assert MODULE_LABEL in cluster.labels


def test_an_image_is_the_same_whatever_its_module_is_called():
    cluster = loaded()
    cluster.settle(OLD | {"containerImage": "$MOD_NAME/${MOD_NAME}:$KERNEL_XYZ"})
    (mapping,) = cluster.modules[1]["spec"]["moduleLoader"]["container"]["kernelMappings"]
    assert mapping["containerImage"] == f"{FIRST_MODULE_NAME}/{FIRST_MODULE_NAME}:$KERNEL_XYZ"
