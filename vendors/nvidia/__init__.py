"""NVIDIA GPUs, on NVIDIA's own kernel driver."""
