"""Real pods on NVIDIA's real user-space driver. With no kernel driver it gets as far as "no device"."""

import json
import shlex
from contextlib import suppress
from pathlib import Path

import pytest

from e2e.sandbox import nvidia_packages, product_image, real_driver, workload_images
from e2e.sandbox.kubeapi import claims
from e2e.sandbox.node_env import request
from e2e.sandbox.nvidia_packages import LIBRARIES, NEWER, OLDER, Unavailable
from e2e.sandbox.workload_images import PYTHON, WITH_COMPAT
from e2e.suites.agent.test_containers import RESTRICTED, in_slot
from e2e.suites.agent.test_packaging import (
    install,
    source,  # noqa: F401
    venv,  # noqa: F401
)
from gpuyard.api.errors import GpuyardError

CUDA_VERSIONS = {OLDER: 12020, NEWER: 12040}
CUDA_SET = {"libcuda.so": ".1", "libnvidia-nvvm.so": ".4", "libnvidia-ptxjitcompiler.so": ".1"}
LOADED = Path(__file__).with_name("report_loaded_libraries.py").read_text()


def or_skip(fetch):
    try:
        return fetch()
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module", autouse=True)
def images(kubelet_node):
    kubelet_node.ctr("images", "import", or_skip(workload_images.archive))


@pytest.fixture(scope="module")
def triton():
    """It is downloaded before the test moves into the cluster's network."""
    return or_skip(workload_images.triton)


@pytest.fixture
def start(real, tmp_path):
    def start_agent(gpus, *flags, suite=NEWER):
        driver = real_driver.create(tmp_path / "host", gpus, suite)
        real.host = driver.host
        real.start(*flags, command=driver.agent_command())
        return driver

    return start_agent


