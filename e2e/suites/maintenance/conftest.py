"""Drivers, firmware, recovery, validation and runtimes, on two nodes with real kubelets."""

import pytest

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.processes import why_no_namespaces
from e2e.suites.maintenance import images
from e2e.suites.maintenance.yard import Yard
from e2e.suites.site_fixtures import network  # noqa: F401


@pytest.fixture(scope="session")
def cluster():
    with Cluster(blank=True) as cluster:
        cluster.install_accounts()
        yield cluster


@pytest.fixture(scope="session")
def kubelet_nodes(cluster):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    nodes = [cluster.add_kubelet_node() for _ in range(2)]
    for node in nodes:
        images.load_ours(node)
    return nodes


@pytest.fixture
def site(cluster, network, simulate, tmp_path):  # noqa: F811
    with Yard(cluster, simulate, tmp_path) as site:
        yield site
