"""The fixtures that the unit tests and the cluster suites both use."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.sandbox.hosts import host_factory

REAL_CAPTURES = Path(__file__).parents[3] / "shared/data/nvidia-smi"


@pytest.fixture
def simulate(tmp_path):
    """Return a function that creates a simulated host, as in `simulate("h100:2,flex170")`."""
    return host_factory(tmp_path)


@pytest.fixture
def gpuyard():
    """Return a function that runs the installed `gpuyard` command to its end."""

    def run(*arguments, env=None):
        command = [Path(sys.executable).with_name("gpuyard"), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=env)

    return run


@pytest.fixture
def discover(gpuyard):
    """Return a function that runs `gpuyard discover`, which must succeed, and parses its output."""

    def run(*arguments, output="json"):
        done = gpuyard("discover", *arguments, "-o", output)
        assert done.stderr == ""
        assert done.returncode == 0
        return done.stdout if output == "table" else json.loads(done.stdout)

    return run


@pytest.fixture
def real_capture():
    """Return a function that gives the path of a real machine's `nvidia-smi -q -x`, such as "h100"."""
    if not REAL_CAPTURES.is_dir():
        pytest.skip("the real nvidia-smi captures in ../shared are absent")
    return lambda name: REAL_CAPTURES / f"{name}.xml"
