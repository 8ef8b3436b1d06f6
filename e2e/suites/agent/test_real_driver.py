"""Real pods on NVIDIA's real user-space driver. With no kernel driver, they get as far as "no device"."""

import inspect
import json
import re
import shlex
from contextlib import suppress
from pathlib import Path

import pytest

from e2e.sandbox import nvidia_packages, product_image, programs, real_driver, workload_images
from e2e.sandbox.kubeapi import claims
from e2e.sandbox.manifests import request
from e2e.sandbox.nvidia_packages import LIBRARIES, NEWER, OLDER, Unavailable
from e2e.sandbox.workload_images import PYTHON, WITH_COMPAT
from e2e.suites.agent.test_containers import RESTRICTED, in_slot
from e2e.suites.agent.test_packaging import (
    install,
    source,  # noqa: F401
    venv,  # noqa: F401
)
from e2e.suites.scenario import Scenario
from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.nvidia.hardware.nvml.child import gpm

CUDA_VERSIONS = {OLDER: 12020, NEWER: 12040}
CUDA_SET = {"libcuda.so": ".1", "libnvidia-nvvm.so": ".4", "libnvidia-ptxjitcompiler.so": ".1"}
LOADED = Path(__file__).with_name("report_loaded_libraries.py").read_text()


def or_skip(fetch):
    try:
        return fetch()
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module", autouse=True)
def images(shared_kubelet):
    shared_kubelet.ctr("images", "import", or_skip(workload_images.archive))


@pytest.fixture(scope="module")
def triton():
    """It is downloaded before the test moves into the cluster's network."""
    return or_skip(workload_images.triton)


@pytest.fixture(scope="class")
def start(real_node, tmp_path):
    def start_agent(gpus, *flags, suite=NEWER):
        driver = real_driver.create(tmp_path / "host", gpus, suite)
        real_node.host = driver.host
        real_node.start_agent(*flags, command=driver.agent_command())
        return driver

    return start_agent


