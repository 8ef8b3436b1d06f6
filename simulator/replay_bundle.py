"""Builds a host from a bundle that `gpuyard selftest --save` wrote.

A bundle may come from anyone. Its paths have matched the format's patterns, its text goes only into data
files, and no device node takes its major number from it.
"""

import json
import re
from pathlib import Path

from gpuyard.domain.gpu import MIB
from gpuyard.domain.text import printable
from gpuyard.simulator import intel, replay_nvml, tree
from gpuyard.simulator.host import SimulatedHost
from gpuyard.simulator.machine import NVIDIA, STATE_FOLDER, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.tree import CharacterDevice, File, Tree, text
from gpuyard.vendors.selftest.bundle import Bundle, RecordedGpu, read_bundle
from gpuyard.vendors.selftest.inspector import Outcome

_DRM_MAJOR = 226
_NOT_SUPPORTED = 3
_PLATFORM_FILES = {"WSL": "dev/dxg", "Jetson": "etc/nv_tegra_release"}
_XPU_SMI = f"""#!/bin/sh
answer=${{0%/*}}/../../{STATE_FOLDER}/xpu-smi/$*
[ -f "$answer" ] || {{ echo "The bundle has no answer to: $*" >&2; exit 2; }}
while IFS= read -r line; do printf '%s\\n' "$line"; done <"$answer"
"""


def create(root: Path, path: Path, driver_root: str = "/") -> SimulatedHost:
    bundle = read_bundle(path)
    host = SimulatedHost.create(root, _machine(bundle, driver_root))
    tree.update(root, {}, _further_files(bundle), root)
    for lacking in _lacking_files(root, bundle):
        lacking.unlink()
    return host


def _machine(bundle: Bundle, driver_root: str) -> SimulatedMachine:
    machine = SimulatedMachine(
        [_card(recorded) for recorded in bundle.cards],
        driver_root=driver_root if bundle.nvidia.files else None,
        uvm_loaded=bundle.nvidia.uvm_loaded,
        product_name=bundle.machine.product_name,
        virtual=bundle.machine.bare_metal is False,
        capture=bundle.nvidia.smi or "The bundle has no answer from nvidia-smi.",
    )
    replay_nvml.set_driver(machine, bundle.nvidia.driver)
    failures = " ".join(finding.message for finding in bundle.findings if finding.result is Outcome.FAILED)
    for card, recorded in zip(machine.cards, bundle.cards, strict=True):
        if recorded.nvml:
            replay_nvml.set_reading(card, recorded.nvml, recorded.values)
            replay_nvml.set_activity(card, recorded.nvml, recorded.values, recorded.partitions)
            # Without this, the simulator would report a made-up temperature.
            if "temperature" not in card.nvml:
                card.nvml["nvmlDeviceGetTemperature"] = _NOT_SUPPORTED
            # A bundle keeps the result of the CUDA check only as this message.
            if f"a kernel on {card.address} got" in failures:
                card.faults.append("miscompute")
        elif recorded.nvml_problem and card.driver == "nvidia":
            replay_nvml.set_problem(machine, card, recorded.nvml_problem)
    replay_nvml.give_minors([card for card in machine.cards if card.driver == "nvidia"])
    return machine


def _card(recorded: RecordedGpu) -> SimulatedDevice:
    card = SimulatedDevice(
        recorded.address,
        recorded.vendor_id,
        recorded.device_id,
        recorded.class_code or 0x0302,
        recorded.driver,
        root=recorded.root,
        numa_node=-1 if recorded.numa_node is None else recorded.numa_node,
        parent=recorded.parent,
        sysfs=dict(recorded.sysfs),
        recorded=True,
    )
    if recorded.subsystem_vendor_id is not None and recorded.subsystem_device_id is not None:
        card.subsystem = recorded.subsystem_vendor_id, recorded.subsystem_device_id
    if recorded.device_serial:
        card.device_serial = int(recorded.device_serial.replace("-", ""), 16)
    for node in recorded.drm_nodes:
        card.sysfs[f"drm/{Path(node).name}/dev"] = f"{_DRM_MAJOR}:{_drm_minor(node)}"
    for number, name in enumerate([name for name in card.sysfs if name.endswith("/fw_ver")]):
        card.sysfs[name.removesuffix("fw_ver") + "dev"] = f"{intel.MEI_MAJOR}:{number}"
    # No ioctl is simulated, so the size that one gave goes into the file that some drivers have for it.
    if recorded.queried_memory_mib and card.vendor_id != NVIDIA:
        sizes = ("lmem_total_bytes", "physical_vram_size_bytes")
        card.sysfs = {name: value for name, value in card.sysfs.items() if not name.endswith(sizes)}
        card.sysfs["tile0/physical_vram_size_bytes"] = str(recorded.queried_memory_mib * MIB)
    return card


def _further_files(bundle: Bundle) -> Tree:
    files: Tree = {}
    for card in bundle.cards:
        if card.nvml:
            files |= replay_nvml.mig_state(card.address, card.nvml)
        for node in set(card.drm_nodes) & set(bundle.device_nodes):
            files[node.lstrip("/")] = CharacterDevice(_DRM_MAJOR, _drm_minor(node), 0o660)
    if kernel := bundle.machine.kernel:
        files["proc/sys/kernel/osrelease"] = text(printable(kernel))
    if system := re.fullmatch(r"([\w.-]+) ([\w.-]+)", bundle.machine.os or ""):
        files["etc/os-release"] = text(f"ID={system[1]}\nVERSION_ID={system[2]}")
    if bundle.unsupported:
        files[_PLATFORM_FILES[bundle.unsupported]] = text("")
    for module, version in bundle.intel.module_versions.items():
        files[f"sys/module/{module}/version"] = text(version)
    for arguments, answer in bundle.intel.smi.items():
        files[f"{STATE_FOLDER}/xpu-smi/{arguments}"] = text(json.dumps(answer, indent=1))
        files["usr/bin/xpu-smi"] = File(_XPU_SMI.encode(), 0o755)
    return files


def _lacking_files(root: Path, bundle: Bundle) -> list[Path]:
    """Return the files that the simulator has created, and that the real host did not have."""
    nodes = [path for path in root.glob("**/dev/nvidia*") if not path.is_dir()]
    lacking = [path for path in nodes if f"/dev/{path.name}" not in bundle.device_nodes]
    for name, pattern in (("libcuda.so.1", "**/libcuda.so*"), ("nvidia-smi", "**/bin/nvidia-smi")):
        if name not in bundle.nvidia.files:
            lacking += root.glob(pattern)
    # An in-tree Intel driver reports the kernel's version, so that version must not be made up.
    if not bundle.machine.kernel:
        lacking.append(root / "proc/sys/kernel/osrelease")
    return lacking


def _drm_minor(node: str) -> int:
    return int(re.sub("[^0-9]", "", node))