def create(real, name, image, *requests, library_path=None, volume=None, limits=None, **container):
    container |= {"image": image}
    container["env"] = [{"name": "LD_LIBRARY_PATH", "value": library_path}] if library_path else []
    pod = {}
    if volume:
        container["volumeMounts"] = [{"name": "tools", "mountPath": "/tools", "readOnly": True}]
        pod["volumes"] = [{"name": "tools", "hostPath": {"path": str(volume)}}]
    if limits:
        container["resources"] = {"limits": limits}
    else:
        spec = {"devices": {"requests": list(requests or [request()])}}
        real.api.create(claims(real.namespace), {"metadata": {"name": name}, "spec": spec})
        container["resources"] = {"claims": [{"name": "gpu"}]}
        pod["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    real._create_pod(name, "trap exit TERM USR1; sleep infinity & wait", container, **pod)


def python(real, pod, code, *arguments, env=""):
    return real.shell(pod, f"{env} {shlex.join(['python3', '-c', code, *arguments])} 2>&1").strip()


def assert_loads(real, pod, suite):
    real.wait_running(pod)
    loaded = json.loads(python(real, pod, LOADED, *map("".join, CUDA_SET.items())))
    files = [f"{stem}.{nvidia_packages.version(suite)}" for stem in CUDA_SET]
    assert loaded == {"cuda": CUDA_VERSIONS[suite], "files": files}


def test_an_images_stale_driver_gives_way_to_the_hosts(real, start):
    start("h100:4")
    paths = [None, "/usr/local/cuda/lib64", "/usr/local/nvidia/lib64", "/usr/local/cuda/compat"]
    for number, path in enumerate(paths):
        security = RESTRICTED if number else {}
        create(real, f"pod-{number}", WITH_COMPAT[OLDER], library_path=path, securityContext=security)
    for number in range(len(paths)):
        assert_loads(real, f"pod-{number}", NEWER)
    # An entry point, or installing a package, may run ldconfig again.
    assert real.shell("pod-0", "/sbin/ldconfig /usr/local/cuda-12.2/compat 2>&1") == ""
    assert_loads(real, "pod-0", NEWER)


def test_a_newer_set_in_the_image_is_used_whole_where_the_card_allows(real, start):
    driver = start("h100:2,geforce", suite=OLDER)
    for number, path in enumerate([None, "/usr/local/nvidia/lib64", "/usr/local/cuda/compat"]):
        create(real, f"pod-{number}", WITH_COMPAT[NEWER], request(cel=in_slot(number)), library_path=path)
    for number, suite in enumerate([NEWER, NEWER, OLDER]):
        assert_loads(real, f"pod-{number}", suite)
    nvml = real.shell("pod-0", f"/sbin/ldconfig; readlink -f /{LIBRARIES}/libnvidia-ml.so.1")
    assert nvml.endswith(f"libnvidia-ml.so.{driver.version}\n")
    assert_loads(real, "pod-0", NEWER)


def test_an_agent_that_was_installed_from_the_wheel_does_the_same(real, source, venv, tmp_path):  # noqa: F811
    install("wheel", source, venv, tmp_path)
    driver = real_driver.create(tmp_path / "host", "h100")
    real.host = driver.host
    real.start(command=driver.agent_command(venv / "bin/gpuyard"))
    create(real, "pod", WITH_COMPAT[OLDER], securityContext=RESTRICTED)
    assert_loads(real, "pod", NEWER)


@pytest.mark.parametrize("mode", ["dra", "dp"])
def test_a_container_that_restarts_with_no_agent_gets_the_hosts_driver_again(real, start, mode):
    driver = start("h100", f"--mode={mode}")
    limits = {"nvidia.com/gpu": 1} if mode == "dp" else None
    real.wait_for_allocatable(limits or {})
    create(real, "pod", WITH_COMPAT[OLDER], limits=limits, securityContext=RESTRICTED)
    assert_loads(real, "pod", NEWER)
    real.agent.process.stop()
    with suppress(GpuyardError):  # The container may take this shell with it.
        real.shell("pod", "kill -USR1 1")
    real.wait_running("pod", restarts=1)
    assert_loads(real, "pod", NEWER)
    real.start(f"--mode={mode}", command=driver.agent_command())


def test_triton_and_ctypes_find_libcuda_in_a_restricted_container(triton, real, start):
    start("h100")
    create(real, "pod", PYTHON, volume=triton, securityContext=RESTRICTED)
    real.wait_running("pod")
    code = "from triton.backends.nvidia.driver import libcuda_dirs; print(*libcuda_dirs())"
    assert python(real, "pod", code, env="PYTHONPATH=/tools") == f"/{LIBRARIES}"
    assert python(real, "pod", "import ctypes.util as u; print(u.find_library('cuda'))") == "libcuda.so.1"
    assert "libsqlite3.so.0 " in real.shell("pod", "/sbin/ldconfig -p")


def test_each_loader_and_program_reaches_the_hosts_driver(real, start):
    driver = start("h100")
    create(real, "pod", PYTHON, volume=product_image.COMPILER)
    create(real, "without-glibc", "busybox:1.37", request(adminAccess=True))
    real.wait_running("pod")
    real.wait_running("without-glibc")

    def initialized(command):
        return real.shell("pod", f"LD_DEBUG=libs {command} 2>&1; true").split("calling init: ")[1:]

    def loads(name, command):
        return any(line.split()[0].endswith(name) for line in initialized(command))

    def calling(library, call):
        return shlex.join(["python3", "-c", f"from ctypes import *; CDLL({library!r}).{call}"])

    assert loads("libnvidia-opencl.so.1", "clinfo")
    assert loads("libEGL_nvidia.so.0", calling("libEGL.so.1", "eglGetDisplay(None)"))
    extensions = "vkEnumerateInstanceExtensionProperties(None, byref(c_uint()), None)"
    assert loads("libGLX_nvidia.so.0", calling("libvulkan.so.1", extensions))
    encoder = json.loads(python(real, "pod", LOADED, "libcuda.so.1", "libnvidia-encode.so.1"))["files"]
    assert {f"libnvidia-encode.so.{driver.version}", f"libnvcuvid.so.{driver.version}"} < set(encoder)
    assert "couldn't communicate with the NVIDIA driver" in real.shell("pod", "nvidia-smi; true")
    mps = "nvidia-cuda-mps-control -d; echo get_default_active_thread_percentage | nvidia-cuda-mps-control"
    assert real.shell("pod", f"exec 2>&1; {mps}; echo quit | nvidia-cuda-mps-control").split()[-1] == "100.0"
    program = "int cuInit(int); int main() { return cuInit(0); }"
    gcc = f"LD_LIBRARY_PATH=/tools/{LIBRARIES} PATH=/tools/usr/bin gcc -x c - -x none -o /tmp/init -lcuda"
    setup = f"cp -n /tools/{LIBRARIES}/libc_nonshared.a /{LIBRARIES}"
    assert real.shell("pod", f"{setup}; echo '{program}' | {gcc} && /tmp/init; echo $?") == "100\n"


def test_what_the_host_lacks_is_named_in_an_event(real):
    (real.simulate("h100").root / "usr/bin/nvidia-smi").unlink()
    real.start()
    assert "nvidia-smi is missing" in real.wait_for_event("DriverIncomplete")
