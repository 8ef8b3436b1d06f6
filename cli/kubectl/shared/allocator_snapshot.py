"""Lists the cluster's devices and allocations, and builds the allocator's snapshot from them."""

import asyncio
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from gpuyard.allocator.device import CORDONED, Device
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import MigStrategy
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.device_plugin_usage import read_plugin_devices
from gpuyard.cli.kubectl.shared.physicalgpus import (
    PhysicalGpu,
    PhysicalGpuRow,
    fetch_gpus,
    list_gpu_rows_or_none,
)
from gpuyard.domain.gpuclass_membership import GpuClass, classes_selecting, membership_token
from gpuyard.domain.partitions import names
from gpuyard.domain.resourceslices import build_slices
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import DEVICE_CLASS, GPU_CLASS, NODE, RESOURCE_CLAIM, RESOURCE_SLICE, Kind
from gpuyard.kube.objects import Node, ObjectT
from gpuyard.kube.taint_rules import TaintRuleListing, list_taint_rules
from gpuyard.vendors.extended_resources import with_extended_resource
from gpuyard.vendors.registry import vendor_profiles
from gpuyard.vendors.resource_rules import ResourceRules


async def read_snapshot(
    client: Client, node_selector: str | None = None, *, required: bool = True
) -> Snapshot:
    """Read all that the allocator needs. With `required`, fail on a cluster that has no sign of GPUs.

    If the user may not list every claim, allocations are estimated from the PhysicalGPUs, which name no pod.
    """
    rows, claims, slices, nodes, classes, taint_rules = await asyncio.gather(
        list_gpu_rows_or_none(client),
        if_allowed(_list_unpaged(client, RESOURCE_CLAIM)),
        _list_unpaged(client, RESOURCE_SLICE),
        _list_unpaged(client, NODE, labelSelector=node_selector or ""),
        _list_unpaged(client, DEVICE_CLASS),
        list_taint_rules(client),
    )
    if required and rows is None and not slices:
        raise GpuyardError("the cluster has neither PhysicalGPUs nor ResourceSlices; is gpuyard installed?")
    snapshot = Snapshot(_by_name(classes), _by_name(nodes))
    rows = [row for row in rows or () if row.node in snapshot.nodes]
    snapshot.add_slices(slices, taint_rules)
    if claims is None:
        await _estimate_allocations(client, snapshot, rows)
    else:
        snapshot.add_claims(claims)

    dra_nodes = set(snapshot.devices)
    plugin_devices, plugin_usage_is_exact = await read_plugin_devices(client, snapshot.nodes, rows, dra_nodes)
    plugin_nodes = {device.node for device in plugin_devices} - dra_nodes
    await _add_withdrawn_gpus(client, snapshot, rows, plugin_nodes)
    for device in plugin_devices:
        snapshot.add(device)
    if not plugin_usage_is_exact:
        snapshot.exact = False
    return snapshot


async def read_advertised_devices(
    client: Client, node_names: Iterable[str], taint_rules: TaintRuleListing
) -> Snapshot:
    """Read only the devices in those nodes' slices, with the rules that taint them and no allocations."""
    slices, classes = await asyncio.gather(
        client.list_or_none(RESOURCE_SLICE.path()), client.list_or_none(DEVICE_CLASS.path())
    )
    snapshot = Snapshot(_by_name(classes or []), {name: {} for name in node_names})
    snapshot.add_slices(slices or (), taint_rules)
    return snapshot


async def _list_unpaged(client: Client, kind: Kind[ObjectT], **query: str) -> list[ObjectT]:
    """List in one response, because each further page would wait until we had parsed the previous one."""
    listing = cast(Json | None, await client.get_or_none(kind.path(), query))
    return listing["items"] if listing else []


def _by_name(items: Iterable[ObjectT]) -> dict[str, ObjectT]:
    return {item["metadata"]["name"]: item for item in items}


