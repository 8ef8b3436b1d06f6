"""Node labels that every vendor shares, and values that the API server will accept."""

MANAGED_BY = {"app.kubernetes.io/managed-by": "gpuyard"}
"""On every object that the agent or the controller makes."""


PART_LABEL = "gpuyard.dev/part"
