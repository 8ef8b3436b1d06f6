"""NVIDIA's hardware: the bus says which cards there are, and NVML what they are."""
