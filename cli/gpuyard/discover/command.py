"""`gpuyard discover`."""

import json
import sys
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.gpuyard.host_health import current_faults, is_from_capture
from gpuyard.cli.options import option
from gpuyard.domain import resourceslices
from gpuyard.domain.attributes import link_group
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import HealthFault
from gpuyard.domain.partitioning import Partition
from gpuyard.domain.pci import pci_id, pci_order
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.health import fabric
from gpuyard.kubeletplugin.health.rules import Measurements
from gpuyard.vendors import registry
from gpuyard.vendors.hardware import platforms
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.node_labels import node_labels


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"
    SLICES = "slices"
    LABELS = "labels"


def discover(
    host_root: options.HostRoot = Path("/"),
    capture: options.Capture = None,
    output: Annotated[
        Output, option("--output", "What to print.", "-o", case_sensitive=False)
    ] = Output.TABLE,
    node_name: Annotated[
        str, option("--node-name", "The node's name in `-o slices`.", callback=options.parse_node_name)
    ] = "this-node",
    driver_root: options.DriverRoot = None,
    driver_timeout: options.DriverTimeout = 10,
) -> None:
    """Show this host's GPUs and what the agent would publish. Needs no cluster."""
    if capture and host_root != Path("/"):
        raise typer.BadParameter("give --host-root or --nvidia-smi-xml, not both")
    if capture:
        from gpuyard.vendors.nvidia.hardware.capture.parser import read_capture

        captured = read_capture(capture)
        gpus, values, machine, unsupported = captured.gpus(), captured.values, None, captured.unsupported
    else:
        host = Host(host_root.resolve(), None, driver_root, driver_timeout)
        gpus, values = _scan(host)
        machine, unsupported = host.machine().product_name, platforms.unsupported(host)
    gpus.sort(key=lambda gpu: pci_order(gpu.address))
    faults = {gpu.address: current_faults(gpu, values.get(gpu.address, {})) for gpu in gpus}
    gpus = list(map(fabric.with_fabric_problem, gpus))
    if output is Output.TABLE:
        from gpuyard.cli.gpuyard.discover.table import print_gpus

        print_gpus(gpus, faults, unsupported)
        return
    document: Mapping[str, object]
    if output is Output.JSON:
        records = [_record(gpu, faults[gpu.address]) for gpu in gpus]
        document = {"gpus": records} | ({"unsupported": unsupported} if unsupported else {})
    elif output is Output.SLICES:
        healthy = [gpu for gpu in gpus if gpu.responsive and not faults[gpu.address]]
        document = {"apiVersion": "v1", "kind": "List", "items": _slices(node_name, healthy)}
    else:
        document = node_labels(gpus, machine)
    if unsupported and output is not Output.JSON:
        print(unsupported, file=sys.stderr)
    print(json.dumps(document, indent=2))


def _scan(host: Host) -> tuple[list[Gpu], Mapping[str, Measurements]]:
    import asyncio

    async def scan_all() -> tuple[list[Gpu], Mapping[str, Measurements]]:
        # An adapter measures only if it has somewhere to report to.
        adapters = [registry.hardware_backend(vendor, host, lambda _: None) for vendor in registry.VENDORS]
        try:
            gpus = [gpu for found in await asyncio.gather(*(a.scan() for a in adapters)) for gpu in found]
            return gpus, {at: sample.values for a in adapters for at, sample in a.samples().items()}
        finally:
            await asyncio.gather(*(adapter.close() for adapter in adapters))

    return asyncio.run(scan_all())


def _record(gpu: Gpu, faults: Sequence[HealthFault]) -> dict[str, object]:
    listed_faults = [{"kind": fault.kind, "message": fault.message} for fault in faults]
    problem = [{"kind": gpu.problem.kind, "message": gpu.problem.message}] if gpu.problem else []
    # A partitioned card still serves through its partitions, so a fault says more about it.
    reasons = [*listed_faults, *problem] if gpu.responsive else [*problem, *listed_faults]
    return {
        "vendor": gpu.vendor,
        "type": gpu.type,
        "name": registry.vendor_profiles()[gpu.vendor].device_name(gpu),
        "uuid": gpu.uuid,
        "serial": gpu.serial,
        "chassisSerial": gpu.chassis_serial,
        "identity": gpu.identity,
        "pciAddress": gpu.address,
        "pciVendorID": pci_id(gpu.pci.vendor_id),
        "pciDeviceID": pci_id(gpu.pci.device_id),
        "pciSubsystemVendorID": pci_id(gpu.pci.subsystem_vendor_id),
        "pciSubsystemDeviceID": pci_id(gpu.pci.subsystem_device_id),
        "pcieRoot": gpu.pci.root,
        "numaNode": gpu.pci.numa_node,
        "productName": gpu.product_name,
        "architecture": gpu.architecture,
        "memoryMiB": gpu.memory_mib,
        "memorySource": gpu.memory_source,
        "integrated": gpu.integrated,
        "kernelDriver": gpu.pci.driver,
        "driverVersion": gpu.driver_version,
        "computeCapability": gpu.compute_capability,
        "computeAPIVersion": gpu.compute_api_version,
        "linkGroup": link_group(gpu),
        "fabricClique": gpu.fabric_clique,
        "firmware": gpu.firmware,
        "deviceNodes": gpu.nodes,
        "partitions": [_partition_record(partition) for partition in gpu.partitions],
        "usable": not reasons,
        "problem": reasons[0] if reasons else None,
        "faults": listed_faults or None,
    }


def _partition_record(partition: Partition) -> dict[str, object]:
    return {
        "profile": partition.name,
        "memoryMiB": partition.profile.memory_mib or None,
        "start": None if is_from_capture(partition) else partition.start,
        "uuid": partition.uuid,
    }


def _slices(node: str, gpus: Sequence[Gpu]) -> list[resourceslices.Json]:
    devices = [device for gpu in gpus for device in variants.existing_devices(gpu)]
    devices += [variants.as_device(gpu, p) for gpu in gpus for p in gpu.partitions if is_from_capture(p)]
    devices.sort(key=lambda device: pci_order(device.address))
    return [
        item
        for vendor, dialect in registry.vendor_profiles().items()
        for item in resourceslices.build_slices(
            node, dialect, [device for device in devices if device.vendor == vendor]
        )
    ]
