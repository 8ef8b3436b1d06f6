"""Partitions, sharing, passthrough and GPUClass. A test has the gates on, unless it asks otherwise."""

from contextlib import ExitStack
from functools import cache

import pytest

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.processes import why_no_namespaces
from e2e.suites.partitions.workshop import Workshop
from e2e.suites.site_fixtures import network  # noqa: F401

GATES = ("DRAPartitionableDevices", "DRAConsumableCapacity", "DRAExtendedResource", "DRADeviceTaints")


@pytest.fixture(scope="session")
def clusters():
    with ExitStack() as stack:

        @cache
        def start(gates):
            flags = [f"{gate}=true" for gate in GATES if gates == "on"]
            cluster = stack.enter_context(Cluster(*flags, blank=True))
            cluster.install_accounts()
            cluster.kubelet_node = cache(cluster.add_kubelet_node)
            return cluster

        yield start


@pytest.fixture
def gates():
    return "on"


@pytest.fixture
def cluster(clusters, gates):
    return clusters(gates)


@pytest.fixture
def site(cluster, network, simulate, tmp_path):  # noqa: F811
    with Workshop(cluster, simulate, tmp_path) as site:
        yield site


@pytest.fixture
def real(site):
    """The node with a kubelet, with no host and no agent yet."""
    if reason := why_no_namespaces():
        pytest.skip(reason)
    rig = site.node(real=site.cluster.kubelet_node())
    site.callback(rig.delete_slices)
    site.callback(rig.wait_for_allocatable, {})
    return rig
