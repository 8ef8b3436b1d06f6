import pytest

from e2e.sandbox.cluster import Cluster
from e2e.suites.site_fixtures import (
    kubelet_node,  # noqa: F401
    network,  # noqa: F401
    site,  # noqa: F401
)


@pytest.fixture(scope="session")
def cluster():
    """With the two gates that the other suites' clusters lack."""
    with Cluster("DRADeviceTaints=true", "ResourceHealthStatus=true", blank=True) as cluster:
        cluster.install_accounts()
        yield cluster


@pytest.fixture
def real(site, kubelet_node):  # noqa: F811
    """The node with a kubelet, with no host and no agent yet."""
    rig = site.node(real=kubelet_node)
    site.callback(rig.delete_slices)
    site.callback(rig.wait_for_allocatable, {})
    return rig
