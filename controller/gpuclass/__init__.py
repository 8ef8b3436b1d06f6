"""From GPUClasses to DeviceClasses."""
