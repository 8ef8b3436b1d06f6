from itertools import count

import pytest

from e2e.cluster import Cluster
from e2e.receiver import Receiver
from e2e.services import Postgres, SeaweedFS
from e2e.space import why_no_namespaces
from tests.inventory.site import Site

_numbers = count()


@pytest.fixture(scope="session")
def cluster():
    """The chart is installed with no replica and no policy. The daemons run as processes."""
    with Cluster(blank=True) as cluster:
        cluster.install_chart("--set=controller.replicas=0", "--set=policy.create=false")
        yield cluster


@pytest.fixture
def network(cluster, monkeypatch):
    """The test moves into the cluster's network, from which nothing else can be reached."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "*")
    with cluster.space.network():
        yield


@pytest.fixture
def site(cluster, network, simulate, tmp_path):
    with Site(cluster, simulate, tmp_path) as site:
        yield site


@pytest.fixture(scope="session")
def kubelet_node(cluster):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    return cluster.add_kubelet_node()


@pytest.fixture(scope="session")
def _postgres(cluster):
    with cluster.space.network():
        return Postgres(cluster.space)


@pytest.fixture
def postgres(_postgres, network):
    """`database` is a new one."""
    if not _postgres.process.running():
        _postgres.start()
    _postgres.database = f"test{next(_numbers)}"
    _postgres.query("postgres", f"CREATE DATABASE {_postgres.database}")
    return _postgres


@pytest.fixture(scope="session")
def _seaweed(cluster):
    with cluster.space.network():
        return SeaweedFS(cluster.space)


@pytest.fixture
def s3(_seaweed, network):
    """`bucket` is a new one."""
    if not _seaweed.process.running():
        _seaweed.start()
    _seaweed.bucket = f"test{next(_numbers)}"
    _seaweed.client.create_bucket(Bucket=_seaweed.bucket)
    return _seaweed


@pytest.fixture
def receiver(network):
    yield (receiver := Receiver())
    receiver.stop()
