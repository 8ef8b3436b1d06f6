"""Where the agent looks for the kubelet's device plugin socket, in the layouts of several distributions."""

import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.clusterpolicy.components.agent_pod import pod_spec
from gpuyard.controller.clusterpolicy.components.driver_injection import Additions
from gpuyard.controller.config import Installation
from gpuyard.kubeletplugin.kubelet.device_plugin_folder import find


class Machine(ExitStack):
    def __init__(self):
        super().__init__()
        # Socket paths are limited to 107 bytes.
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.root = folder / "root"
        self.fixed = folder / "kubelet/device-plugins"
        self.under_root = self.root / "device-plugins"

    def start_kubelet(self, device_plugin_dir):
        (self.root / "pod-resources").mkdir(parents=True, exist_ok=True)
        return self.listen(device_plugin_dir)

    def listen(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        server = self.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(folder / "kubelet.sock"))
        server.listen()
        return server

    def found(self):
        return find(self.root, self.fixed)


@pytest.fixture
def machine():
    with Machine() as machine:
        yield machine


def test_on_k0s_it_is_the_fixed_folder_even_if_an_earlier_agent_made_one_under_the_root(machine):
    machine.under_root.mkdir(parents=True)
    machine.start_kubelet(machine.fixed)
    assert machine.found() == machine.fixed


def test_on_microk8s_a_link_makes_them_one_folder(machine):
    machine.root.mkdir()
    machine.fixed.parent.symlink_to(machine.root)
    machine.start_kubelet(machine.fixed)
    assert machine.found() == machine.under_root


def test_a_socket_under_the_root_wins_while_it_answers(machine):
    machine.listen(machine.fixed)
    kubelet = machine.start_kubelet(machine.under_root)
    assert machine.found() == machine.under_root
    kubelet.close()
    assert machine.found() == machine.fixed


def test_the_kubelet_of_another_root_is_left_alone(machine):
    machine.listen(machine.fixed)
    assert machine.found() == machine.under_root


@pytest.mark.parametrize(
    ("root", "given", "mounted"),
    [
        ("/var/lib/kubelet", None, None),
        ("/var/lib/k0s/kubelet", None, "/var/lib/kubelet/device-plugins"),
        ("/var/lib/kube", None, "/var/lib/kubelet/device-plugins"),
        ("/var/lib/kubelet", "/opt/plugins", "/opt/plugins"),
        ("/data/kubelet", "/data/kubelet/device-plugins", None),
    ],
)
def test_the_agents_pod_has_a_volume_for_a_folder_outside_the_root(root, given, mounted):
    installation = Installation("gpuyard", "image", kubelet_root=root, device_plugin_dir=given)
    pod = pod_spec(PolicySpec.model_validate({"resourceRegistration": "dp"}), installation, Additions())
    (container,) = pod["containers"]
    sources = {volume["name"]: volume["hostPath"]["path"] for volume in pod["volumes"]}
    targets = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert sources.get("device-plugins") == mounted
    assert targets.get("device-plugins") == mounted
    assert (f"--device-plugin-dir={given}" in container["args"]) == bool(given)
