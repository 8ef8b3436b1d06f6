"""The mounts, hook and device nodes that bring NVIDIA's driver into a container."""

import json
import platform
from pathlib import Path

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.hardware import hook_install

LIB = f"usr/lib/{platform.machine()}-linux-gnu"
VERSION = "570.86.15"


@pytest.fixture
def edits_of(scanner, tmp_path):
    def edits(host, hook_dir=tmp_path / "hooks"):
        nvidia = scanner("nvidia", host, hook_dir=hook_dir)
        nvidia.scan()
        return nvidia.backend.shared_edits()

    return edits


def put(host, name, text=""):
    path = host.root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def sources(edits):
    return {mount.container_path: mount.host_path for mount in edits.mounts}


def test_the_hook_links_each_name_of_a_library_to_its_one_mount(simulate, edits_of):
    host = simulate("l4")
    edits = edits_of(host)
    real = str(host.root / LIB / f"libcuda.so.{VERSION}")
    (mounted,) = [name for name, source in sources(edits).items() if source == real]
    (hook,) = edits.hooks
    for name in ("libcuda.so", "libcuda.so.1", f"libcuda.so.{VERSION}"):
        assert f"--link={name}={mounted}" in hook.arguments
    assert Path(hook.host_path).read_bytes().startswith(b"\x7fELF")
    assert edits.missing == ()


def test_a_hook_that_was_deleted_is_installed_again(simulate, scanner, tmp_path):
    backend = scanner("nvidia", simulate("l4"), hook_dir=tmp_path / "hooks").backend
    program = Path(backend.shared_edits().hooks[0].host_path)
    program.unlink()
    backend.shared_edits()
    assert program.stat().st_mode & 0o777 == 0o755


def test_without_the_hook_a_library_is_mounted_under_each_name(simulate, edits_of, monkeypatch, tmp_path):
    monkeypatch.setattr(hook_install, "PROGRAMS", tmp_path / "absent")
    hook_install._program.cache_clear()
    edits = edits_of(simulate("l4"))
    assert edits.hooks == ()
    for folder in (f"/{LIB}", "/usr/lib64", "/usr/local/nvidia/lib64"):
        assert {f"{folder}/libcuda.so.1", f"{folder}/libnvidia-ml.so.1"} < sources(edits).keys()
    assert "built with no C compiler" in edits.missing[0]


def test_forward_compatibility_is_off_for_the_gpus_that_do_not_allow_it(simulate, edits_of):
    (hook,) = edits_of(simulate("l4,geforce,h100")).hooks
    assert [argument for argument in hook.arguments if "compat" in argument] == ["--no-compat-minor=1"]


@pytest.mark.parametrize(
    ("library", "on_host", "in_container"),
    [
        (f"libnvidia-opencl.so.{VERSION}", "etc/OpenCL/vendors/nvidia.icd", None),
        (f"libEGL_nvidia.so.{VERSION}", "usr/share/glvnd/egl_vendor.d/10_nvidia.json", None),
        ("libnvidia-egl-xcb.so.1.0.1", "usr/share/egl/egl_external_platform.d/20_nvidia_xcb.json", None),
        ("libnvidia-egl-xlib.so.1.0.1", "usr/share/egl/egl_external_platform.d/20_nvidia_xlib.json", None),
        (
            "libnvidia-egl-wayland2.so.1.0.0",
            "usr/share/egl/egl_external_platform.d/09_nvidia_wayland2.json",
            None,
        ),
        (f"libGLX_nvidia.so.{VERSION}", "vulkan/icd.d/nvidia_icd.json", "etc/vulkan/icd.d/nvidia_icd.json"),
        (
            f"libGLX_nvidia.so.{VERSION}",
            f"usr/share/vulkan/icd.d/nvidia_icd.{platform.machine()}.json",
            "etc/vulkan/icd.d/nvidia_icd.json",
        ),
    ],
)
def test_a_library_comes_with_its_loaders_file_whether_or_not_the_host_has_one(
    simulate, edits_of, library, on_host, in_container
):
    host = simulate("l4")
    target = f"/{in_container or on_host}"
    assert target not in sources(edits_of(host))
    put(host, f"{LIB}/{library}")
    edits = edits_of(host)
    written = Path(sources(edits)[target]).read_text()
    named = json.loads(written)["ICD"]["library_path"] if target.endswith(".json") else written.strip()
    assert any(argument.startswith(f"--link={named}=") for argument in edits.hooks[0].arguments)
    assert any(target in line for line in edits_of(host, hook_dir=None).missing)
    own_file = put(host, on_host, "the host's own")
    assert sources(edits_of(host))[target] == own_file


