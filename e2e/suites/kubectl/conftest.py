"""`kubectl gpu` against the real scheduler, with every DRA gate on but consumable capacity.

With that gate, Kubernetes 1.34.3's scheduler crashes on some claims (kubernetes#133705).
"""

import pytest

from e2e.sandbox.cluster import DRA_GATES, cluster_with_accounts
from e2e.sandbox.kubeapi import pods


@pytest.fixture(scope="session")
def cluster():
    gates = [gate for gate in DRA_GATES if gate != "DRAConsumableCapacity"]
    with cluster_with_accounts(*gates) as cluster:
        yield cluster


@pytest.fixture(scope="class")
def env(env):
    """The controller is running, and has a policy."""
    env.run_simulated_kernels()
    env.controller.start_with_policy()
    yield env
    env.api.delete(pods("default"), gracePeriodSeconds="0")  # Their nodes have no kubelet to end them.
