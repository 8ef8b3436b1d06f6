"""What real containers can do with the GPUs that they are given."""

from pathlib import Path

import pytest

from e2e.sandbox import images, programs
from e2e.sandbox.manifests import request
from e2e.sandbox.names import INTEL, SLOTS

RESTRICTED = {
    "runAsUser": 1234,
    "runAsGroup": 1234,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
}


@pytest.fixture(scope="module", autouse=True)
def glibc_images(shared_kubelet, tmp_path_factory):
    probe = tmp_path_factory.mktemp("probe") / "probe"
    programs.run("cc", "-o", probe, Path(__file__).with_name("probe.c"))
    for image in (images.DEBIAN_STYLE, images.RHEL_STYLE):
        shared_kubelet.load_image(image.with_file("bin/probe", probe))


def in_slot(number):
    return f"device.attributes['resource.kubernetes.io'].pciBusID == '{SLOTS[number]}'"


@pytest.mark.parametrize("driver_root", ["/", "/run/nvidia/driver"])
def test_a_restricted_container_can_use_its_nvidia_gpu(real_node, driver_root):
    host = real_node.simulate("h100:2", driver_root=driver_root)
    real_node.start_agent()
    styles = (images.DEBIAN_STYLE, images.RHEL_STYLE)
    for number, image in enumerate(styles):
        real_node.create_pod(
            f"pod-{number}", request(cel=in_slot(number)), image=image.name, securityContext=RESTRICTED
        )
    for number in range(len(styles)):
        name = f"pod-{number}"
        real_node.wait_running(name)
        wanted = (
            f"libcuda.so.1 libcuda.so libnvidia-ml.so.1 /dev/nvidia{number} /dev/nvidiactl /dev/nvidia-uvm"
        )
        assert real_node.shell(name, f"probe {wanted}").splitlines() == ["ok"] * 6
        assert real_node.gpu_device_nodes(name) == [f"nvidia{number}"]
        listing = f"GPU 0: NVIDIA H100 80GB HBM3 (UUID: {host.machine.cards[number].nvml['uuid']})"
        assert real_node.shell(name, "id -u; nvidia-smi -L").splitlines() == ["1234", listing]


def test_a_restricted_container_can_use_its_intel_gpu_on_either_kernel_driver(real_node):
    real_node.simulate("flex170,b60")
    real_node.start_agent()
    for number in (0, 1):
        options = {"image": images.DEBIAN_STYLE.name, "securityContext": RESTRICTED}
        name = f"pod-{number}"
        real_node.run_pod(name, request(INTEL, cel=in_slot(number)), **options)
        assert real_node.shell(name, "probe $(find /dev/dri -type c)").split() == ["ok"] * 4
        assert real_node.gpu_device_nodes(name) == [f"dri/card{number + 1}"]


def test_root_in_a_container_cannot_open_another_gpu_by_making_its_node(real_node):
    real_node.simulate("h100:2")
    real_node.start_agent()
    real_node.run_pod("pod", image=images.DEBIAN_STYLE.name)
    script = "mknod /dev/mine c 195 0; mknod /dev/other c 195 1; probe /dev/mine /dev/other"
    assert real_node.shell("pod", script).splitlines() == ["ok", "Operation not permitted"]
