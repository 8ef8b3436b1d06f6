"""Gathers what a host answered during `gpuyard selftest` into a bundle."""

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

_SYSFS_SECONDS = 3
_SHARED_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")


def record(host: Host, tests: Sequence[VendorSelftest], findings: Sequence[Finding]) -> Bundle:
    # The folder in which the host was found may be named after a person.
    root = f"{str(host.root).rstrip('/')}/"
    bundle = Bundle(
        gpuyard=version("gpuyard"),
        machine=host.machine(),
        unsupported=platforms.unsupported_name(host),
        cards=[_card(host, gpu, test) for test in tests for gpu in test.gpus],
        findings=[replace(finding, message=finding.message.replace(root, "/")) for finding in findings],
    )
    # Reading a sensor of a hung card never returns, and the bundle then has the files before that one.
    files: list[dict[str, str]] = [{} for _ in bundle.cards]
    readers = [
        start_daemon_thread(partial(_read_sysfs, host, c.address, into))
        for c, into in zip(bundle.cards, files, strict=True)
    ]
    wait(readers, _SYSFS_SECONDS)
    for card, found in zip(bundle.cards, files, strict=True):
        card.sysfs = dict(found)
    nodes = [*_SHARED_NODES, *(f"/dev/nvidia{minor}" for minor in range(254))]
    nodes += [node for card in bundle.cards for node in card.drm_nodes if re.fullmatch(DEVICE_NODE, node)]
    bundle.device_nodes = [node for node in nodes if any(test.inspector.find_node(node) for test in tests)]
    for test in tests:
        test.inspector.record(bundle)
    bundle.nvidia.smi = bundle.nvidia.smi and bundle.nvidia.smi.replace(root, "/")
    return bundle


def _card(host: Host, gpu: Gpu, test: VendorSelftest) -> RecordedGpu:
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
        device_serial=gpu.serial if is_pcie_serial else None,
        queried_memory_mib=gpu.memory_mib if gpu.memory_source == "driver" else None,
    )


def _read_sysfs(host: Host, address: str, into: dict[str, str]) -> None:
    folder = pci.folder(host, address)
    for path in (path for pattern in CARD_FILES for path in sorted(folder.glob(pattern))):
        name = str(path.relative_to(folder))
        if len(into) < MAX_FILES and re.fullmatch(CARD_FILE, name) and path.is_file():
            into[name] = (read_text(path) or "").replace("\0", "")[:MAX_FILE_CHARACTERS]
