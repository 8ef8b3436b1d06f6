"""An out-of-tree Intel driver, through Kernel Module Management."""

import json

import pytest

from e2e.sandbox.kubeapi import POLICIES
from e2e.sandbox.names import XE
from e2e.sandbox.peer_crds import KMM_CRDS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.maintenance.images import VALIDATOR
from e2e.suites.maintenance.node_pods import add_gpu_node, start_controller
from e2e.suites.scenario import Scenario

MODULES = "/apis/kmm.sigs.x-k8s.io/v1beta1/namespaces/gpuyard/modules"
MODULE = f"{MODULES}/gpuyard-gpu"
LABEL = "gpuyard.dev/kernel-module"
PCI = "intel.feature.node.kubernetes.io/gpu-pci"
READY = "kmm.node.kubernetes.io/gpuyard."


def mappings(tag):
    return {"kernelMappings": [{"regexp": ".*", "containerImage": f"vendor.test/xe:{tag}"}]}


class TestKmmModule(Scenario):
    def test_it_is_created_once_kmm_is_installed(self, env):
        start_controller(env, kernelModule=mappings("${KERNEL_FULL_VERSION}"))
        env.controller.wait_for_condition("KernelModuleReady", "NotInstalled")
        env.install_peer_crds(*KMM_CRDS)
        container = until("the Module", lambda: env.api.get(MODULE))["spec"]["moduleLoader"]["container"]
        (mapping,) = mappings("${KERNEL_FULL_VERSION}")["kernelMappings"]
        assert container["modprobe"]["moduleName"] == "xe"
        assert container["kernelMappings"] == [mapping | {"inTreeModulesToRemove": ["xe"]}]

    def test_its_progress_shows_in_the_policy(self, env):
        counts = {"desiredNumber": 3, "availableNumber": 2, "nodesMatchingSelectorNumber": 3}
        env.api.patch(f"{MODULE}/status", {"status": {"moduleLoader": counts}})
        env.controller.wait_for_condition("KernelModuleReady", "Loading", "2 of 3")
        assert env.controller.policy_status()["kmmStatus"] == "2/3"

    def test_it_goes_when_the_policy_drops_it(self, env):
        env.controller.change_policy(kernelModule=None)
        until("it to go", lambda: not env.names(MODULES))


class Kmm:
    """Stands in for KMM, which loads a Module where it is selected, and unloads it where it is not, or has
    changed. It acts only in `step`, and cannot load the tag `broken`.
    """

    def __init__(self, env, nodes):
        self._env = env
        self._nodes = nodes
        self.loaded = {node_env.name: {} for node_env in nodes}
        self.unloads = []
        """The node, the tag and the node's pods at the time of each unload."""

    def tags(self):
        self.step()
        return [" ".join(tags.values()) for tags in self.loaded.values()]

    def step(self):
        modules = self._env.api.get(MODULES)["items"]
        for node_env in self._nodes:
            node = node_env.name
            labels = node_env.labels()
            wanted = {
                module["metadata"]["name"]: tag
                for module in modules
                if module["spec"]["selector"].items() <= labels.items() and (tag := _tag(module)) != "broken"
            }
            assert len(wanted) <= 1
            gone = self.loaded[node].items() - wanted.items()
            self.unloads += [(node, tag, self._pods(node)) for _, tag in gone]
            if wanted != self.loaded[node]:
                old = {f"{READY}{name}.ready": None for name in self.loaded[node]}
                node_env.set_labels(old | {f"{READY}{name}.ready": "" for name in wanted})
                self.loaded[node] = wanted

    def _pods(self, node):
        listed = self._env.api.get("/api/v1/namespaces/default/pods", fieldSelector=f"spec.nodeName={node}")
        return [pod["metadata"]["name"] for pod in listed["items"]]


def _tag(module):
    (mapping,) = module["spec"]["moduleLoader"]["container"]["kernelMappings"]
    return mapping["containerImage"].partition(":")[2]


