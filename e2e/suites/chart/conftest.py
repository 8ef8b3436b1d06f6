import pytest

from e2e.sandbox import product_image
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.processes import why_no_namespaces
from e2e.suites.chart.release import add_volume
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost


@pytest.fixture(scope="session")
def node():
    if why := why_no_namespaces():
        pytest.skip(why)
    with Cluster("DRAExtendedResource=true", blank=True) as cluster:
        rig = NodeEnv(cluster, cluster.add_kubelet_node(), "default", None)
        rig.node.ctr("images", "import", product_image.archive())
        rig.host = SimulatedHost.create(rig.node.folder / "host", models.machine("h100:4,flex170", "image"))
        # All that differs from a real installation.
        rig.simulated = f"--set=agent.hostRoot={rig.host.root}"
        add_volume(rig, "history")
        yield rig
