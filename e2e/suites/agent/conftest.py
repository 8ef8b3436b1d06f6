import shutil
from itertools import count

import pytest

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from e2e.suites.api_proxy import ApiProxy

_numbers = count()


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    """It also moves the test into the cluster's network, from which nothing else can be reached."""
    name, labels = f"test-{next(_numbers)}", {"resource.kubernetes.io/admin-access": "true"}
    cluster.api.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
    until(
        "its service account",
        lambda: cluster.api.exists(f"/api/v1/namespaces/{name}/serviceaccounts/default"),
    )
    with cluster.space.network():
        yield name


@pytest.fixture
def bare(cluster, namespace, simulate):
    """A node with no kubelet: the test makes the kubelet's calls."""
    rig = NodeEnv(cluster, cluster.add_bare_node(f"bare-{namespace}"), namespace, simulate)
    yield rig
    rig.stop_agents()
    cluster.api.delete(f"/api/v1/nodes/{rig.node.name}")
    rig.delete_slices()


@pytest.fixture(scope="session")
def kubelet_node(cluster):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    return cluster.add_kubelet_node(root_elsewhere=True)


@pytest.fixture
def real(cluster, kubelet_node, namespace, simulate):
    """The node with a real kubelet and containerd, left as it was found."""
    rig = NodeEnv(cluster, kubelet_node, namespace, simulate)
    yield rig
    if not kubelet_node.kubelet.running():
        kubelet_node.start_kubelet()
    for collection in (pods, claims):
        for name in (namespace, "default", "gpu-admin"):  # The examples use the last two.
            cluster.api.delete(collection(name))
            until(f"{collection(name)} to go", lambda: not cluster.api.get(collection(name))["items"])  # noqa: B023
    leaked = list(kubelet_node.cdi_dir.glob("gpuyard*claim*"))
    rig.stop_agents()
    rig.set_mode(None)
    rig.wait_for_allocatable({})
    shutil.rmtree(rig.state_dir, ignore_errors=True)
    rig.delete_slices()
    cluster.api.delete("/api/v1/namespaces/kube-system/events")
    assert not leaked


@pytest.fixture
def proxy(cluster, namespace):
    with ApiProxy(cluster) as proxy:
        yield proxy
