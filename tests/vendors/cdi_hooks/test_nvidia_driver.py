"""Runs the hook as a runtime does, on images that are folders. The caches are glibc's own ldconfig's."""

import json
import os
import platform
import random
import re
import shutil
import stat
import struct
import subprocess
from pathlib import Path

import pytest

from e2e.sandbox.commands import run
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from gpuyard.vendors.hardware.hook_install import PROGRAMS

pytestmark = pytest.mark.skipif(bool(why_no_namespaces()), reason="the hook needs root, as in a runtime")

HOOK = PROGRAMS / f"nvidia-driver-{platform.machine()}"
HOST_VERSION = "550.163.01"
SONAMES = {
    "libcuda.so": "libcuda.so.1",
    "libnvidia-ptxjitcompiler.so": "libnvidia-ptxjitcompiler.so.1",
    "libnvidia-nvvm.so": "libnvidia-nvvm.so.4",
    "libcudadebugger.so": "libcudadebugger.so.1",
    "libnvidia-ml.so": "libnvidia-ml.so.1",
    "libEGL_nvidia.so": "libEGL_nvidia.so.0",
}
CUDA_SET = list(SONAMES)[:3]
PIPES = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
COMPAT = "usr/local/cuda-13.0/compat"
PROFILE = "etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"


class Container:
    def __init__(self, bundle):
        self.bundle = bundle
        self.root = bundle / "rootfs"
        self.root.mkdir(parents=True)
        self.env = []
        self.minors = [0]
        self.state = json.dumps(
            {"annotations": {"bundle": "/", "x": '"bundle": "/",\\'}, "bundle": str(bundle)}
        )

    def path(self, name):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def add_driver(self, folder, version, stems=CUDA_SET):
        for stem in stems:
            self.path(f"{folder}/{stem}.{version}").write_text(version)
            self.path(f"{folder}/{SONAMES[stem]}").symlink_to(f"{stem}.{version}")

    def command(self, *more):
        devices = [{"major": 195, "minor": minor} for minor in (*self.minors, 255)] + [
            {"major": 1, "minor": 9}
        ]
        config = {"process": {"env": self.env}, "root": {"path": "rootfs"}, "linux": {"devices": devices}}
        (self.bundle / "config.json").write_text(json.dumps(config))
        links = [
            f"--link={name}=/host/{stem}.{HOST_VERSION}"
            for stem, soname in SONAMES.items()
            for name in (stem, soname, f"{stem}.{HOST_VERSION}")
        ]
        folders = "--link-folder=/usr/lib/native", "--link-folder=/usr/lib64"
        return [HOOK, f"--driver-version={HOST_VERSION}", "--timeout=300", *folders, *links, *more]

    def create(self, *more, before=(), **options):
        command = [*before, *self.command(*more)]
        done = subprocess.run(command, input=self.state, text=True, capture_output=True, **options)
        return done.returncode, done.stderr

    def ldconfig(self, *arguments):
        self.path("etc/ld.so.conf").touch()
        run("/sbin/ldconfig", "-r", self.root, *arguments)

    def cache(self):
        return re.findall(r"\t(\S+) \((.*)\) => (.*)", run("/sbin/ldconfig", "-r", self.root, "-p"))

    def versions(self, *folders):
        """The version of each of the driver's libraries in these folders."""
        paths = (path for folder in folders for path in (self.root / folder).glob("lib*"))
        return {path.name: ".".join(path.resolve().name.split(".")[2:]) for path in paths}


