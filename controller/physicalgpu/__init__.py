"""Writes the controller's part of each PhysicalGPU's status."""
