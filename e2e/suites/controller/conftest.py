"""The controller and the chart's objects, on a cluster with no kubelet and no agent."""

import pytest

from e2e.sandbox.cluster import cluster_with_accounts
from e2e.sandbox.cluster_env import ClusterEnv


@pytest.fixture(scope="session")
def cluster():
    with cluster_with_accounts() as cluster:
        yield cluster


@pytest.fixture(scope="class")
def env(cluster, network, tmp_path):
    """Each controller has a temporary history of its own, as with the chart's defaults."""
    with ClusterEnv(cluster, tmp_path) as env:
        yield env
