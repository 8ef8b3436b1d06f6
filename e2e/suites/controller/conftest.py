import pytest

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.controller_env import ControllerEnv


@pytest.fixture(scope="session")
def chart_cluster():
    """The chart is installed with no replica and no policy, and there is no kubelet."""
    with Cluster(blank=True) as cluster:
        cluster.install_accounts()
        yield cluster


@pytest.fixture
def fleet(chart_cluster):
    with chart_cluster.space.network(), ControllerEnv(chart_cluster) as fleet:
        yield fleet