def test_a_loaders_file_that_names_a_folder_of_the_host_is_rewritten(simulate, edits_of):
    host = simulate("l4")
    put(host, f"{LIB}/libGLX_nvidia.so.{VERSION}")
    described = {"library_path": "/nix/store/abc-nvidia/lib/libGLX_nvidia.so.0", "api_version": "1.4.303"}
    put(host, "usr/share/vulkan/icd.d/nvidia_icd.json", json.dumps({"ICD": described}))
    written = Path(sources(edits_of(host))["/etc/vulkan/icd.d/nvidia_icd.json"]).read_text()
    assert json.loads(written)["ICD"] == {"library_path": "libGLX_nvidia.so.0", "api_version": "1.4.303"}


def test_libraries_with_a_version_of_their_own_come_along(simulate, edits_of):
    host = simulate("l4")
    paths = {put(host, f"{LIB}/{name}") for name in ("libnvidia-nvvm70.so.4", "libnvidia-api.so.1")}
    other = put(host, f"{LIB}/libnvidia-container.so.1.17.0")
    mounted = set(sources(edits_of(host)).values())
    assert paths < mounted
    assert other not in mounted


def test_the_gsp_firmware_is_mounted(simulate, edits_of):
    host = simulate("l4")
    put(host, f"lib/firmware/nvidia/{VERSION}/gsp_ga10x.bin")
    mounts = {mount.container_path: mount for mount in edits_of(host).mounts}
    assert not mounts[f"/lib/firmware/nvidia/{VERSION}/gsp_ga10x.bin"].writable


def test_a_daemons_socket_is_mounted_writable_only_while_it_exists(simulate, scanner):
    host = simulate("l4")
    socket = "run/nvidia-fabricmanager/socket"
    put(host, socket)
    backend = scanner("nvidia", host).backend
    assert [mount.container_path for mount in backend.shared_edits().mounts if mount.writable] == [
        f"/{socket}"
    ]
    (host.root / socket).unlink()
    assert not any(mount.writable for mount in backend.shared_edits().mounts)


def test_a_driver_without_libcuda_fails_by_name(simulate, edits_of):
    host = simulate("l4")
    (host.root / LIB / f"libcuda.so.{VERSION}").unlink()
    with pytest.raises(GpuyardError, match=r"libcuda\.so\.570\.86\.15 is missing"):
        edits_of(host)


@pytest.mark.parametrize("name", ["usr/bin/nvidia-smi", f"{LIB}/libnvidia-ptxjitcompiler.so.{VERSION}"])
def test_a_missing_part_is_named_until_it_is_installed(simulate, scanner, tmp_path, name):
    host = simulate("l4")
    (host.root / name).rename(tmp_path / "aside")
    backend = scanner("nvidia", host, hook_dir=tmp_path / "hooks").backend
    (missing,) = backend.shared_edits().missing
    assert missing.startswith(f"{Path(name).name} is missing")
    (tmp_path / "aside").rename(host.root / name)
    assert backend.shared_edits().missing == ()


def test_a_gpu_gets_its_own_device_nodes(simulate, scanner):
    nvidia = scanner("nvidia", simulate("l4,geforce"))
    nodes = nvidia.backend.device_edits(nvidia.scan()[1], admin=False).nodes
    assert [(node.path, node.major, node.minor) for node in nodes if "by-path" not in node.path] == [
        ("/dev/nvidia1", 195, 1),
        ("/dev/dri/card1", 226, 1),
        ("/dev/dri/renderD128", 226, 128),
    ]


def test_nvidias_runtime_is_told_to_add_no_gpu(simulate, edits_of):
    assert edits_of(simulate("l4")).env == ("NVIDIA_VISIBLE_DEVICES=void",)
