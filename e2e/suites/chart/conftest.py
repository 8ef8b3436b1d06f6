"""The Dockerfile's image, installed on a real node. The tests share one cluster, and run in their order."""

import pytest

from e2e.sandbox import product_image
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.processes import why_no_namespaces
from e2e.suites.chart.release import add_volume
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost


@pytest.fixture(scope="session")
def cluster():
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with Cluster("DRAExtendedResource=true", blank=True) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def node(cluster):
    """A `NodeEnv` with a kubelet, our image and simulated GPUs. Its agent is the chart's pod."""
    node = NodeEnv(cluster, cluster.add_kubelet_node())
    node.sandbox.ctr("images", "import", product_image.archive())
    node.host = SimulatedHost.create(node.sandbox.folder / "host", models.machine("h100:4,flex170", "image"))
    add_volume(node, "history")
    return node