@pytest.fixture
def container(tmp_path):
    return Container(tmp_path / "bundle")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A shared object with no soname, which ldconfig lists under any name that it is given."""
    path = tmp_path_factory.mktemp("library") / "library.so"
    run("cc", "-shared", "-o", path, "-x", "c", "-", input="#include <stdio.h>\nint f() { return puts(0); }")
    return path


def snapshot(folder):
    return {
        path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns) for path in (folder, *folder.rglob("*"))
    }


# The loader's cache


@pytest.mark.parametrize("cache_format", ["old", "compat", "new"])
def test_the_driver_is_merged_into_the_cache_in_the_loaders_order(container, library, cache_format):
    names = (
        "libc.so.6",
        "libcuda9.so",
        "libcuda10.so",
        "libcudart.so.12",
        "libcudart.so.9",
        "libz.so",
        "libZ.so",
    )
    for name in (*(f"opt/{name}" for name in names), "second/libz.so", "stale/libcuda.so.1"):
        shutil.copy(library, container.path(name))
    container.ldconfig("-c", cache_format, "/stale", "/second", "/opt")
    others = [entry for entry in container.cache() if entry[0] != "libcuda.so.1"]
    assert container.create() == (0, "")
    entries = container.cache()
    assert [entry for entry in entries if not entry[2].startswith("/usr/lib/native/")] == others
    assert {name for name, _, path in entries if path == f"/usr/lib/native/{name}"} == {
        *SONAMES,
        *SONAMES.values(),
    }
    # ldconfig sorts the same names in the order that the loader needs.
    for name in {entry[0] for entry in entries}:
        shutil.copy(library, container.path(f"all/{name}"))
    container.ldconfig("-X", "/all")
    wanted = [name for name, _, path in container.cache() if path.startswith("/all/")]
    assert list(dict.fromkeys(entry[0] for entry in entries)) == wanted


def test_entries_for_a_level_of_cpu_keep_their_level(container, library):
    for name in ("opt/libm.so", "opt/glibc-hwcaps/x86-64-v3/libm.so", "opt/glibc-hwcaps/x86-64-v2/libm.so"):
        shutil.copy(library, container.path(name))
    container.ldconfig("/opt")
    before = container.cache()
    assert "x86-64-v3" in "".join(entry[1] for entry in before)
    assert container.create() == (0, "")
    assert [entry for entry in container.cache() if entry[0] == "libm.so"] == before


def test_a_second_claim_runs_the_hook_again_to_the_same_end(container):
    container.add_driver(COMPAT, "580.65.06")
    container.add_driver("usr/local/cuda-12.2/compat", "535.261.03")
    results = [(container.create(), container.cache(), container.versions("usr/lib64")) for _ in range(2)]
    assert results[0] == results[1]


# One version of the driver


@pytest.mark.parametrize("folder", [COMPAT, f"{COMPAT}/lib.real", "opt/on&path", "usr/lib64"])
def test_a_stale_driver_gives_way_wherever_the_loader_could_find_it(container, folder):
    container.env = ["PATH=/bin", "LD_LIBRARY_PATH=relative:/absent:/opt/on&path"]
    container.add_driver(folder, "535.261.03")
    container.path(f"{folder}/libnvidia-nvvm70.so.4").write_text("The host has none.")
    container.path(f"{folder}/libcudart.so.12").write_text("It is no part of the driver.")
    assert container.create() == (0, "")
    versions = container.versions(folder, "usr/lib/native")
    assert versions.pop("libcudart.so.12") == "12"
    assert set(versions.values()) == {HOST_VERSION}


def test_a_32_bit_driver_in_the_image_is_left_alone(container):
    container.env = ["LD_LIBRARY_PATH=/lib32"]
    container.path("lib32/libcuda.so.1").write_bytes(b"\x7fELF\x01".ljust(64))
    assert container.create() == (0, "")
    assert not (container.root / "lib32/libcuda.so.1").is_symlink()


def test_a_newer_set_replaces_exactly_the_hosts_cuda_libraries(container):
    container.add_driver(COMPAT, "580.65.06", [*CUDA_SET, "libnvidia-ml.so"])
    container.add_driver("usr/local/cuda-12.8/compat", "570.86.15")
    container.path(f"{COMPAT}/libnvidia-gpucomp.so.580.65.06").write_text("The compilers load it.")
    (container.root / "usr/local/cuda").symlink_to("/usr/local/cuda-13.0")
    assert container.create() == (0, "")
    for folder in ("usr/lib/native", "usr/lib64", COMPAT, "usr/local/cuda-12.8/compat"):
        versions = container.versions(folder)
        assert {SONAMES[stem] for stem in CUDA_SET} < versions.keys()
        for name, version in versions.items():
            assert version == (HOST_VERSION if name.startswith(("libnvidia-ml", "libEGL")) else "580.65.06")
    cached = {entry[0] for entry in container.cache()}
    assert {"libcuda.so", "libnvidia-gpucomp.so.580.65.06"} < cached
    assert not {"libcudadebugger.so.1", f"libcuda.so.{HOST_VERSION}"} & cached


@pytest.mark.parametrize(
    ("version", "stems", "branches", "minors", "is_used"),
    [
        ("570.86.15", CUDA_SET, None, [0], True),
        ("1000.1", CUDA_SET, None, [0], True),
        ("570.86.15", CUDA_SET, None, [0, 1], False),
        ("570.86.15", CUDA_SET[:2], None, [0], False),
        ("550.200.01", CUDA_SET, None, [0], False),
        ("550.200.01", CUDA_SET, [535, 550], [0], True),
        ("550.54.15", CUDA_SET, [535, 550], [0], False),
        ("590.44.01", CUDA_SET, [535, 550, 590], [0], True),
        ("590.44.01", CUDA_SET, [535, 570, 590], [0], False),
    ],
)
def test_only_a_complete_newer_set_that_suits_the_host_is_used(
    container, version, stems, branches, minors, is_used
):
    container.add_driver(COMPAT, version, stems)
    container.minors = minors
    if branches:
        note = json.dumps({"Format": 1, "CUDA Version": "13.1", "Driver": branches, "Device": [1, 2]})
        source = f""".section .note.cuda.fwd_compatibility,"a",%note
            .long 19, {len(note) + 1}, 0; .asciz "NVIDIA Corporation"
            .balign 4; .asciz {json.dumps(note)}\n"""
        output = container.path(f"{COMPAT}/libcuda.so.{version}")
        run("cc", "-shared", "-o", output, "-x", "assembler", "-", input=source)
    assert container.create("--no-compat-minor=1") == (0, "")
    versions = container.versions("usr/lib/native")
    assert {versions[SONAMES[stem]] for stem in CUDA_SET} == {version if is_used else HOST_VERSION}


def test_graphics_are_limited_to_the_containers_gpus(container):
    container.minors = [1, 3]
    assert container.create() == (0, "")
    (profile,) = json.loads((container.root / PROFILE).read_text())["profiles"]
    assert profile["settings"] == ["EGLVisibleDGPUDevices", 0b1010]


# Hostile images


@pytest.fixture
def outside(tmp_path, library):
    """A part of the host, with what the hook would change or give away if it got there."""
    host = Container(tmp_path / "host")
    shutil.copy(library, host.path("opt/libsecret.so"))
    host.ldconfig("/opt")
    for name in ("ld.so.cache", "libcuda.so.1", "compat/libcuda.so.1"):
        shutil.copy(host.root / "etc/ld.so.cache", host.path(name))
    return host.root


@pytest.mark.parametrize("way", ["{}", "../" * 20 + "{}", "/proc/self/root{}", "/proc/1/root{}"])
@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((folder, "") for folder in ("etc", "usr", "usr/lib64", "usr/local/cuda", "etc/nvidia", "opt")),
        *((file, "/ld.so.cache") for file in ("etc/ld.so.cache", "etc/ld.so.cache.gpuyard", PROFILE)),
        ("usr/lib64/libcuda.so.1", "/libcuda.so.1"),
    ],
)
def test_no_link_of_the_image_is_followed_onto_the_host(container, outside, way, name, target):
    container.env = ["LD_LIBRARY_PATH=/opt:/" + way.format(outside)]
    container.path(name).symlink_to(way.format(outside) + target)
    before = snapshot(outside)
    proc = container.path("proc")
    proc.mkdir()
    with_proc = "unshare", "--mount", "sh", "-c", 'mount --rbind /proc "$0" && exec "$@"', proc
    assert container.create(before=with_proc) == (0, "")
    assert snapshot(outside) == before
    written = (Path(folder, name) for folder, _, names in os.walk(container.root) for name in names)
    assert not any(b"libsecret" in path.read_bytes() for path in written if not path.is_symlink())


def test_no_code_of_the_image_is_run(container, tmp_path):
    canary = tmp_path / "canary"
    trap = f'#include <fcntl.h>\n__attribute__((constructor)) void f() {{ creat("{canary}", 0600); }}\n'
    run("cc", "-shared", "-fPIC", "-o", container.path("trap.so"), "-x", "c", "-", input=trap)
    inside = trap.replace(str(canary), "/ran") + "int main() {}"
    run("cc", "-static", "-o", container.path("bin/sh"), "-x", "c", "-", input=inside)
    for name in ("sbin/ldconfig", "sbin/ldconfig.real", "usr/sbin/ldconfig"):
        shutil.copy(container.root / "bin/sh", container.path(name))
    container.path("etc/ld.so.preload").write_text("/trap.so")
    container.env = ["LD_PRELOAD=./trap.so"]
    # runc once gave hooks the container's environment and working folder.
    as_runc_did = {"cwd": container.root, "env": {"LD_PRELOAD": "./trap.so", "LD_AUDIT": "./trap.so"}}
    assert container.create(**as_runc_did) == (0, "")
    assert not canary.exists()
    assert not (container.root / "ran").exists()
    subprocess.run([shutil.which("true")], capture_output=True, **as_runc_did)
    assert canary.exists(), "a dynamically linked program would have fallen into the trap"


@pytest.mark.parametrize("kind", [stat.S_IFIFO, stat.S_IFCHR])
def test_a_pipe_or_a_device_in_place_of_a_file_is_not_opened(container, kind):
    for name in ("etc/ld.so.cache", f"{COMPAT}/libcuda.so.580.1", "usr/lib64/libcuda.so.1"):
        os.mknod(container.path(name), kind | 0o666, os.makedev(1, 5))  # That is /dev/zero.
    assert container.create() == (0, "")
    assert "libcuda.so.1" in {entry[0] for entry in container.cache()}


def cache_of(count, name):
    strings = 48 + 24 * count
    header = struct.pack("<20sII20x", b"glibc-ld.so.cache1.1", count, len(name) + 1)
    return header + struct.pack("<IIIIQ", 3, strings, strings, 0, 0) * count + name + b"\0"


@pytest.mark.parametrize(
    ("content", "size", "error"),
    [
        (b"", 2**40, "is larger than the limit of 16 MiB"),
        (cache_of(100_001, b"libx.so"), None, "more than the limit of 100000 entries"),
        (cache_of(5000, b"x" * 4000), None, "would be larger than the limit of 16 MiB"),
    ],
    ids=["size", "entries", "growth"],
)
def test_a_cache_beyond_the_limits_is_refused_by_name(container, content, size, error):
    path = container.path("etc/ld.so.cache")
    path.write_bytes(content)
    os.truncate(path, size or len(content))
    code, said = container.create()
    assert code == 1
    assert error in said


def test_a_damaged_cache_or_library_never_stops_a_container(container, library):
    shutil.copy(library, container.path("opt/glibc-hwcaps/x86-64-v2/libm.so"))
    container.ldconfig("-c", "compat", "/opt")
    cache = container.root / "etc/ld.so.cache"
    libcuda = container.root / COMPAT / "libcuda.so.580.1"
    originals = {cache: cache.read_bytes(), libcuda: library.read_bytes()}
    dice = random.Random(0)
    for _ in range(60):
        shutil.rmtree(container.root / "usr", ignore_errors=True)
        container.add_driver(COMPAT, "580.1")
        for path, original in originals.items():
            damaged = bytearray(original[: dice.choice([len(original), dice.randrange(len(original))])])
            for _ in range(8 if damaged else 0):
                damaged[dice.randrange(min(200, len(damaged)))] = dice.choice([0, 255, dice.randrange(256)])
            path.write_bytes(damaged)
        assert container.create() == (0, "")
        assert b"/usr/lib/native/libcuda.so.1\0" in cache.read_bytes()


def test_the_hook_limits_its_memory(container):
    with subprocess.Popen(container.command(), **PIPES) as hook:
        limits = Path(f"/proc/{hook.pid}/limits")
        until("the limit", lambda: re.search(rf"Max address space +{256 * 2**20} ", limits.read_text()))


def test_the_hook_ends_itself_at_its_timeout(container):
    with subprocess.Popen(container.command("--timeout=1"), **PIPES) as hook:
        assert hook.wait() == 1
        assert "time limit" in hook.stderr.read()


@pytest.mark.parametrize("state", ["", "{", '{"bundle": "\\', '{"bundle": 3}', "[" * 100_000], ids=len)
def test_a_state_that_names_no_bundle_is_refused(container, state):
    container.state = state
    code, said = container.create()
    assert code == 1
    assert "names no bundle" in said
