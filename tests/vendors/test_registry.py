"""A vendor is one folder and one name, and its hardware code is loaded only where it is needed."""

import json
import re
import subprocess
import sys

import pytest

from e2e.sandbox import third_vendor
from e2e.sandbox.names import SLOTS
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost


@pytest.fixture(scope="module")
def with_acme(tmp_path_factory):
    """Runs a `gpuyard` that has the example vendor, and returns its output."""
    command = third_vendor.add_to_a_copy(tmp_path_factory.mktemp("source"))

    def run(*arguments):
        done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def acme_host(tmp_path_factory):
    machine = models.machine("b60", seed="acme")
    machine.cards = [third_vendor.acme_gpu(SLOTS[0], drm=1)]
    return SimulatedHost.create(tmp_path_factory.mktemp("host"), machine)


def test_a_third_vendors_gpu_gets_a_slice_under_its_own_driver(with_acme, acme_host):
    (item,) = json.loads(with_acme("discover", "--host-root", acme_host.root, "-o", "slices"))["items"]
    assert item["spec"]["driver"] == third_vendor.DRIVER
    (device,) = item["spec"]["devices"]
    assert device["name"] == "gpu-0000-18-00-0"
    assert device["attributes"]["gpuyard.dev/vendor"] == {"string": "acme"}


def test_a_third_vendors_gpu_is_counted_in_the_node_labels(with_acme, acme_host):
    labels = json.loads(with_acme("discover", "--host-root", acme_host.root, "-o", "labels"))
    assert labels["gpuyard.dev/acme.count"] == "1"


def test_the_selftest_skips_the_comparison_for_a_vendor_with_no_inspector(with_acme, acme_host):
    report = json.loads(with_acme("selftest", "--host-root", acme_host.root, "-o", "json"))
    skipped = [check["message"] for check in report["checks"] if check["result"] == "skipped"]
    assert "gpuyard knows no tool of this vendor to compare with" in skipped


@pytest.mark.parametrize("module", ["gpuyard.controller.main", "gpuyard.cli.kubectl.main"])
def test_a_program_that_runs_off_the_node_loads_no_vendors_hardware_code(module):
    script = (
        f"import sys, {module}; from gpuyard.vendors import registry; "
        "registry.vendor_profiles(); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "gpuyard.vendors.nvidia.profile.vendor_profile" in loaded
    assert [name for name in loaded if re.match(r"gpuyard\.vendors\.(\w+\.)?hardware", name)] == []
