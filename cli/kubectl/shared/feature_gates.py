"""Finds out which DRA feature gates the API server has on.

The server does not list them. But it drops the fields of a gate that is off, even in a dry run.
"""

from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import DEVICE_CLASS, RESOURCE_SLICE

DEVICE_TAINTS = "DRADeviceTaints"
PARTITIONABLE_DEVICES = "DRAPartitionableDevices"
CONSUMABLE_CAPACITY = "DRAConsumableCapacity"
EXTENDED_RESOURCE = "DRAExtendedResource"

_POOL = {"driver": f"probe.{DOMAIN}", "allNodes": True, "pool": {"name": "probe", "resourceSliceCount": 1}}
_DEVICE_FIELDS: dict[str, tuple[str, object]] = {
    DEVICE_TAINTS: ("taints", [{"key": "probe", "effect": "NoSchedule"}]),
    CONSUMABLE_CAPACITY: ("allowMultipleAllocations", True),
}


async def serves_dra(client: Client) -> bool:
    return bool(await client.get_or_none(RESOURCE_SLICE.path(), {"limit": 1}))


async def is_gate_on(client: Client, gate: str) -> bool:
    if gate == EXTENDED_RESOURCE:
        spec = await _dry_run(client, DEVICE_CLASS.path(), {"extendedResourceName": f"{DOMAIN}/probe"})
        return "extendedResourceName" in spec
    if gate == PARTITIONABLE_DEVICES:
        counters = [{"name": "probe", "counters": {"one": {"value": "1"}}}]
        spec = await _dry_run(client, RESOURCE_SLICE.path(), _POOL | {"sharedCounters": counters})
        return "sharedCounters" in spec
    field, value = _DEVICE_FIELDS[gate]
    spec = await _dry_run(
        client, RESOURCE_SLICE.path(), _POOL | {"devices": [{"name": "probe", field: value}]}
    )
    return field in spec["devices"][0]


async def _dry_run(client: Client, path: str, spec: Json) -> Json:
    """Return the spec that the server would store."""
    created = await client.create(path, {"metadata": {"generateName": "probe-"}, "spec": spec}, dry_run=True)
    return dict(created["spec"])
