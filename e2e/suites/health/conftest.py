"""Faults, cordons, metrics and OTLP, on a cluster that keeps device taints and shows device health."""

import pytest

from e2e.sandbox.cluster import cluster_with_accounts


@pytest.fixture(scope="session")
def cluster():
    with cluster_with_accounts("DRADeviceTaints", "ResourceHealthStatus") as cluster:
        yield cluster