@pytest.fixture(scope="class")
def nodes(env, shared_kubelets):
    """Two nodes with the driver `1`, from the Module that the first release made."""
    env.install_peer_crds(*KMM_CRDS)
    container = {
        "modprobe": {"moduleName": "xe", "dirName": "/opt"},
        "kernelMappings": [mappings(1)["kernelMappings"][0] | {"inTreeModulesToRemove": ["xe"]}],
    }
    metadata = {
        "name": "gpuyard-gpu",
        "labels": {"app.kubernetes.io/managed-by": "gpuyard"},
        "annotations": {"gpuyard.dev/applied": json.dumps({"version": 1, "name": "gpuyard/gpuyard-gpu"})},
    }
    spec = {
        "selector": {"kubernetes.io/os": "linux", PCI: "true"},
        "tolerations": [{"operator": "Exists"}],
        "moduleLoader": {"serviceAccountName": "gpuyard-monitor", "container": container},
    }
    module = {"apiVersion": "kmm.sigs.x-k8s.io/v1beta1", "kind": "Module", "metadata": metadata, "spec": spec}
    until("the CRD to be served", lambda: env.api.get(MODULES) is not None)
    # The test runs the agents itself, so the DaemonSet must select no node.
    nowhere = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "no", "operator": "Exists"}]}]}
    policy = {
        "resourceRegistration": "dra",
        "dra": {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": nowhere}}},
        "validation": {"image": VALIDATOR},
        "disruption": {"maxUnavailable": 2},
        "kernelModule": mappings(1),
    }
    env.api.create(MODULES, module)
    env.put_resource(POLICIES, "ClusterPolicy", "default", policy)
    found = [
        add_gpu_node(env, shared_kubelets[0], "b60"),
        add_gpu_node(env, shared_kubelets[1], "b60", mode="dp"),
    ]
    for node in found:
        node.set_labels({PCI: "true"})
    yield found
    env.api.delete(POLICIES)
    for node in found:
        node.set_labels({key: None for key in node.labels() if key in (LABEL, PCI) or key.startswith(READY)})


class TestKernelModuleRollout(Scenario):
    def test_the_first_releases_module_is_taken_over_with_no_unload(self, env, nodes):
        self.first, self.second = nodes
        self.kmm = Kmm(env, nodes)
        assert self.kmm.tags() == ["1", "1"]
        env.controller.start()
        until(
            "the Module to select by label",
            lambda: self.kmm.tags() and LABEL in env.api.get(MODULE)["spec"]["selector"],
        )
        env.controller.wait_for_condition("KernelModuleReady", "Loaded")
        self.second.wait_for_allocatable({XE: 1})
        self.second.run_pod_with_limits("transcode", {XE: 1})
        assert self.kmm.tags() == ["1", "1"]
        assert self.kmm.unloads == []
        assert self.first.events("GPUMaintenanceStarted") == []

    def test_a_node_that_fails_stops_the_rollout(self, env):
        env.controller.change_policy(
            kernelModule=mappings("broken") | {"timeoutSeconds": 1},
            disruption={"podDeletion": {"force": True}},
        )
        until_equal(self.kmm.tags, ["", "1"])
        env.controller.wait_for_condition("KernelModuleReady", "Failed", "node-0 has failed")
        assert self.first.is_cordoned()
        assert self.first.taint_keys() == []
        assert self.second.is_in_service()
        assert env.live_pods() == ["transcode"]

    def test_the_driver_is_not_changed_under_a_pod(self, env):
        env.controller.change_policy(
            kernelModule=mappings(2) | {"timeoutSeconds": 600}, disruption={"podDeletion": None}
        )
        until_equal(self.kmm.tags, ["2", "1"])
        env.controller.wait_for_condition(
            "MaintenanceReady", "Blocked", "node-1: default/transcode: no controller would replace it"
        )
        assert "default/transcode" in env.kubectl_gpu("upgrade", "status").stdout

    def test_deleting_the_policy_evicts_no_pod(self, env):
        # The deletion evicts no pod, whatever is allowed, and waits for the pod from the device plugin.
        env.api.delete(f"{POLICIES}/default")
        env.controller.wait_for_condition("Ready", "NodesInUse")
        env.controller.change_policy(disruption={"podDeletion": {"force": True}})
        until_equal(self.kmm.tags, ["", "1"])
        env.controller.wait_for_condition(
            "MaintenanceReady", "Blocked", "node-1: default/transcode: this work evicts no pod"
        )

    def test_the_last_driver_is_unloaded_once_its_pod_has_ended(self, env):
        self.second.delete_pod("transcode")
        until_equal(self.kmm.tags, ["", ""])
        until("the policy and the Modules to go", lambda: not env.names(POLICIES) + env.names(MODULES))
        assert self.kmm.unloads == [("node-0", "1", []), ("node-0", "2", []), ("node-1", "1", [])]
        assert self.first.is_in_service()
        assert self.second.is_in_service()
