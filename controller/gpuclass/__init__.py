"""Reconciles GPUClasses: generates their DeviceClasses, and writes their status."""
