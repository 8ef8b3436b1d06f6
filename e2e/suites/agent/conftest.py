"""The agent alone, with no controller. Each test has a namespace of its own."""

import shutil
from itertools import count

import pytest

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.hosts import host_factory
from e2e.sandbox.kubeapi import EVENTS, claims, pods
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.api_proxy import ApiProxy

_numbers = count()


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_kubelet(cluster):
    """This suite's kubelet has its root outside /var/lib/kubelet, as on k0s."""
    if reason := why_no_namespaces():
        pytest.skip(reason)
    return cluster.add_kubelet_node(root_elsewhere=True)


@pytest.fixture(scope="class")
def namespace(cluster, network):
    name = f"test-{next(_numbers)}"
    labels = {"resource.kubernetes.io/admin-access": "true"}
    cluster.api.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
    account = f"/api/v1/namespaces/{name}/serviceaccounts/default"
    until("the namespace's service account", lambda: cluster.api.exists(account))
    return name


@pytest.fixture(scope="class")
def create_host(tmp_path):
    return host_factory(tmp_path)


@pytest.fixture(scope="class")
def bare_node(cluster, namespace, create_host):
    """A `NodeEnv` with no kubelet, so the test makes the kubelet's calls."""
    node = NodeEnv(cluster, cluster.add_bare_node(f"bare-{namespace}"), namespace, create_host)
    yield node
    node.stop_agents()
    cluster.api.delete(node.path)
    node.delete_slices()


@pytest.fixture(scope="class")
def real_node(cluster, shared_kubelet, namespace, create_host):
    """A `NodeEnv` on the shared kubelet, which is left as it was found."""
    node = NodeEnv(cluster, shared_kubelet, namespace, create_host)
    yield node
    if not shared_kubelet.kubelet.running():
        shared_kubelet.start_kubelet()
    for collection in (pods, claims):
        for name in (namespace, "default", "gpu-admin"):  # The examples use the last two.
            _delete_all(cluster.api, collection(name))
    leaked_specs = list(shared_kubelet.cdi_dir.glob("gpuyard*claim*"))
    node.stop_agents()
    node.set_mode(None)
    node.wait_for_allocatable({})
    shutil.rmtree(node.state_dir, ignore_errors=True)
    node.delete_slices()
    cluster.api.delete(EVENTS)
    assert not leaked_specs


def _delete_all(api, path):
    api.delete(path)
    until_equal(lambda: api.get(path)["items"], [])


@pytest.fixture(scope="class")
def proxy(cluster, network):
    with ApiProxy(cluster) as proxy:
        yield proxy
