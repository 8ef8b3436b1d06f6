"""One cluster for the whole week. With WEEK_PAGE set, a run that passes writes that page."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from e2e.sandbox.cluster import DRA_GATES, Cluster
from e2e.sandbox.cluster_env import ClusterEnv
from e2e.sandbox.processes import why_no_namespaces
from e2e.suites.week import page
from e2e.suites.week.terminal import Terminal
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost


@pytest.fixture(scope="session")
def cluster():
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with Cluster(*(f"{gate}=true" for gate in DRA_GATES), blank=True) as cluster:
        yield cluster


@pytest.fixture(scope="class")
def env(cluster, network, tmp_path):
    """The controller is the chart's pod. The cluster goes at the end too, so nothing in it is removed."""

    def create_host(gpus):
        """The seed keeps the serials on the page the same from run to run."""
        return SimulatedHost.create(tmp_path / gpus.replace(":", "-"), models.machine(gpus, seed=gpus))

    with closing(ClusterEnv(cluster, tmp_path, create_host)) as env:
        env.run_simulated_kernels()
        yield env
        for node in env.nodes:
            node.stop_agents()
        assert "traceback" not in cluster.kubectl("logs", "-ngpuyard", "deployment/gpuyard-controller")


@pytest.fixture(scope="class")
def terminal(env, request):
    terminal = Terminal(env.cluster)
    yield terminal
    path = os.environ.get("WEEK_PAGE")
    if path and not request.session.testsfailed:
        page.write(Path(path), terminal.sections)


@pytest.fixture(autouse=True)
def section(terminal, request):
    """Each test's docstring and commands make one section of the page."""
    terminal.begin_section(request.function.__doc__)
