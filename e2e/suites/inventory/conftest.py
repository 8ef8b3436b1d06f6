"""PhysicalGPUs, node labels, the history and its exporters, with real servers to export to."""

from itertools import count

import pytest

from e2e.sandbox.cluster import cluster_with_accounts
from e2e.sandbox.http_receiver import HttpReceiver
from e2e.sandbox.services import Postgres, SeaweedFS

_numbers = count()


@pytest.fixture(scope="session")
def cluster():
    with cluster_with_accounts() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_postgres(cluster):
    with cluster.space.network():
        return Postgres(cluster.space)


@pytest.fixture(scope="class")
def postgres(shared_postgres, network):
    """A running PostgreSQL server, whose `database` is new and empty."""
    if not shared_postgres.process.running():
        shared_postgres.start()
    shared_postgres.database = f"test{next(_numbers)}"
    shared_postgres.query("postgres", f"CREATE DATABASE {shared_postgres.database}")
    return shared_postgres


@pytest.fixture(scope="session")
def shared_s3(cluster):
    with cluster.space.network():
        return SeaweedFS(cluster.space)


@pytest.fixture(scope="class")
def s3(shared_s3, network):
    """A running S3 server, whose `bucket` is new and empty."""
    if not shared_s3.process.running():
        shared_s3.start()
    shared_s3.bucket = f"test{next(_numbers)}"
    shared_s3.client.create_bucket(Bucket=shared_s3.bucket)
    return shared_s3


@pytest.fixture(scope="class")
def receiver(network):
    receiver = HttpReceiver()
    yield receiver
    receiver.stop()
