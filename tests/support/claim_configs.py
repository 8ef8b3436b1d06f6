"""Builds the opaque parameters with which a claim configures an NVIDIA device."""


def nvidia_config(kind="GpuConfig", **fields):
    return {"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, **fields}


def mps(kind="GpuConfig", **fields):
    return nvidia_config(kind, sharing={"strategy": "MPS", "mpsConfig": fields})


def time_slicing(interval):
    return nvidia_config(sharing={"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}})
