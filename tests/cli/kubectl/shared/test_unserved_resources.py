"""What is said about pods with `resources.limits` on a cluster that has no DRA extended resources."""

import asyncio
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import I915, NVIDIA_GPU
from gpuyard.allocator.resource_classes import NOT_SERVED
from gpuyard.cli.kubectl.commands.doctor import extended_resources
from gpuyard.cli.kubectl.shared.unserved_resources import find_unserved_resources

MODE = "gpuyard.dev/mode"
PATCH = """kubectl patch gpupolicy main --type merge -p '{"spec":{"resourceRegistration":"dp"}}'"""
LABEL = f"kubectl label nodes -l {MODE}=dra {MODE}=dp --overwrite"


class Cluster:
    """Stands in for the client. Each node has one NVIDIA GPU, which a device plugin offers in `dp` mode."""

    def __init__(self, mode, *node_modes, gate=False, pods=(), report=""):
        conditions = [{"type": "DeviceClassesReady", "message": report}]
        self.policies = [
            {
                "metadata": {"name": "main"},
                "spec": {"resourceRegistration": mode},
                "status": {"conditions": conditions},
            }
        ]
        nodes = [
            {
                "metadata": {"name": f"node-{n}", "labels": {MODE: label} if label else {}},
                "status": {"allocatable": {NVIDIA_GPU: "1" if (label or mode) == "dp" else "0"}},
            }
            for n, label in enumerate(node_modes)
        ]
        classes = [
            {"metadata": {"name": "gpu.gpuyard.dev"}, "spec": {}},
            {
                "metadata": {"name": "gpu.nvidia.com"},
                "spec": {"extendedResourceName": NVIDIA_GPU} if gate else {},
            },
        ]
        self.objects = {"nodes": nodes, "pods": pods, "deviceclasses": classes}

    async def list_or_none(self, path, query=None):
        return self.objects[path.rpartition("/")[2]]

    async def list_metadata(self, path, query):
        return [node["metadata"] for node in self.objects["nodes"] if node["metadata"]["labels"]]

    async def list_table(self, path, query=None):
        return None

    def unserved(self):
        gpus = [
            SimpleNamespace(node=node["metadata"]["name"], vendor="nvidia") for node in self.objects["nodes"]
        ]
        return asyncio.run(find_unserved_resources(self, self.policies, gpus))


def pod(name, limits, **spec):
    containers = [{"resources": {"limits": limits}}]
    return {"metadata": {"name": name, "namespace": "team"}, "spec": {"containers": containers, **spec}}


@pytest.mark.parametrize(
    "cluster",
    [
        Cluster("dra", None, gate=True),
        Cluster("dp", None),
        Cluster("none", None),
        Cluster("dra", "dp", "none"),
    ],
)
def test_nothing_is_said_where_dra_serves_such_pods_or_no_gpu_is_under_dra(cluster):
    assert cluster.unserved() is None


@pytest.mark.parametrize(
    ("cluster", "cure"),
    [
        (Cluster("dra", None, "dp"), PATCH),
        (Cluster("none", None, "dra"), LABEL),
        (Cluster("dra", None, "dra"), f"{PATCH} && {LABEL}"),
    ],
)
def test_the_cure_changes_whatever_puts_the_nodes_in_dra_mode(cluster, cure):
    assert cluster.unserved().cure == cure


def test_only_pods_that_no_device_plugin_could_serve_are_named():
    pods = [
        pod("waits-its-turn", {NVIDIA_GPU: 1}),
        pod("pinned", {NVIDIA_GPU: 1}, nodeSelector={MODE: "dra"}),
        pod("mig", {"nvidia.com/mig-1g.5gb": 1}),
        pod("other-vendor", {I915: 1}),
        pod("none", {"nvidia.com/gpu.shared": 0, "cpu": 1}),
    ]
    assert Cluster("dp", None, "dra", pods=pods).unserved().pods == ["team/mig", "team/pinned"]


def test_doctor_repeats_each_obstacle_that_the_controller_reports_with_its_fix():
    report = f"claims can use a.b. {NOT_SERVED}a/b: it is held; run: this. {NOT_SERVED}a/c: it is full; wait"
    cluster = Cluster("dra", gate=True, report=f"{report}; this is left alone")

    async def findings():
        checked = extended_resources.check_extended_resources(cluster, cluster.policies, None)
        return [(finding.message.removeprefix(NOT_SERVED), finding.fix) async for finding in checked]

    assert asyncio.run(findings()) == [("a/b: it is held", "Run: this"), ("a/c: it is full", "Wait")]
