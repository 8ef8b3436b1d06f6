"""`kubectl gpu` against the real scheduler, with every gate on but consumable capacity.

With that, Kubernetes 1.34.3's scheduler crashes on some claims (kubernetes#133705).
"""

import pytest

from e2e.sandbox.cluster import Cluster
from e2e.suites.partitions.conftest import GATES
from e2e.suites.partitions.workshop import Workshop
from e2e.suites.site_fixtures import (
    kubelet_node,  # noqa: F401
    network,  # noqa: F401
)

ROOM = {"cpu": "8", "memory": "8Gi", "pods": "110"}


class Floor(Workshop):
    """Its nodes have no kubelet, so a pod is scheduled and never starts."""

    def __exit__(self, *_):
        self.api.delete("/api/v1/namespaces/default/pods", gracePeriodSeconds="0")
        super().__exit__()

    def bare(self, gpus, *flags):
        rig = self.node(gpus)
        status = {"capacity": ROOM, "allocatable": ROOM, "conditions": [{"type": "Ready", "status": "True"}]}
        self.api.patch(f"/api/v1/nodes/{rig.node.name}/status", {"status": status})
        rig.label({"kubernetes.io/hostname": rig.node.name})
        self.callback(rig.delete_slices)
        rig.launch("--rescan-interval=1", *flags)
        return rig


@pytest.fixture(scope="session")
def cluster():
    with Cluster(*(f"{gate}=true" for gate in GATES if "Capacity" not in gate), blank=True) as cluster:
        cluster.install_accounts()
        yield cluster


@pytest.fixture
def site(cluster, network, simulate, tmp_path):  # noqa: F811
    with Floor(cluster, simulate, tmp_path) as site:
        site.open()
        yield site
