"""Installs and upgrades the driver that each GPUDriver describes."""
