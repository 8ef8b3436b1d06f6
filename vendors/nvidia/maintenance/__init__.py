"""NVIDIA's maintenance: its driver images, its container toolkit, and resets with nvidia-smi."""

from gpuyard.vendors.maintenance import MaintenanceProvider
from gpuyard.vendors.nvidia.maintenance.driver import NvidiaDriver
from gpuyard.vendors.nvidia.maintenance.reset import NvidiaReset
from gpuyard.vendors.nvidia.maintenance.toolkit import NvidiaToolkit

PROVIDER = MaintenanceProvider(
    driver=NvidiaDriver(),
    recovery=NvidiaReset(),
    reset=NvidiaReset(),
    mode_reset=NvidiaReset(),
    toolkit=NvidiaToolkit(),
)
