"""Installs gpuyard with no package index, beside only the dependencies that it declares, and runs it."""

import shutil
import sys
import sysconfig
import tomllib
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from e2e.sandbox.names import FLEX, GPU
from e2e.sandbox.programs import PROJECT, run
from gpuyard.simulator.host import SimulatedHost


def closure(requirements, found, extras=()):
    """Add the installed distributions of `requirements`, and of theirs, to `found`, and return it."""
    for requirement in map(Requirement, requirements):
        marker = requirement.marker
        if requirement.name not in found and (
            not marker or any(marker.evaluate({"extra": e}) for e in ("", *extras))
        ):
            found[requirement.name] = installed = distribution(requirement.name)
            closure(installed.requires or [], found, requirement.extras)
    return found


@pytest.fixture
def source(tmp_path):
    """The working tree, committed to a repository of its own."""
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=PROJECT).splitlines():
        if (PROJECT / name).exists():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, tmp_path / "source" / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (("init",), ("add", "."), (*identity, "commit", "--no-gpg-sign", "-m", "Copy")):
        run("git", *step, cwd=tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def venv(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", folder := tmp_path / "venv")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    needed = closure(project["project"]["dependencies"] + project["build-system"]["requires"], {})
    tops = {
        file.parts[0]: found.locate_file(file.parts[0]) for found in needed.values() for file in found.files
    }
    for name in tops.keys() - {"..", "__pycache__"}:
        (packages / name).symlink_to(tops[name])
    return folder


def install(form, source, venv, tmp_path):
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python")
    offline = ("--no-index", "--no-build-isolation")
    target = f"git+file://{source}"
    if form == "wheel":
        run(*pip, "wheel", *offline, "--no-deps", "--wheel-dir", tmp_path, source)
        (target,) = tmp_path.glob("*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(target).namelist()} == {
            "gpuyard"
        }
    run(*pip, "install", *offline, target, cwd=tmp_path)
    shutil.rmtree(source)


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_package_runs_the_agent_outside_the_checkout(bare_node, source, venv, tmp_path, form):
    install(form, source, venv, tmp_path)
    run(venv / "bin/gpuyard", "simulate", "create", tmp_path / "host", "--gpus", "h100,flex170", cwd=tmp_path)
    bare_node.host = SimulatedHost(tmp_path / "host")
    bare_node.start_agent(command=[venv / "bin/gpuyard"])
    bare_node.wait_for_devices([GPU[0], FLEX[1]])
    assert "/dev/nvidia0" in bare_node.granted_device_nodes(
        bare_node.prepare(bare_node.allocate("a", GPU[0]))
    )
    assert run(venv / "bin/python", "-Pc", "import gpuyard.api as a; print(a.__file__)").startswith(str(venv))
    (spec,) = bare_node.cdi_specs()
    assert any("nvidia-driver" in hook["path"] for hook in spec["containerEdits"]["hooks"])
