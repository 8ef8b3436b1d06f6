"""The fixtures that all suites share. Each suite's own conftest.py provides `cluster`.

They have class scope, so a test function gets fresh ones, and the steps of a `Scenario` share theirs.
"""

from functools import cache

import pytest

from e2e.sandbox.cluster_env import ClusterEnv
from e2e.sandbox.processes import why_no_namespaces
from e2e.suites.scenario import Scenario
from tests.support.fixtures import discover, gpuyard, real_capture, simulate  # noqa: F401

_FAILED_STEP = pytest.StashKey[str]()


def pytest_runtest_makereport(item, call):
    has_failed = call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception)
    if has_failed and item.cls and issubclass(item.cls, Scenario):
        item.parent.stash.setdefault(_FAILED_STEP, item.name)


def pytest_runtest_setup(item):
    """Skip the rest of a scenario after a failure, since each later step would wait out its timeout."""
    if _FAILED_STEP in item.parent.stash:
        pytest.skip(f"the earlier step {item.parent.stash[_FAILED_STEP]} has failed")


@pytest.fixture(scope="class")
def tmp_path(tmp_path_factory):
    """Like pytest's own fixture, but the steps of a scenario share it."""
    return tmp_path_factory.mktemp("test")


@pytest.fixture(scope="class")
def network(cluster):
    """Move the test into the cluster's network namespace, from which nothing else can be reached."""
    with pytest.MonkeyPatch.context() as patch, cluster.space.network():
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "*")
        yield


@pytest.fixture(scope="class")
def env(cluster, network, tmp_path):
    """A `ClusterEnv` with no controller, policy or node yet."""
    with ClusterEnv(cluster, tmp_path) as env:
        env.keep_history_across_restarts()
        yield env


@cache
def _start_kubelet_once(cluster):
    return cluster.add_kubelet_node()


@pytest.fixture(scope="class")
def shared_kubelet(cluster):
    """The cluster's node with a real kubelet and containerd. It starts at its first use, and stays up."""
    if reason := why_no_namespaces():
        pytest.skip(reason)
    return _start_kubelet_once(cluster)


@pytest.fixture(scope="class")
def real_node(env, shared_kubelet):
    """A `NodeEnv` on the shared kubelet, with no simulated host and no agent yet."""
    node = env.add_node(sandbox=shared_kubelet)
    env.callback(node.delete_slices)
    env.callback(node.wait_for_allocatable, {})
    return node
