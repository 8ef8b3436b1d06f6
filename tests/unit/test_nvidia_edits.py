import platform
import shutil
from pathlib import Path

import pytest

from gpuyard.api.errors import GpuyardError

LIB = f"usr/lib/{platform.machine()}-linux-gnu"


def mounts(scanner, host, **settings):
    edits = scanner("nvidia", host, **settings).adapter.shared_edits()
    return {mount.container_path: mount.host_path for mount in edits.mounts}


@pytest.mark.parametrize("root", ["/", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia"])
def test_a_driver_in_a_usual_place_is_found_and_mounted_from_its_path_on_the_host(simulate, scanner, root):
    found = mounts(scanner, simulate("l4", driver_root=root), runtime_root=Path("/"))
    for folder in (f"/{LIB}", "/usr/lib64"):
        for name in ("libcuda.so", "libcuda.so.1", "libcuda.so.570.86.15"):
            assert found[f"{folder}/{name}"] == str(Path(root, LIB, "libcuda.so.570.86.15"))
    assert found["/usr/bin/nvidia-smi"] == str(Path(root, "usr/bin/nvidia-smi"))


def test_a_driver_elsewhere_needs_the_setting(simulate, scanner):
    host = simulate("l4", driver_root="/opt/nvidia")
    with pytest.raises(GpuyardError, match="set --driver-root"):
        mounts(scanner, host)
    assert scanner("nvidia", host, driver_root="/opt/nvidia").problems() == [None]


def test_libraries_are_chosen_by_the_loaded_drivers_version_and_links_stay_in_its_root(simulate, scanner):
    host = simulate("l4", driver_root="/run/nvidia/driver")
    folder = host.root / "run/nvidia/driver" / LIB
    for name in ("libnvidia-nvvm.so.570.86.15", "libnvidia-nvvm.so.550.1", "libc.so.6"):
        (folder / name).touch()
    (folder / "libnvidia-nvvm.so.4").symlink_to(f"/{LIB}/libnvidia-nvvm.so.570.86.15")
    # A newer driver is installed, but its kernel module is not loaded yet.
    shutil.copy(folder / "libnvidia-ml.so.1", folder / "libnvidia-ml.so.580.1")
    (folder / "libnvidia-ml.so.1").unlink()
    (folder / "libnvidia-ml.so.1").symlink_to("libnvidia-ml.so.580.1")
    found = mounts(scanner, host)
    assert found["/usr/lib64/libnvidia-nvvm.so.4"] == str(folder / "libnvidia-nvvm.so.570.86.15")
    assert found["/usr/lib64/libnvidia-ml.so.1"] == str(folder / "libnvidia-ml.so.570.86.15")
    assert not [name for name in found if name.endswith(("550.1", "580.1", "libc.so.6"))]


def test_a_folder_that_only_the_loaders_cache_knows_is_found(simulate, scanner):
    host = simulate("l4")
    (host.root / LIB).rename(host.root / "usr/lib/odd")
    (host.root / "etc/ld.so.cache").write_bytes(b"glibc-ld.so.cache1.1\xff\0/usr/lib/odd/libnvidia-ml.so.1\0")
    assert mounts(scanner, host)["/usr/lib64/libcuda.so.1"].endswith("odd/libcuda.so.570.86.15")


def test_firmware_graphics_files_and_sockets_come_along_only_while_they_exist(simulate, scanner):
    host = simulate("l4")
    socket = "run/nvidia-persistenced/socket"
    for name in (
        "lib/firmware/nvidia/570.86.15/gsp_ga10x.bin",
        "usr/share/vulkan/icd.d/nvidia_icd.json",
        socket,
    ):
        (host.root / name).parent.mkdir(parents=True)
        (host.root / name).touch()
    adapter = scanner("nvidia", host).adapter
    writable = {mount.container_path: mount.writable for mount in adapter.shared_edits().mounts}
    assert {
        "/lib/firmware/nvidia/570.86.15/gsp_ga10x.bin",
        "/etc/vulkan/icd.d/nvidia_icd.json",
    } < writable.keys()
    assert [name for name in writable if writable[name]] == [f"/{socket}"]
    (host.root / socket).unlink()
    assert not any(mount.writable for mount in adapter.shared_edits().mounts)


def test_a_driver_without_libcuda_fails_by_name(simulate, scanner):
    host = simulate("l4")
    (host.root / LIB / "libcuda.so.570.86.15").unlink()
    with pytest.raises(GpuyardError, match=r"libcuda\.so\.570\.86\.15 is missing"):
        mounts(scanner, host)


def test_a_gpu_gets_its_own_nodes_and_hides_the_rest_from_nvidias_runtime(simulate, scanner):
    nvidia = scanner("nvidia", simulate("l4,geforce"))
    nodes = nvidia.adapter.device_edits(nvidia.scan()[1], admin=False).nodes
    assert [(node.path, node.major, node.minor) for node in nodes if "by-path" not in node.path] == [
        ("/dev/nvidia1", 195, 1),
        ("/dev/dri/card1", 226, 1),
        ("/dev/dri/renderD128", 226, 128),
    ]
    assert nvidia.adapter.shared_edits().env == ("NVIDIA_VISIBLE_DEVICES=void",)
