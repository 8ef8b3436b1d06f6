"""The Dockerfile's image, installed from plain manifests and by Kustomize."""

import json
import os
import re

import pytest

from e2e.sandbox import product_image, programs
from e2e.sandbox.kubeapi import AGENTS, pods
from e2e.sandbox.waiting import until
from e2e.suites.chart.release import (
    ALL_DEVICES,
    leftovers,
    wait_for_policy,
    wait_ready,
)
from e2e.suites.scenario import Scenario
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost


@pytest.fixture(scope="class")
def uninstalled(node):
    if node.cluster.helm("list", "--short"):
        node.cluster.helm("uninstall", "gpuyard", "--wait")
    node.cluster.kubectl("delete", "--ignore-not-found", "crd", "clusterpolicies.gpuyard.dev")


def run_recipe(node, heading, folder, values):
    """Run the commands under that heading of the page on installing without Helm, as they stand."""
    page = (programs.PROJECT / "docs/tasks/install-without-helm.md").read_text()
    commands = re.search(f"# {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    if not (folder / "charts").exists():
        (folder / "charts").symlink_to(programs.PROJECT / "charts")
    (folder / "values.yaml").write_text(json.dumps(values))
    cache = node.cluster.folder / "kubectl"
    environment = (f"KUBECONFIG={node.cluster.kubeconfig}", f"KUBECACHEDIR={cache}")
    node.cluster.space.run(
        "env", f"--chdir={folder}", *environment, "bash", "-ec", f"set -o pipefail\n{commands}"
    )


@pytest.mark.usefixtures("uninstalled")
class TestPlainManifestRecipes(Scenario):
    """The install page's commands for plain manifests, run exactly as they are written."""

    def test_the_recipe_installs_it(self, cluster, node, tmp_path):
        values = {"agent": {"hostRoot": str(node.host.root)}}
        run_recipe(node, "Install or upgrade", tmp_path, values)
        wait_ready(node)
        node.wait_for_devices(ALL_DEVICES)

    def test_the_recipe_upgrades_an_outdated_crd(self, cluster, node, tmp_path):
        field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/nvidia"
        removal = json.dumps([{"op": "remove", "path": field}])
        cluster.kubectl("patch", "crd", "clusterpolicies.gpuyard.dev", "--type=json", f"--patch={removal}")
        wait_for_policy(node, "CRDCurrent=False")

        # Beside NVIDIA's stack, with the driver mounted by hand where the host's root does not show one.
        host = SimulatedHost.create(
            node.sandbox.folder / "observed", models.machine("h100:4,flex170", "image")
        )
        with host.change() as machine:
            machine.driver_root = "/opt/driver"
            machine.nvml["driver_version"] = "590.1"
        (libraries,) = host.root.glob("opt/driver/usr/lib/*")
        access = {
            "additionalHostVolumes": [{"name": "driver", "hostPath": {"path": str(host.root)}}],
            "additionalVolumeMounts": [{"name": "driver", "mountPath": "/nvidia", "readOnly": True}],
            "extraEnv": [{"name": "LD_LIBRARY_PATH", "value": f"/nvidia/{libraries.relative_to(host.root)}"}],
        }
        self.values = {
            "agent": {"hostRoot": str(host.root)},
            "policy": {"spec": {"resourceRegistration": "none", "nvidia": {"denyIDs": ["0x27b8"]}}},
            "driverAccess": access,
        }
        run_recipe(node, "Install or upgrade", tmp_path, self.values)
        wait_for_policy(node, "CRDCurrent")

    def test_the_upgraded_agent_uses_a_driver_that_is_mounted_by_hand(self, cluster):
        until("the new driver", lambda: cluster.kubectl("get", "pgpu", "-owide").count(" 590.1") == 4)

    def test_the_recipe_removes_all_but_the_history(self, node, tmp_path):
        claim = "/api/v1/namespaces/gpuyard/persistentvolumeclaims/gpuyard-history"
        if not node.api.exists(claim):
            spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}}
            node.api.create(claim.rpartition("/")[0], {"metadata": {"name": "gpuyard-history"}, "spec": spec})
        run_recipe(node, "Remove", tmp_path, self.values | {"history": {"persistence": {"enabled": True}}})
        vendors = ("nvidia.com/", "gpu.intel.com/", "intel.feature.")  # An observer leaves these labels.
        until("nothing else to be left", lambda: all(name.startswith(vendors) for name in leftovers(node)))
        assert "deletionTimestamp" not in node.api.get(claim)["metadata"]


@pytest.mark.usefixtures("uninstalled")
def test_kustomize_installs_it_too(cluster, node, tmp_path):
    (stored,) = (
        name for name in node.sandbox.ctr("images", "ls", "-q").split() if product_image.IMAGE in name
    )
    node.sandbox.ctr("images", "tag", stored, "registry.example/gpuyard:1")
    flag = {
        "op": "add",
        "path": "/spec/template/spec/containers/0/args/-",
        "value": f"--host-root={node.host.root}",
    }
    overlay = {
        "resources": [os.path.relpath(programs.PROJECT / "deploy", tmp_path)],
        "images": [{"name": "gpuyard", "newName": "registry.example/gpuyard", "newTag": "1"}],
        "patches": [{"target": {"kind": "Deployment"}, "patch": json.dumps([flag])}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    cluster.kubectl("apply", "--server-side", "--force-conflicts", "--kustomize", tmp_path)
    cluster.wait_for_crds("crd/clusterpolicies.gpuyard.dev")
    cluster.kubectl("apply", f"--filename={programs.PROJECT}/examples/policies/dra.yaml")
    wait_ready(node)
    node.wait_for_devices(ALL_DEVICES)
    assert (
        node.api.get(AGENTS)["spec"]["template"]["spec"]["containers"][0]["image"]
        == "registry.example/gpuyard:1"
    )

    cluster.kubectl("delete", "gpupolicy", "--all")
    cluster.kubectl("delete", "--ignore-not-found", f"--filename={programs.PROJECT}/deploy/gpuyard.yaml")
    until("nothing to be left", lambda: not leftovers(node))


def test_the_collectors_overlay_runs_from_the_image(node, tmp_path):
    overlay = {
        "resources": [os.path.relpath(programs.PROJECT / "deploy/collect/stdout", tmp_path)],
        "configMapGenerator": [{"name": "gpuid", "behavior": "merge", "literals": ["CLUSTER_NAME=east"]}],
        "replicas": [{"name": "gpuid", "count": 1}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    node.cluster.kubectl("apply", "--kustomize", tmp_path)
    lease = "/apis/coordination.k8s.io/v1/namespaces/gpuid/leases/gpuid-leader"
    holder = until("a leader", lambda: node.api.get(lease))["spec"]["holderIdentity"]
    assert holder.startswith(f"{node.api.get(pods('gpuid'))['items'][0]['metadata']['name']}_")
    # The upgrade tests use this cluster next.
    node.api.delete("/apis/apps/v1/namespaces/gpuid/deployments/gpuid")
