"""Stands in for the metadata collector of NVSentinel, NVIDIA's fault detection system for GPU clusters."""
