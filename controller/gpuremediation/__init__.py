"""Repairs faulty GPUs as `health.remediation` allows: drains, resets, reboots, and marks for replacement.

`planner.plan` decides what becomes of each GPURemediation, and `rollouts` turns their attempts into work for
maintenance. Neither does any I/O or reads a clock.
"""
