"""Drivers, firmware, recovery, validation and container runtimes, on two nodes with real kubelets."""

import pytest

from e2e.sandbox.cluster import cluster_with_accounts
from e2e.sandbox.kubeapi import DISRUPTION_BUDGETS, DRIVERS, FIRMWARE, RECOVERY, pods
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until_equal
from e2e.suites.maintenance import images
from e2e.suites.maintenance.node_pods import enable_node_pods


@pytest.fixture(scope="session")
def cluster():
    with cluster_with_accounts() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_kubelets(cluster):
    """Two nodes with real kubelets, which have loaded our image and the validator's."""
    if reason := why_no_namespaces():
        pytest.skip(reason)
    nodes = [cluster.add_kubelet_node() for _ in range(2)]
    for node in nodes:
        images.load_ours(node)
    return nodes


@pytest.fixture(scope="class")
def env(env):
    """The controller can run its pods on the nodes."""
    enable_node_pods(env)
    yield env
    for collection in (DISRUPTION_BUDGETS, DRIVERS, FIRMWARE, RECOVERY, pods("default")):
        env.api.delete(collection)
    # These pods can end only while the agents and the simulated kernels still run.
    until_equal(lambda: env.names(pods("gpuyard")), [])
