# Made by `make generate`; do not edit.
drivers:
- gpu.nvidia.com
- gpu.intel.com
deviceClasses:
- gpu.nvidia.com
- gpu.intel.com
- mig.nvidia.com
- vfio.gpu.nvidia.com
- gpu-vfio.intel.com
