"""`kubectl gpu import` reads a real API server, which also accepts what the command prints."""

import json

import pytest
import yaml

from e2e.sandbox import chart
from e2e.sandbox.kubeapi import POLICIES, pods
from e2e.sandbox.peer_crds import PeerKind
from e2e.suites.scenario import Scenario
from tests.support.operator_settings import (
    BUSY_VALUES,
    config_map,
    nvidia_object,
    real_settings_files,
    time_slicing,
)
from tests.support.policies import INTEL_POLICY_SPEC

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
OPERATOR_POLICIES = "/apis/nvidia.com/v1/clusterpolicies"
SPEC = {"driver": {"enabled": True}, "devicePlugin": {"config": {"name": "sharing", "default": "any"}}}


def accepted(env, text):
    """Return the objects that the API server would store. It refuses an unknown field."""
    flags = ("--dry-run=server", "--validate=strict", "--output=json", "--filename=-")
    stored = json.loads(env.cluster.kubectl("apply", *flags, input=text))
    return {(item["kind"], item["metadata"]["name"]): item for item in stored.get("items", [stored])}


def content(item):
    return item["metadata"].get("namespace"), item.get("spec"), item.get("data")


def write(path, body):
    path.write_text(yaml.safe_dump(body))
    return f"--filename={path}"


@pytest.fixture(scope="class")
def operators_crd(env):
    crd = PeerKind("nvidia.com/v1", "ClusterPolicy", False, tuple(SPEC)).minimal_crd()
    crd["spec"]["names"]["plural"] = "clusterpolicies"
    env.add_object(CRDS, "clusterpolicies.nvidia.com", spec=crd["spec"])
    env.cluster.wait_for_crds("crd/clusterpolicies.nvidia.com")


@pytest.mark.usefixtures("operators_crd")
class TestImport(Scenario):
    def test_a_cluster_with_no_operators_settings_is_an_error(self, env):
        assert "give files with -f" in env.kubectl_gpu("import", code=1).stderr

    def test_the_clusters_settings_become_an_edit_of_the_policy_in_force(self, env):
        env.api.create(OPERATOR_POLICIES, nvidia_object("ClusterPolicy", "theirs", SPEC))
        env.api.patch(f"{OPERATOR_POLICIES}/theirs/status", {"status": {"namespace": "kube-public"}})
        for namespace, replicas in (("kube-public", 4), ("default", 9)):
            data = config_map("sharing", {"any": time_slicing(replicas)})["data"]
            env.add_object(f"/api/v1/namespaces/{namespace}/configmaps", "sharing", data=data)
        labels = {"nvidia.com/cuda.driver-version.full": "550.90.07"}
        env.add_node_object("theirs", labels, **{"nvidia.com/gpu": "4"})
        container = {"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
        env.add_object(pods("default"), "train", spec={"containers": [container]})
        before = env.api.get(f"{POLICIES}/default")["spec"]

        done = env.kubectl_gpu("import")

        stored = accepted(env, done.stdout)
        assert stored["ConfigMap", "sharing"]["data"] == {"any": time_slicing(4)}
        assert stored["ConfigMap", "sharing"]["metadata"]["namespace"] == chart.NAMESPACE
        assert stored["ClusterPolicy", "default"]["spec"]["resourceRegistration"] == "dp"
        assert stored["GPUDriver", "default"]["spec"]["version"] == "550.90.07"
        assert "an extended resource is asked for by 1 pod" in done.stderr
        assert "The ClusterPolicy default now has the mode dra" in done.stderr
        assert env.api.get(f"{POLICIES}/default")["spec"] == before

    def test_the_chart_makes_the_same_objects_from_the_values(self, env, tmp_path):
        flag = write(tmp_path / "theirs.yaml", BUSY_VALUES)
        values = tmp_path / "ours.yaml"
        values.write_text(env.kubectl_gpu("import", flag, "--values").stdout)
        only = ("--show-only=templates/policy.yaml", "--show-only=templates/resources.yaml")
        rendered = accepted(env, chart.render(f"--values={values}", *only))
        printed = accepted(env, env.kubectl_gpu("import", flag).stdout)
        assert len(printed) == 4
        assert {key: content(item) for key, item in rendered.items()} == {
            key: content(item) for key, item in printed.items()
        }

    def test_both_vendors_settings_make_one_policy(self, env, tmp_path):
        spec = INTEL_POLICY_SPEC | {"dra": {"deviceTaints": True}}
        intel = nvidia_object("ClusterPolicy", "intel", spec) | {"apiVersion": "intel.com/v1alpha1"}
        flags = write(tmp_path / "intel.yaml", intel), write(tmp_path / "nvidia.yaml", BUSY_VALUES)
        done = env.kubectl_gpu("import", *flags)
        assert accepted(env, done.stdout)["ClusterPolicy", "default"]["spec"]["vendors"] == [
            "nvidia",
            "intel",
        ]
        assert "The settings for intel are those of the mode dra" in done.stderr

    def test_the_operators_own_files_are_accepted_alone_and_together(self, env):
        flags = [f"--filename={path}" for path in real_settings_files()]
        for chosen in (*([flag] for flag in flags), flags):
            assert ("ClusterPolicy", "default") in accepted(env, env.kubectl_gpu("import", *chosen).stdout)
