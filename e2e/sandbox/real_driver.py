"""A simulated host whose user-space driver is NVIDIA's real one, laid out as Debian installs it.

With no kernel driver the real NVML finds no card. So the agent alone sees the simulated one in its place,
and containers get the real file.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from e2e.sandbox import nvidia_packages, programs
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.nvidia_packages import CURRENT, LIBRARIES
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

_SIMULATED_ROOT = "simulated-driver"


@dataclass(frozen=True)
class RealDriver:
    host: SimulatedHost
    version: str

    def agent_command(self, gpuyard: Path = GPUYARD) -> list[str | Path]:
        """Return a command that runs `gpuyard` with the simulated NVML mounted over the real one."""
        name = f"libnvidia-ml.so.{self.version}"
        simulated = self.host.root / _SIMULATED_ROOT / LIBRARIES / name
        script = 'mount --bind "$0" "$1" && shift && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", script, simulated, self.host.root / CURRENT / name, gpuyard]


def create(root: Path, gpus: str, suite: str = nvidia_packages.NEWER) -> RealDriver:
    machine = models.machine(gpus, seed=root.name)
    machine.driver_root = f"/{_SIMULATED_ROOT}"
    machine.driver_version = machine.nvml["driver_version"] = version = nvidia_packages.version(suite)
    host = SimulatedHost.create(root, machine)
    link_tree(nvidia_packages.unpacked(suite), root)
    for path in (root / CURRENT).iterdir():
        if not path.name.endswith(version):
            _add_alternative(root, f"{LIBRARIES}/{path.name}", f"{CURRENT}/{path.name}")
    _add_alternative(root, "usr/bin/nvidia-smi", "usr/lib/nvidia/current/nvidia-smi")
    (root / "etc/ld.so.conf").write_text(f"/{LIBRARIES}\n")
    programs.run("ldconfig", "-r", root)
    return RealDriver(host, version)


def link_tree(source: Path, target: Path) -> None:
    """Copy a tree with hard links where the file system allows, since it has hundreds of megabytes."""
    target.mkdir(parents=True, exist_ok=True)
    copy = os.link if source.stat().st_dev == target.stat().st_dev else shutil.copy2
    shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True, copy_function=copy)


def _add_alternative(root: Path, name: str, target: str) -> None:
    """Make the two absolute links that update-alternatives would. They resolve only inside `root`."""
    alternative = f"etc/alternatives/nvidia--{Path(name).name}"
    (root / alternative).parent.mkdir(exist_ok=True)
    (root / alternative).symlink_to(f"/{target}")
    (root / name).symlink_to(f"/{alternative}")
