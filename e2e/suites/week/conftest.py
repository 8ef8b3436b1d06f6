"""One cluster for the whole week, so the tests run in their order."""

import os
from pathlib import Path

import pytest

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.processes import why_no_namespaces
from e2e.suites.partitions.conftest import GATES
from e2e.suites.week import page
from e2e.suites.week.terminal import Shift


@pytest.fixture(scope="session")
def _shift(request, tmp_path_factory):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with (
        Cluster(*(f"{gate}=true" for gate in GATES), blank=True) as cluster,
        cluster.space.network(),
        Shift(cluster, tmp_path_factory.mktemp("week")) as shift,
    ):
        yield shift
    if (path := os.environ.get("WEEK_PAGE")) and not request.session.testsfailed:
        page.write(Path(path), shift.sections)


@pytest.fixture
def week(_shift, request):
    _shift.sections.append((request.function.__doc__, []))
    return _shift
