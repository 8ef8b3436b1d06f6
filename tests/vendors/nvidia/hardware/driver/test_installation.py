"""Where NVIDIA's user-space driver is looked for on a host, and where it is not."""

import platform
import shutil
from pathlib import Path

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.hardware.driver.installation import find_driver

LIB = f"usr/lib/{platform.machine()}-linux-gnu"
CUDA = "libcuda.so.570.86.15"


def put(host, name, text=""):
    path = host.root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def move(host, name, to):
    target = host.root / to
    target.parent.mkdir(parents=True, exist_ok=True)
    (host.root / name).rename(target)


def found(host, **settings):
    files = find_driver(Host(host.root, **settings)).by_file_name()
    return {name: str(path.relative_to(host.root)) for name, path in files.items()}


@pytest.mark.parametrize("root", ["/", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia"])
def test_a_driver_in_a_usual_place_is_mounted_from_its_path_on_the_host(simulate, scanner, root):
    edits = scanner("nvidia", simulate("l4", driver_root=root), runtime_root=Path("/")).backend.shared_edits()
    paths = {str(Path(root, LIB, CUDA)), str(Path(root, "usr/bin/nvidia-smi"))}
    assert paths < {mount.host_path for mount in edits.mounts}


def test_a_driver_that_the_host_says_nothing_of_needs_the_setting(simulate):
    host = simulate("l4", driver_root="/srv/gpu")
    with pytest.raises(GpuyardError, match="set --driver-root"):
        found(host)
    assert found(host, driver_root="/srv/gpu")["libcuda.so.1"] == f"srv/gpu/{LIB}/{CUDA}"


@pytest.mark.parametrize(
    "files",
    [
        {"etc/ld.so.cache": "glibc-ld.so.cache1.1\0/store/odd/libnvidia-ml.so.1\0"},
        {
            "etc/ld.so.conf": "include ld.so.conf.d/*.conf\n",
            "etc/ld.so.conf.d/gpu.conf": "/store/odd # NVIDIA",
        },
        {"etc/ld.so.conf": "\ufeff/store/odd\r\ninclude /etc/ld.so.conf\r\n"},
        {"etc/profile.d/gpu.sh": 'export LD_LIBRARY_PATH="$LD_LIBRARY_PATH:/store/odd"\n'},
    ],
)
def test_libraries_are_found_where_the_hosts_loader_is_told_to_look(simulate, files):
    host = simulate("l4")
    move(host, LIB, "store/odd")
    for name, text in files.items():
        put(host, name, text)
    assert found(host)["libcuda.so.1"] == f"store/odd/{CUDA}"


@pytest.mark.parametrize(
    ("folder", "files"),
    [
        ("opt/bin", {}),
        ("usr/libexec/nvidia/tesla/bin", {}),
        ("store/bin", {"etc/environment": 'PATH="/usr/bin:/store/bin"\n'}),
        ("store/bin", {"proc/1/environ": "HOME=/\0PATH=/store/bin:/bin\0"}),
        ("store/bin", {"etc/profile": "  export PATH=${PATH}:/store/bin\n"}),
        (
            "store/bin",
            {"etc/systemd/system/nvidia-pd.service": "ExecStart=-/store/bin/nvidia-persistenced -v"},
        ),
    ],
)
def test_programs_are_found_apart_from_the_libraries(simulate, folder, files):
    host = simulate("l4")
    move(host, "usr/bin/nvidia-smi", f"{folder}/nvidia-smi")
    for name, text in files.items():
        put(host, name, text)
    assert found(host)["nvidia-smi"] == f"{folder}/nvidia-smi"


@pytest.mark.parametrize("prefix", ["usr/local/glibc/usr", "opt/nvidia/current/usr"])
def test_a_driver_under_the_systems_own_folders_is_found_by_the_modules_version(simulate, prefix):
    host = simulate("l4")
    move(host, LIB, f"{prefix}/lib")
    move(host, "usr/bin/nvidia-smi", f"{prefix}/bin/nvidia-smi")
    files = found(host)
    assert files["libcuda.so.1"] == f"{prefix}/lib/{CUDA}"
    assert files["nvidia-smi"] == f"{prefix}/bin/nvidia-smi"


@pytest.mark.parametrize(
    "folder", ["var/lib/containerd/1/fs/usr/lib", "opt/volumes/pvc", "usr/local/scratch"]
)
def test_no_driver_is_taken_from_where_a_pod_can_write(simulate, folder):
    host = simulate("l4")
    move(host, LIB, folder)
    (host.root / folder).chmod(0o777 if folder.startswith("usr") else 0o755)
    with pytest.raises(GpuyardError, match="is not under"):
        found(host)


def test_libraries_in_separate_folders_are_gathered_without_the_32_bit_ones(simulate):
    host = simulate("l4")
    move(host, f"{LIB}/{CUDA}", f"store/cuda/{CUDA}")
    put(host, f"store/32/{CUDA}", "\x7fELF\x01")
    put(host, "etc/ld.so.cache", "\0/store/32/libcuda.so.1\0/store/cuda/libcuda.so.1\0")
    assert found(host)["libcuda.so.1"] == f"store/cuda/{CUDA}"


def test_an_absolute_link_stays_inside_the_drivers_root(simulate):
    host = simulate("l4", driver_root="/run/nvidia/driver")
    folder = host.root / "run/nvidia/driver" / LIB
    (folder / "../nvvm").touch()
    (folder / "libnvidia-nvvm.so.570.86.15").symlink_to("/usr/lib/nvvm")
    assert found(host)["libnvidia-nvvm.so.4"] == "run/nvidia/driver/usr/lib/nvvm"


def test_libraries_are_chosen_by_the_loaded_drivers_version(simulate):
    host = simulate("l4", driver_root="/run/nvidia/driver")
    inside = f"run/nvidia/driver/{LIB}"
    folder = host.root / inside
    for name in ("libnvidia-nvvm.so.550.1", "libc.so.6", "../nvvm"):
        (folder / name).touch()
    (folder / "libnvidia-nvvm.so.570.86.15").symlink_to("/usr/lib/nvvm")
    # A newer driver is installed, but its kernel module is not loaded yet.
    shutil.copy(folder / "libnvidia-ml.so.1", folder / "libnvidia-ml.so.580.1")
    (folder / "libnvidia-ml.so.1").unlink()
    (folder / "libnvidia-ml.so.1").symlink_to("libnvidia-ml.so.580.1")
    files = found(host)
    assert files["libnvidia-ml.so.1"] == f"{inside}/libnvidia-ml.so.570.86.15"
    assert not [name for name in files if name.endswith(("550.1", "580.1", "libc.so.6"))]
