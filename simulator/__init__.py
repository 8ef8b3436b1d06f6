"""Builds simulated GPU hosts: folders with a `sys/`, `proc/`, `dev/` and a driver, on which gpuyard runs as
is.
"""
