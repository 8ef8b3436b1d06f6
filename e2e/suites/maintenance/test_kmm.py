"""An out-of-tree Intel driver, through Kernel Module Management."""

import json

import pytest

from e2e.sandbox.kubeapi import POLICIES
from e2e.sandbox.names import XE
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.maintenance.images import VALIDATOR

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
MODULES = "/apis/kmm.sigs.x-k8s.io/v1beta1/namespaces/gpuyard/modules"
MODULE = f"{MODULES}/gpuyard-gpu"
LABEL, PCI = "gpuyard.dev/kernel-module", "intel.feature.node.kubernetes.io/gpu-pci"
READY = "kmm.node.kubernetes.io/gpuyard."


def mappings(tag):
    return {"kernelMappings": [{"regexp": ".*", "containerImage": f"vendor.test/xe:{tag}"}]}


def test_kmms_own_crd_takes_the_module_once_kmm_is_there(site):
    site.begin(kernelModule=mappings("${KERNEL_FULL_VERSION}"))
    site.wait_for("KernelModuleReady", "NotInstalled")
    site.install_crds("kmm*")
    container = until("the Module", lambda: site.api.get(MODULE))["spec"]["moduleLoader"]["container"]
    (mapping,) = mappings("${KERNEL_FULL_VERSION}")["kernelMappings"]
    assert container["modprobe"]["moduleName"] == "xe"
    assert container["kernelMappings"] == [mapping | {"inTreeModulesToRemove": ["xe"]}]

    counts = {"desiredNumber": 3, "availableNumber": 2, "nodesMatchingSelectorNumber": 3}
    site.api.patch(f"{MODULE}/status", {"status": {"moduleLoader": counts}})
    site.wait_for("KernelModuleReady", "Loading", "2 of 3")
    assert site.settled()["kmmStatus"] == "2/3"
    site.change(kernelModule=None)
    until("it to go", lambda: not site.names(MODULES))


class Kmm:
    """Stands in for KMM, which loads a Module where it is selected, and unloads it where it is not, or has
    changed. It acts only in `step`, and cannot load the tag `broken`.
    """

    def __init__(self, site, rigs):
        self._site, self._rigs = site, rigs
        self.loaded = {rig.node.name: {} for rig in rigs}
        self.unloads = []
        """Each with its node, its tag, and the pods that ran there."""

    def tags(self):
        self.step()
        return [" ".join(tags.values()) for tags in self.loaded.values()]

    def step(self):
        modules = self._site.api.get(MODULES)["items"]
        for rig in self._rigs:
            node, labels = rig.node.name, self._site.labels(rig)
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
                rig.label(old | {f"{READY}{name}.ready": "" for name in wanted})
                self.loaded[node] = wanted

    def _pods(self, node):
        listed = self._site.api.get("/api/v1/namespaces/default/pods", fieldSelector=f"spec.nodeName={node}")
        return [pod["metadata"]["name"] for pod in listed["items"]]


def _tag(module):
    (mapping,) = module["spec"]["moduleLoader"]["container"]["kernelMappings"]
    return mapping["containerImage"].partition(":")[2]


@pytest.fixture
def rigs(site, kubelet_nodes):
    """Two nodes with the driver `1`, from the Module that the first release made."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    crd = {
        "group": "kmm.sigs.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "Module", "plural": "modules"},
        "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
    }
    site.add(CRDS, "modules.kmm.sigs.x-k8s.io", spec=crd)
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
    until("the CRD to be served", lambda: site.api.get(MODULES) is not None)
    # The rigs run the agents, so the DaemonSet must select no node.
    nowhere = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "no", "operator": "Exists"}]}]}
    policy = {
        "resourceRegistration": "dra",
        "dra": {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": nowhere}}},
        "validation": {"image": VALIDATOR},
        "disruption": {"maxUnavailable": 2},
        "kernelModule": mappings(1),
    }
    site.api.create(MODULES, module)
    site.put(POLICIES, "ClusterPolicy", "default", policy)
    found = [site.real(kubelet_nodes[0], "b60"), site.real(kubelet_nodes[1], "b60", mode="dp")]
    for rig in found:
        rig.label({PCI: "true"})
    yield found
    site.api.delete(POLICIES)
    for rig in found:
        rig.label({key: None for key in site.labels(rig) if key in (LABEL, PCI) or key.startswith(READY)})


def test_the_driver_is_changed_and_removed_node_by_node_and_never_under_a_pod(site, rigs):
    first, second = rigs
    kmm = Kmm(site, rigs)
    assert kmm.tags() == ["1", "1"]
    site.start()
    until(
        "the Module to select by label",
        lambda: kmm.tags() and LABEL in site.api.get(MODULE)["spec"]["selector"],
    )
    site.wait_for("KernelModuleReady", "Loaded")
    second.wait_for_allocatable({XE: 1})
    second.run_plain_pod("transcode", {XE: 1})
    assert (kmm.tags(), kmm.unloads, first.events("GPUMaintenanceStarted")) == (["1", "1"], [], [])

    site.change(
        kernelModule=mappings("broken") | {"timeoutSeconds": 1}, disruption={"podDeletion": {"force": True}}
    )
    until_equal(kmm.tags, ["", "1"])
    site.wait_for("KernelModuleReady", "Failed", "node-0 has failed")
    assert (site.marks(first), site.marks(second), site.living()) == ((True, []), (False, []), ["transcode"])

    site.change(kernelModule=mappings(2) | {"timeoutSeconds": 600}, disruption={"podDeletion": None})
    until_equal(kmm.tags, ["2", "1"])
    site.wait_for("MaintenanceReady", "Blocked", "node-1: default/transcode: no controller would replace it")
    assert "default/transcode" in site.kubectl_gpu("upgrade", "status").stdout

    # The deletion evicts nobody, whatever is allowed, and waits for the pod from the device plugin.
    site.api.delete(f"{POLICIES}/default")
    site.wait_for("Ready", "NodesInUse")
    site.change(disruption={"podDeletion": {"force": True}})
    until_equal(kmm.tags, ["", "1"])
    site.wait_for("MaintenanceReady", "Blocked", "node-1: default/transcode: this work evicts no pod")
    second.delete_pod("transcode")
    until_equal(kmm.tags, ["", ""])
    until("the policy and the Modules to go", lambda: not site.names(POLICIES) + site.names(MODULES))
    assert kmm.unloads == [("node-0", "1", []), ("node-0", "2", []), ("node-1", "1", [])]
    assert (site.marks(first), site.marks(second)) == ((False, []), (False, []))
