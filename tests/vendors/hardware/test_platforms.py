"""WSL and Jetson are named, and not taken for hosts with no GPU."""

import subprocess
import sys

import pytest

from gpuyard.vendors.hardware import platforms
from gpuyard.vendors.hardware.host import Host
from tests.support.intel_sysfs import write
from tests.vendors.nvidia.captures import capture, card, element

JETSON = "This host is an NVIDIA Jetson (Tegra), which is not supported"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "host/sys").mkdir(parents=True)
    return tmp_path / "host"


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"dev/dxg": ""}, "WSL"),
        ({"proc/sys/kernel/osrelease": "5.15.167.4-microsoft-standard-WSL2"}, "WSL"),
        ({"etc/nv_tegra_release": "# R35 (release)"}, "Jetson"),
        ({"sys/devices/soc0/family": "Tegra"}, "Jetson"),
        ({"dev/nvhost-gpu": ""}, "Jetson"),
        ({"proc/sys/kernel/osrelease": "6.8.0-1021-azure"}, None),
    ],
)
def test_each_sign_of_a_platform_is_enough(root, files, name):
    write(root, files)
    assert platforms.unsupported_name(Host(root)) == name


def test_a_tegra_board_with_a_gpu_on_the_bus_is_supported(simulate):
    root = simulate("l4").root
    write(root, {"sys/devices/soc0/family": "Tegra"})
    assert platforms.unsupported(Host(root)) is None


def test_discover_names_the_platform(root, discover):
    write(root, {"etc/nv_tegra_release": "# R35 (release)"})
    assert discover("--host-root", root, output="table").startswith(JETSON)
    assert discover("--host-root", root)["unsupported"].startswith(JETSON)


def test_the_selftest_fails_naming_the_platform(root, gpuyard):
    write(root, {"etc/nv_tegra_release": "# R35 (release)"})
    done = gpuyard("selftest", "--host-root", root)
    assert done.returncode == 1
    assert JETSON in done.stdout


def test_the_agent_logs_the_platform_before_it_needs_a_cluster(root):
    write(root, {"dev/dxg": ""})
    flags = ["--node-name=a", f"--host-root={root}", f"--kubeconfig={root / 'absent'}"]
    done = subprocess.run(
        [sys.executable, "-m", "gpuyard.cli", "agent", *flags], capture_output=True, text=True
    )
    assert "This host is WSL, which is not supported" in done.stdout + done.stderr


def test_a_capture_from_windows_says_so(tmp_path, discover):
    path = tmp_path / "windows.xml"
    path.write_text(capture(card(element("driver_model/current_dm", "WDDM"))))
    assert "from Windows or WSL, which is not supported" in discover("--nvidia-smi-xml", path, output="table")
