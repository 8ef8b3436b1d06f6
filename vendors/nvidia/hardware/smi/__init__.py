"""Runs the host's `nvidia-smi`, for resets, settings and topology, which NVML does not give us."""
