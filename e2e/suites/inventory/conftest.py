from itertools import count

import pytest

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.http_receiver import HttpReceiver
from e2e.sandbox.services import Postgres, SeaweedFS
from e2e.suites.site_fixtures import (
    kubelet_node,  # noqa: F401
    network,  # noqa: F401
    site,  # noqa: F401
)

_numbers = count()
# ruff: noqa: F811


@pytest.fixture(scope="session")
def cluster():
    """The chart is installed with no replica and no policy. The daemons run as processes."""
    with Cluster(blank=True) as cluster:
        cluster.install_accounts()
        yield cluster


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
    yield (receiver := HttpReceiver())
    receiver.stop()
