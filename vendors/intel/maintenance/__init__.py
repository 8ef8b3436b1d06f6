"""Intel's maintenance: firmware updates and resets with xpu-smi, and an out-of-tree driver through KMM."""

from gpuyard.vendors.intel.maintenance.kmm import IntelKernelModule
from gpuyard.vendors.intel.maintenance.xpu_smi import IntelFirmware, IntelRecovery, IntelReset
from gpuyard.vendors.maintenance import MaintenanceProvider

PROVIDER = MaintenanceProvider(
    kernel_module=IntelKernelModule(), firmware=IntelFirmware(), recovery=IntelRecovery(), reset=IntelReset()
)
