"""NVIDIA's device nodes. A fresh host may have none in /dev, so they are described by their numbers."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.container_edits import DeviceNode
from gpuyard.domain.gpu import Gpu
from gpuyard.vendors.hardware import pci
from gpuyard.vendors.hardware.host import Host, read_text

UVM = "nvidia-uvm"

_MAJOR = 195
_CONTROL_MINOR = 255
_MODESET_MINOR = 254
_CAPABILITY = "/dev/nvidia-caps/nvidia-cap"
_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"


def is_uvm_loaded(host: Host) -> bool:
    return _major(host, UVM) is not None


def shared_nodes(host: Host) -> tuple[DeviceNode, ...]:
    """Return the nodes that a container needs whichever GPUs it has."""
    uvm = _major(host, UVM)
    if uvm is None:
        raise GpuyardError(
            "/dev/nvidia-uvm is missing, and CUDA needs it: run `modprobe nvidia-uvm` on the node"
        )
    nodes = (
        DeviceNode("/dev/nvidiactl", _MAJOR, _CONTROL_MINOR),
        DeviceNode("/dev/nvidia-uvm", uvm, 0),
        DeviceNode("/dev/nvidia-uvm-tools", uvm, 1),
    )
    if host.path("/sys/module/nvidia_modeset").exists():
        return (*nodes, DeviceNode("/dev/nvidia-modeset", _MAJOR, _MODESET_MINOR))
    return nodes


def gpu_nodes(host: Host, gpu: Gpu) -> tuple[DeviceNode, ...]:
    """Return the nodes of one GPU or MIG device."""
    if not gpu.nodes:
        raise GpuyardError(f"/dev/nvidia<minor> is missing: the driver gives no minor for {gpu.address}")
    path = gpu.nodes[0]
    gpu_node = DeviceNode(path, _MAJOR, int(path.removeprefix("/dev/nvidia")))
    if not gpu.partition:
        return gpu_node, *pci.drm_nodes(host, gpu.address)
    major = _major(host, "nvidia-caps")
    if major is None or len(gpu.partition.nodes) != 2:
        raise GpuyardError(f"{_CAPABILITY}<minor> is missing: {_MIG_MINORS} has none for {gpu.partition}")
    return gpu_node, *(
        DeviceNode(node, major, int(node.removeprefix(_CAPABILITY))) for node in gpu.partition.nodes
    )


def with_capability_nodes(host: Host, gpu: Gpu) -> Gpu:
    """Fill in each partition's nodes: those of its GPU instance and of its compute instance."""
    if not (gpu.partitioning and gpu.partitions and gpu.nodes):
        return gpu
    try:
        table = "\n" + host.path(_MIG_MINORS).read_text(errors="replace")
    except OSError:
        return gpu

    def nodes(ids: Sequence[int]) -> tuple[str, ...]:
        instance = f"gpu{gpu.nodes[0].removeprefix('/dev/nvidia')}/gi{ids[0]}"
        keys = instance, *(f"{instance}/ci{compute}" for compute in ids[1:])
        found = (re.search(rf"\n{key}/access ([0-9]{{1,9}})\b", table) for key in keys)
        return tuple(_CAPABILITY + match[1] for match in found if match)

    partitions = tuple(replace(partition, nodes=nodes(partition.ids)) for partition in gpu.partitions)
    return replace(gpu, partitioning=replace(gpu.partitioning, partitions=partitions))


def _major(host: Host, name: str) -> int | None:
    match = re.search(rf"^\s*([0-9]+) {name}$", read_text(host.path("/proc/devices")) or "", re.MULTILINE)
    return int(match[1]) if match else None