async def _estimate_allocations(client: Client, snapshot: Snapshot, rows: Sequence[PhysicalGpuRow]) -> None:
    """PhysicalGPUs say which GPUs and MIG instances are in use, but not which shares or virtual functions."""
    busy = {(row.node, row.slot): row for row in rows if row.in_use}
    gpu_slots = {(row.node, row.slot) for row in rows}
    # A virtual function has a PCI address of its own, which is that of no PhysicalGPU.
    partitioned_nodes = {
        device.node
        for device in snapshot.all_devices()
        if names.mig_placement(device.body["name"]) or (device.node, device.slot) not in gpu_slots
    }
    busy_instances = {}
    busy_functions: set[tuple[str, str]] = set()
    for physical in await fetch_gpus(client, [row for row in busy.values() if row.node in partitioned_nodes]):
        busy_instances[physical.node, physical.gpu.address] = physical.partitions_in_use
        if physical.gpu.partitioning:
            busy_functions.update((physical.node, address) for address in physical.gpu.partitioning.functions)

    for device in snapshot.all_devices():
        name = device.body["name"]
        slot = (device.node, device.slot)
        instances = busy_instances.get(slot, set())
        if placement := names.mig_placement(name):
            in_use = placement.key in instances
        else:
            in_use = slot in busy_functions or (slot in busy and not instances)
        if in_use:
            snapshot.mark_allocated(device)
            if slot in busy_functions or device.is_shared or "-share-" in name:
                snapshot.exact = False


async def _add_withdrawn_gpus(
    client: Client, snapshot: Snapshot, rows: Sequence[PhysicalGpuRow], plugin_nodes: Collection[str]
) -> None:
    """Add the GPUs that are out of service and in no slice, so that they can be counted.

    The agent withdraws such a GPU if it does not respond, or if the cluster does not support device taints.
    """
    withdrawn = {}
    for row in rows:
        if row.node in plugin_nodes:
            continue
        is_out_of_service = row.out_of_service_reason or snapshot.nodes[row.node]["spec"].get("unschedulable")
        if is_out_of_service and all(
            device.slot != row.slot for device in snapshot.devices.get(row.node, ())
        ):
            withdrawn[row.name] = row
    if not withdrawn:
        return
    gpu_classes = [
        GpuClass.of(item) for item in await if_allowed(client.list_or_none(GPU_CLASS.path())) or ()
    ]
    for physical in await fetch_gpus(client, withdrawn.values()):
        reason = withdrawn[physical.name].out_of_service_reason or CORDONED
        strategy = _mig_strategy(snapshot.nodes[physical.node])
        for device in _devices_if_in_service(physical, gpu_classes, strategy, reason):
            snapshot.add(device)


def _mig_strategy(node: Node) -> MigStrategy:
    """A tenant may not read the policy, but the node's labels have the strategy that is in force there."""
    labels = node["metadata"].get("labels", {})
    value = next((value for key, value in labels.items() if key.endswith("/mig.strategy")), "")
    return MigStrategy.__members__.get(value.upper(), MigStrategy.NONE)


def _devices_if_in_service(
    physical: PhysicalGpu, gpu_classes: Sequence[GpuClass], strategy: MigStrategy, reason: str
) -> Iterator[Device]:
    """Yield the devices that the agent would advertise for this GPU, so that selectors can match them."""
    profile = vendor_profiles().get(physical.gpu.vendor)
    if not profile:
        return
    labels = physical.body["metadata"].get("labels", {})
    gpu = replace(
        physical.gpu,
        problem=None,
        classes=membership_token(classes_selecting(gpu_classes, labels)),
        replica=0 if physical.gpu.sharing else None,
    )
    rules = ResourceRules(profile, strategy, gpu.plugin_config)
    variants = []
    for device in [replace(gpu, partition=partition) for partition in gpu.partitions] or [gpu]:
        found = rules.resource_and_id(replace(device, sharing=rules.sharing(device, gpu.layout_sharing)))
        variants.append(with_extended_resource(profile, device, found[0] if found else None))
    for resource_slice in build_slices(physical.node, profile, variants):
        for body in resource_slice["spec"]["devices"]:
            yield Device(profile.driver, physical.node, physical.node, body, withdrawn_reason=reason)
