"""Finds the packages and compiles the CDI hooks. The rest of the packaging is in pyproject.toml."""

import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from setuptools import Command, find_namespace_packages, setup
from setuptools.command.build import build

SOURCES = Path("vendors/cdi_hooks")
ARCHITECTURES = ("x86_64", "aarch64")
# A hook runs on the node, which may have any C library or none.
FLAGS = ("-static", "-O2", "-s", "-Wall", "-Wextra", "-D_FORTIFY_SOURCE=2", "-fstack-protector-strong")


def compiler(architecture: str) -> list[str]:
    if sys.platform == "linux" and architecture == platform.machine():
        return shlex.split(os.environ.get("CC") or "cc")
    return [f"{architecture}-linux-gnu-gcc"]


class BuildHooks(Command):
    """Each folder with a main.c is a hook. It is built for every architecture that has a compiler here.

    Only the agent needs the hooks, and it reports one that is missing. So the package still installs with no
    compiler, as it must for `kubectl gpu` on a laptop. GPUYARD_REQUIRE_HOOKS=1 makes that an error.
    """

    editable_mode = False

    def initialize_options(self) -> None:
        self.build_lib = ""

    def finalize_options(self) -> None:
        self.build_lib = self.get_finalized_command("build_py").build_lib

    def get_source_files(self) -> list[str]:
        return [str(path) for path in SOURCES.glob("*/*.[ch]")]

    def run(self) -> None:
        output = (SOURCES if self.editable_mode else Path(self.build_lib, "gpuyard", SOURCES)) / "bin"
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir(parents=True)
        for architecture in ARCHITECTURES:
            for main in sorted(SOURCES.glob("*/main.c")):
                sources = sorted([*main.parent.glob("*.c"), *SOURCES.glob("common/*.c")])
                program = output / f"{main.parent.name}-{architecture}"
                try:
                    subprocess.run([*compiler(architecture), *FLAGS, "-o", program, *sources], check=True)
                except (OSError, subprocess.CalledProcessError) as error:
                    if architecture == platform.machine() and os.environ.get("GPUYARD_REQUIRE_HOOKS"):
                        raise
                    logging.warning("The CDI hook %s is left out: %s", program.name, error)


class Build(build):
    sub_commands = [*build.sub_commands, ("build_hooks", None)]  # noqa: RUF012


def find_packages() -> list[str]:
    """Return every package below the mapped folders, which setuptools' own discovery does not follow."""
    folders = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    packages = list(folders)
    for package, folder in folders.items():
        for name in find_namespace_packages(folder):
            if any(Path(folder, *name.split(".")).glob("*.py")):
                packages.append(f"{package}.{name}")
    return packages


setup(packages=find_packages(), cmdclass={"build": Build, "build_hooks": BuildHooks})
