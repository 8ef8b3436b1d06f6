"""Reads and changes NVIDIA's GPUs. The PCI bus tells which GPUs there are, and NVML tells the rest."""
