"""Partitions, sharing, passthrough and GPUClasses, with the optional DRA feature gates on or off."""

from contextlib import ExitStack
from functools import cache

import pytest

from e2e.sandbox.cluster import DRA_GATES, cluster_with_accounts


@pytest.fixture(scope="session")
def cluster_for_gates():
    """Return a function that gives the cluster for "on" or "off". Each starts at its first use."""
    with ExitStack() as stack:

        @cache
        def start(gates):
            enabled = DRA_GATES if gates == "on" else ()
            return stack.enter_context(cluster_with_accounts(*enabled))

        yield start


@pytest.fixture(scope="class")
def gates(request):
    """The gates are "on", unless a scenario sets `gates`, or a test function parametrizes it indirectly."""
    return getattr(request, "param", getattr(request.cls, "gates", "on"))


@pytest.fixture(scope="class")
def cluster(cluster_for_gates, gates):
    return cluster_for_gates(gates)


@pytest.fixture(scope="class")
def env(env):
    env.run_simulated_kernels()
    return env