def create(real_node, name, image, *requests, library_path=None, volume=None, limits=None, **container):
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
        real_node.api.create(claims(real_node.namespace), {"metadata": {"name": name}, "spec": spec})
        container["resources"] = {"claims": [{"name": "gpu"}]}
        pod["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    real_node.create_custom_pod(name, "trap exit TERM USR1; sleep infinity & wait", container, **pod)


def python(real_node, pod, code, *arguments, env=""):
    return real_node.shell(pod, f"{env} {shlex.join(['python3', '-c', code, *arguments])} 2>&1").strip()


def assert_loads(real_node, pod, suite):
    real_node.wait_running(pod)
    loaded = json.loads(python(real_node, pod, LOADED, *map("".join, CUDA_SET.items())))
    files = [f"{stem}.{nvidia_packages.version(suite)}" for stem in CUDA_SET]
    assert loaded == {"cuda": CUDA_VERSIONS[suite], "files": files}


def test_an_images_stale_driver_gives_way_to_the_hosts(real_node, start):
    start("h100:4")
    paths = [None, "/usr/local/cuda/lib64", "/usr/local/nvidia/lib64", "/usr/local/cuda/compat"]
    for number, path in enumerate(paths):
        security = RESTRICTED if number else {}
        create(real_node, f"pod-{number}", WITH_COMPAT[OLDER], library_path=path, securityContext=security)
    for number in range(len(paths)):
        assert_loads(real_node, f"pod-{number}", NEWER)
    # An entry point, or installing a package, may run ldconfig again.
    assert real_node.shell("pod-0", "/sbin/ldconfig /usr/local/cuda-12.2/compat 2>&1") == ""
    assert_loads(real_node, "pod-0", NEWER)


def test_an_images_newer_cuda_libraries_are_used_where_the_gpu_allows(real_node, start):
    driver = start("h100:2,geforce", suite=OLDER)
    for number, path in enumerate([None, "/usr/local/nvidia/lib64", "/usr/local/cuda/compat"]):
        create(
            real_node, f"pod-{number}", WITH_COMPAT[NEWER], request(cel=in_slot(number)), library_path=path
        )
    for number, suite in enumerate([NEWER, NEWER, OLDER]):
        assert_loads(real_node, f"pod-{number}", suite)
    nvml = real_node.shell("pod-0", f"/sbin/ldconfig; readlink -f /{LIBRARIES}/libnvidia-ml.so.1")
    assert nvml.endswith(f"libnvidia-ml.so.{driver.version}\n")
    assert_loads(real_node, "pod-0", NEWER)


def test_an_agent_from_the_wheel_also_replaces_a_stale_driver(real_node, source, venv, tmp_path):  # noqa: F811
    install("wheel", source, venv, tmp_path)
    driver = real_driver.create(tmp_path / "host", "h100")
    real_node.host = driver.host
    real_node.start_agent(command=driver.agent_command(venv / "bin/gpuyard"))
    create(real_node, "pod", WITH_COMPAT[OLDER], securityContext=RESTRICTED)
    assert_loads(real_node, "pod", NEWER)


@pytest.mark.parametrize("mode", ["dra", "dp"])
def test_a_container_that_restarts_with_no_agent_gets_the_hosts_driver_again(real_node, start, mode):
    driver = start("h100", f"--mode={mode}")
    limits = {"nvidia.com/gpu": 1} if mode == "dp" else None
    real_node.wait_for_allocatable(limits or {})
    create(real_node, "pod", WITH_COMPAT[OLDER], limits=limits, securityContext=RESTRICTED)
    assert_loads(real_node, "pod", NEWER)
    real_node.agent.process.stop()
    with suppress(GpuyardError):  # The container may take this shell with it.
        real_node.shell("pod", "kill -USR1 1")
    real_node.wait_running("pod", restarts=1)
    assert_loads(real_node, "pod", NEWER)
    real_node.start_agent(f"--mode={mode}", command=driver.agent_command())


class TestFindingLibcudaInARestrictedContainer(Scenario):
    def test_triton_finds_it(self, triton, real_node, start):
        start("h100")
        create(real_node, "pod", PYTHON, volume=triton, securityContext=RESTRICTED)
        real_node.wait_running("pod")
        code = "from triton.backends.nvidia.driver import libcuda_dirs; print(*libcuda_dirs())"
        assert python(real_node, "pod", code, env="PYTHONPATH=/tools") == f"/{LIBRARIES}"

    def test_ctypes_finds_it(self, real_node):
        assert (
            python(real_node, "pod", "import ctypes.util as u; print(u.find_library('cuda'))")
            == "libcuda.so.1"
        )

    def test_the_loaders_cache_keeps_the_images_own_libraries(self, real_node):
        assert "libsqlite3.so.0 " in real_node.shell("pod", "/sbin/ldconfig -p")


class TestUsersOfTheHostsDriver(Scenario):
    def initialized(self, command):
        return self.real_node.shell("pod", f"LD_DEBUG=libs {command} 2>&1; true").split("calling init: ")[1:]

    def loads(self, name, command):
        return any(line.split()[0].endswith(name) for line in self.initialized(command))

    def calling(self, library, call):
        return shlex.join(["python3", "-c", f"from ctypes import *; CDLL({library!r}).{call}"])

    def test_opencl_loads_it(self, real_node, start):
        self.real_node = real_node
        self.driver = start("h100")
        create(real_node, "pod", PYTHON, volume=product_image.COMPILER)
        create(real_node, "without-glibc", "busybox:1.37", request(adminAccess=True))
        real_node.wait_running("pod")
        real_node.wait_running("without-glibc")

        assert self.loads("libnvidia-opencl.so.1", "clinfo")

    def test_egl_loads_it(self):
        assert self.loads("libEGL_nvidia.so.0", self.calling("libEGL.so.1", "eglGetDisplay(None)"))

    def test_vulkan_loads_it(self):
        extensions = "vkEnumerateInstanceExtensionProperties(None, byref(c_uint()), None)"
        assert self.loads("libGLX_nvidia.so.0", self.calling("libvulkan.so.1", extensions))

    def test_the_video_libraries_load(self, real_node):
        encoder = json.loads(python(real_node, "pod", LOADED, "libcuda.so.1", "libnvidia-encode.so.1"))[
            "files"
        ]
        assert {f"libnvidia-encode.so.{self.driver.version}", f"libnvcuvid.so.{self.driver.version}"} < set(
            encoder
        )

    def test_nvidia_smi_runs(self, real_node):
        assert "couldn't communicate with the NVIDIA driver" in real_node.shell("pod", "nvidia-smi; true")

    def test_the_mps_daemon_runs(self, real_node):
        mps = (
            "nvidia-cuda-mps-control -d; echo get_default_active_thread_percentage | nvidia-cuda-mps-control"
        )
        assert (
            real_node.shell("pod", f"exec 2>&1; {mps}; echo quit | nvidia-cuda-mps-control").split()[-1]
            == "100.0"
        )

    def test_a_program_can_link_against_libcuda(self, real_node):
        program = "int cuInit(int); int main() { return cuInit(0); }"
        gcc = f"LD_LIBRARY_PATH=/tools/{LIBRARIES} PATH=/tools/usr/bin gcc -x c - -x none -o /tmp/init -lcuda"
        setup = f"cp -n /tools/{LIBRARIES}/libc_nonshared.a /{LIBRARIES}"
        assert real_node.shell("pod", f"{setup}; echo '{program}' | {gcc} && /tmp/init; echo $?") == "100\n"


@pytest.mark.parametrize("suite", [OLDER, NEWER])
def test_the_real_nvml_has_the_gpm_functions_that_the_agent_calls(suite):
    library = nvidia_packages.unpacked(suite) / nvidia_packages.CURRENT / "libnvidia-ml.so.1"
    called = set(re.findall(r"\bnvmlGpm[A-Z]\w+", inspect.getsource(gpm)))
    assert len(called) == 6
    assert called <= set(programs.run("nm", "--dynamic", "--defined-only", library).split())


def test_what_the_host_lacks_is_named_in_an_event(real_node):
    (real_node.simulate("h100").root / "usr/bin/nvidia-smi").unlink()
    real_node.start_agent()
    assert "nvidia-smi is missing" in real_node.wait_for_event("DriverIncomplete")
