"""Collects the hardware data that `gpuyard selftest` has read into a bundle, which the simulator replays."""

import re
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from importlib.metadata import version

from gpuyard.cli.gpuyard.selftest.steps import VendorSelftest
from gpuyard.domain.gpu import Gpu
from gpuyard.runtime.threads import start_daemon_thread
from gpuyard.vendors.hardware import pci, platforms
from gpuyard.vendors.hardware.host import Host, read_text
from gpuyard.vendors.selftest.bundle import (
    CARD_FILE,
    CARD_FILES,
    DEVICE_NODE,
    MAX_FILE_CHARACTERS,
    MAX_FILES,
    Bundle,
    RecordedGpu,
)
from gpuyard.vendors.selftest.inspector import Finding

_SYSFS_TIMEOUT_SECONDS = 3
# The bundle's format allows only these device nodes and the DRM ones.
_NVIDIA_NODES = (
    "/dev/nvidiactl",
    "/dev/nvidia-uvm",
    "/dev/nvidia-uvm-tools",
    *(f"/dev/nvidia{minor}" for minor in range(254)),
)


def record_bundle(host: Host, tests: Sequence[VendorSelftest], findings: Sequence[Finding]) -> Bundle:
    # The host's root is cut from all paths, because that folder may be named after a person.
    root = f"{str(host.root).rstrip('/')}/"
    bundle = Bundle(
        gpuyard=version("gpuyard"),
        machine=host.machine(),
        unsupported=platforms.unsupported_name(host),
        cards=[_recorded_gpu(host, gpu, test) for test in tests for gpu in test.gpus],
        findings=[replace(finding, message=finding.message.replace(root, "/")) for finding in findings],
    )
    _record_sysfs(host, bundle.cards)
    nodes = list(_NVIDIA_NODES)
    for gpu in bundle.cards:
        nodes += [node for node in gpu.drm_nodes if re.fullmatch(DEVICE_NODE, node)]
    bundle.device_nodes = [node for node in nodes if any(test.inspector.find_node(node) for test in tests)]
    for test in tests:
        test.inspector.record(bundle)
    if bundle.nvidia.smi:
        bundle.nvidia.smi = bundle.nvidia.smi.replace(root, "/")
    return bundle


def _recorded_gpu(host: Host, gpu: Gpu, test: VendorSelftest) -> RecordedGpu:
    is_pcie_serial = re.fullmatch("[0-9a-f]{2}(-[0-9a-f]{2}){7}", gpu.serial or "")
    return RecordedGpu(
        address=gpu.address,
        vendor_id=gpu.pci.vendor_id,
        device_id=gpu.pci.device_id,
        subsystem_vendor_id=gpu.pci.subsystem_vendor_id,
        subsystem_device_id=gpu.pci.subsystem_device_id,
        class_code=gpu.pci.class_code,
        root=gpu.pci.root,
        numa_node=gpu.pci.numa_node,
        driver=gpu.pci.driver,
        parent=gpu.parent,
        drm_nodes=list(pci.drm_paths(host, gpu.address)),
        values=test.closest_values(gpu.address),
        partitions=test.partition_values(gpu.address),
        device_serial=gpu.serial if is_pcie_serial else None,
        queried_memory_mib=gpu.memory_mib if gpu.memory_source == "driver" else None,
    )


def _record_sysfs(host: Host, gpus: Sequence[RecordedGpu]) -> None:
    """Reading a sensor of a hung GPU never returns. The bundle then has the files read before that one."""
    contents: dict[str, dict[str, str]] = {gpu.address: {} for gpu in gpus}
    readers = [
        start_daemon_thread(partial(_read_sysfs, host, address, contents[address])) for address in contents
    ]
    wait(readers, _SYSFS_TIMEOUT_SECONDS)
    for gpu in gpus:
        gpu.sysfs = dict(contents[gpu.address])


def _read_sysfs(host: Host, address: str, contents: dict[str, str]) -> None:
    folder = pci.folder(host, address)
    for pattern in CARD_FILES:
        for path in sorted(folder.glob(pattern)):
            name = str(path.relative_to(folder))
            if len(contents) < MAX_FILES and re.fullmatch(CARD_FILE, name) and path.is_file():
                contents[name] = (read_text(path) or "").replace("\0", "")[:MAX_FILE_CHARACTERS]
