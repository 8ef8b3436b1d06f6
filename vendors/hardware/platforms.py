"""Recognizes the platforms that gpuyard cannot serve, because their GPUs are not on the PCI bus."""

from typing import Literal

from gpuyard.vendors.hardware import pci
from gpuyard.vendors.hardware.host import Host, read_text

_NVIDIA_PCI_ID = 0x10DE
_WSL = "This host is WSL, which is not supported: Windows keeps the GPUs, and shares them through /dev/dxg."
_JETSON = "This host is an NVIDIA Jetson (Tegra), which is not supported: its GPU is not on the PCI bus."
_JETSON_FILES = ("/etc/nv_tegra_release", "/dev/nvgpu", "/dev/nvhost-gpu")


def unsupported(host: Host) -> str | None:
    """Return a sentence that names the platform, if it is one whose GPUs gpuyard cannot serve."""
    name = unsupported_name(host)
    return name and {"WSL": _WSL, "Jetson": _JETSON}[name]


def unsupported_name(host: Host) -> Literal["WSL", "Jetson"] | None:
    kernel = read_text(host.path("/proc/sys/kernel/osrelease")) or ""
    if host.path("/dev/dxg").exists() or "microsoft" in kernel.lower():
        return "WSL"
    family = read_text(host.path("/sys/devices/soc0/family")) or ""
    is_tegra = family.lower() == "tegra" or any(host.path(name).exists() for name in _JETSON_FILES)
    # A board of that family with a GPU on the bus is served like any other host.
    return "Jetson" if is_tegra and not pci.Bus(host, _NVIDIA_PCI_ID).display_devices() else None
