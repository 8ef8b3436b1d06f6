"""The labels that gpuyard puts on the objects that it creates."""

MANAGED_BY = {"app.kubernetes.io/managed-by": "gpuyard"}
"""This label is on every object that the agent or the controller creates."""

PART_LABEL = "gpuyard.dev/part"
"""Tells apart objects of one kind that different parts of the controller manage."""
VALIDATION_PART = "validation"
