"""A copy of gpuyard to which the example vendor has been added, as CONTRIBUTING.md describes."""

import shutil
import sys
import tomllib
from pathlib import Path

from e2e.sandbox.chart import CHART
from e2e.sandbox.programs import PROJECT, run
from gpuyard.simulator.machine import SimulatedDevice

DRIVER = "gpu.acme.example"


def add_to_a_copy(folder: Path) -> list[str]:
    """Copy the source into `folder`, add the vendor, and return the command that runs that `gpuyard`."""
    source = folder / "gpuyard"
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    for package in project["tool"]["setuptools"]["package-dir"].values():
        shutil.copytree(PROJECT / package, source / package)

    # These two steps are all that adding a vendor takes.
    shutil.copytree(PROJECT / "examples/vendor/acme", source / "vendors/acme")
    names = source / "api/vendors.py"
    names.write_text(names.read_text().replace('"intel"]', '"intel", "acme"]'))

    return ["env", f"PYTHONPATH={folder}", sys.executable, "-P", "-m", "gpuyard.cli"]


def generate_chart(folder: Path) -> Path:
    """Return a copy of the chart, updated for the source in `folder` as `make generate` would update it."""
    chart = shutil.copytree(CHART, folder / "chart")
    script = "import json, hack.chart_vendors as module; print(json.dumps(module.chart_vendors()))"
    vendors = run("env", f"PYTHONPATH={folder}:{PROJECT}", sys.executable, "-P", "-c", script)
    (chart / "vendors.yaml").write_text(vendors)
    return chart


def acme_gpu(address: str, drm: int) -> SimulatedDevice:
    """Describe an Acme GPU for a simulated host. Its card node is /dev/dri/card<drm>."""
    return SimulatedDevice(
        address, 0xAC3E, 0x0001, 0x0302, "acme", root="pci0000:17", drm=drm, takes=["acme"]
    )
