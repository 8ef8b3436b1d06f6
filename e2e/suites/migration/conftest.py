"""A cluster that NVIDIA's GPU Operator has set up, with every node on a real kubelet."""

from contextlib import closing

import pytest

from e2e.sandbox.cluster import cluster_with_accounts
from e2e.sandbox.cluster_env import ClusterEnv
from e2e.sandbox.processes import why_no_namespaces


@pytest.fixture(scope="session")
def cluster():
    """The optional feature gates are off, as they are in a cluster that has only used device plugins."""
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with cluster_with_accounts() as cluster:
        yield cluster


@pytest.fixture(scope="class")
def env(cluster, network, tmp_path):
    """The cluster goes at the end too, so nothing in it is removed."""
    with closing(ClusterEnv(cluster, tmp_path)) as env:
        yield env
        for node in env.nodes:
            node.stop_agents()
        env.controller.stop()
