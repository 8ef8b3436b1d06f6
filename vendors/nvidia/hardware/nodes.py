"""NVIDIA's device nodes. A fresh host may have none in /dev, so they are built from their numbers."""

import re

from gpuyard.api.edits import DeviceNode
from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Gpu
from gpuyard.vendors import pci
from gpuyard.vendors.host import Host, read_text

_MAJOR = 195
_CONTROL_MINOR = 255
_MODESET_MINOR = 254


def shared_nodes(host: Host) -> tuple[DeviceNode, ...]:
    uvm = re.search(r"^\s*([0-9]+) nvidia-uvm$", read_text(host.path("/proc/devices")) or "", re.MULTILINE)
    if not uvm:
        raise GpuyardError(
            "/dev/nvidia-uvm is missing, and CUDA needs it: run `modprobe nvidia-uvm` on the node"
        )
    nodes = (
        DeviceNode("/dev/nvidiactl", _MAJOR, _CONTROL_MINOR),
        DeviceNode("/dev/nvidia-uvm", int(uvm[1]), 0),
        DeviceNode("/dev/nvidia-uvm-tools", int(uvm[1]), 1),
    )
    if host.path("/sys/module/nvidia_modeset").exists():
        return (*nodes, DeviceNode("/dev/nvidia-modeset", _MAJOR, _MODESET_MINOR))
    return nodes


def own_nodes(host: Host, gpu: Gpu) -> tuple[DeviceNode, ...]:
    if not gpu.nodes:
        raise GpuyardError(f"/dev/nvidia<minor> is missing: the driver gives no minor for {gpu.address}")
    path = gpu.nodes[0]
    return DeviceNode(path, _MAJOR, int(path.removeprefix("/dev/nvidia"))), *pci.drm_nodes(host, gpu.address)
