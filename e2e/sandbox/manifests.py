"""Builds the parts of claims, pods and policies that many tests need."""

from typing import Any

from e2e.sandbox.names import NVIDIA, SLOTS
from gpuyard.api.json_types import Json

MIG = "mig.nvidia.com"
"""The DeviceClass of MIG partitions."""

SLEEP_FOREVER = "trap exit TERM; sleep infinity & wait"
"""A container's script that does nothing, and ends at once on SIGTERM."""


def request(device_class: str = NVIDIA, name: str = "gpu", cel: str | None = None, **fields: Any) -> Json:
    """Return a device request for a ResourceClaim."""
    selectors = [{"cel": {"expression": cel}}] if cel else []
    return {"name": name, "exactly": {"deviceClassName": device_class, "selectors": selectors, **fields}}


def mig_request(profile: str, name: str = "gpu", **fields: Any) -> Json:
    """Return a device request for a MIG partition with that profile, such as 1g.10gb."""
    return request(MIG, name, f"device.attributes['{NVIDIA}'].profile == '{profile}'", **fields)


def in_slot(index: int) -> str:
    """Return a CEL selector for the devices of the simulated GPU with that index."""
    return f"device.attributes['resource.kubernetes.io'].pciBusID == '{SLOTS[index]}'"


def opaque(parameters: Json, **fields: Any) -> Json:
    """Return an entry for a claim's `config` that gives `parameters` to the NVIDIA driver."""
    return {"opaque": {"driver": NVIDIA, "parameters": parameters}, **fields}


def from_claim(parameters: Json, **fields: Any) -> list[Json]:
    """Return the `config` of an allocation, as the scheduler copies it from the claim."""
    return [opaque(parameters, source="FromClaim", **fields)]


def custom_resource(kind: str, name: str, spec: Json) -> Json:
    return {"apiVersion": "gpuyard.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def policy(name: str = "default", **spec: Any) -> Json:
    """Return a ClusterPolicy, which is in dra mode unless `spec` says otherwise."""
    return custom_resource("ClusterPolicy", name, {"resourceRegistration": "dra"} | spec)
