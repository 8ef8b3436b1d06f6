"""For suites whose `cluster` has the chart with no replica and no policy."""

import pytest

from e2e.sandbox.cluster_env import ClusterEnv
from e2e.sandbox.processes import why_no_namespaces


@pytest.fixture
def network(cluster, monkeypatch):
    """The test moves into the cluster's network, from which nothing else can be reached."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "*")
    with cluster.space.network():
        yield


@pytest.fixture
def site(cluster, network, simulate, tmp_path):
    with ClusterEnv(cluster, simulate, tmp_path) as site:
        yield site


@pytest.fixture(scope="session")
def kubelet_node(cluster):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    return cluster.add_kubelet_node()
