"""The flags of `gpuyard discover`, its scan of the host, and its JSON formats."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.api.json_types import Json
from gpuyard.cli import options
from gpuyard.cli.gpuyard.host_health import current_faults, is_from_capture
from gpuyard.cli.options import option
from gpuyard.domain.attributes import link_group
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import HealthFault
from gpuyard.domain.partitioning import Partition
from gpuyard.domain.pci import pci_id, pci_order
from gpuyard.domain.resourceslices import build_slices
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


@dataclass(frozen=True)
class _Scan:
    gpus: Sequence[Gpu]
    measurements: Mapping[str, Measurements]
    """Each GPU's sensor readings, by its PCI address."""
    machine_name: str | None
    unsupported_note: str | None
    """A sentence for the user, if the host is a platform that gpuyard does not support."""


def discover(
    host_root: options.HostRoot = Path("/"),
    capture: options.Capture = None,
    output: Annotated[
        Output,
        option(
            "--output",
            "Print a table, JSON, the ResourceSlices or the node labels.",
            "-o",
            metavar="|".join(Output),
            case_sensitive=False,
        ),
    ] = Output.TABLE,
    node_name: Annotated[
        str,
        option(
            "--node-name",
            "Use this node name with `-o slices`.",
            metavar="NAME",
            callback=options.parse_node_name,
        ),
    ] = "this-node",
    driver_root: options.DriverRoot = None,
    driver_timeout: options.DriverTimeout = 10,
) -> None:
    """Show this host's GPUs and what the agent would publish about them. This needs no cluster."""
    if capture and host_root != Path("/"):
        raise typer.BadParameter("give --host-root or --nvidia-smi-xml, not both")
    if capture:
        scan = _read_capture(capture)
    else:
        scan = _scan_host(Host(host_root.resolve(), None, driver_root, driver_timeout))
    gpus = sorted(scan.gpus, key=lambda gpu: pci_order(gpu.address))
    faults = {gpu.address: current_faults(gpu, scan.measurements.get(gpu.address, {})) for gpu in gpus}
    gpus = [fabric.with_fabric_problem(gpu) for gpu in gpus]

    if output is Output.TABLE:
        from gpuyard.cli.gpuyard.discover.table import print_gpus

        print_gpus(gpus, faults, scan.unsupported_note)
        return
    document: Json
    if output is Output.JSON:
        document = {"gpus": [_gpu_entry(gpu, faults[gpu.address]) for gpu in gpus]}
    elif output is Output.SLICES:
        healthy = [gpu for gpu in gpus if gpu.responsive and not faults[gpu.address]]
        document = {"apiVersion": "v1", "kind": "List", "items": _resource_slices(node_name, healthy)}
    else:
        document = dict(node_labels(gpus, scan.machine_name))
    if scan.unsupported_note and output is Output.JSON:
        document["unsupported"] = scan.unsupported_note
    elif scan.unsupported_note:
        print(scan.unsupported_note, file=sys.stderr)
    print(json.dumps(document, indent=2))


def _read_capture(path: Path) -> _Scan:
    from gpuyard.vendors.nvidia.hardware.capture.parser import read_capture

    capture = read_capture(path)
    return _Scan(capture.gpus(), capture.values, None, capture.unsupported)


def _scan_host(host: Host) -> _Scan:
    import asyncio

    gpus: list[Gpu] = []
    measurements: dict[str, Measurements] = {}

    async def scan_all_vendors() -> None:
        # A backend reads the sensors only if it has a function to report events to.
        backends = [registry.hardware_backend(vendor, host, lambda _: None) for vendor in registry.VENDORS]
        try:
            for vendor_gpus in await asyncio.gather(*(backend.scan() for backend in backends)):
                gpus.extend(vendor_gpus)
            for backend in backends:
                measurements.update({address: sample.values for address, sample in backend.samples().items()})
        finally:
            await asyncio.gather(*(backend.close() for backend in backends))

    asyncio.run(scan_all_vendors())
    return _Scan(gpus, measurements, host.machine().product_name, platforms.unsupported(host))


def _gpu_entry(gpu: Gpu, faults: Sequence[HealthFault]) -> Json:
    fault_entries = [{"kind": fault.kind, "message": fault.message} for fault in faults]
    unavailability = [{"kind": gpu.problem.kind, "message": gpu.problem.message}] if gpu.problem else []
    # A partitioned GPU is unavailable as a whole but serves through its partitions, so a fault matters more.
    problems = fault_entries + unavailability if gpu.responsive else unavailability + fault_entries
    return {
        "vendor": gpu.vendor,
        "type": gpu.type,
        "name": registry.vendor_profile(gpu.vendor).device_name(gpu),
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
        "partitions": [_partition_entry(partition) for partition in gpu.partitions],
        "usable": not problems,
        "problem": problems[0] if problems else None,
        "faults": fault_entries or None,
    }


def _partition_entry(partition: Partition) -> Json:
    return {
        "profile": partition.name,
        "memoryMiB": partition.profile.memory_mib or None,
        "start": None if is_from_capture(partition) else partition.start,
        "uuid": partition.uuid,
    }


def _resource_slices(node: str, gpus: Sequence[Gpu]) -> list[Mapping[str, object]]:
    devices: list[Gpu] = []
    for gpu in gpus:
        devices += variants.existing_devices(gpu)
        # The agent skips an instance that has no UUID, but on the captured node this one would have had one.
        devices += [
            variants.as_device(gpu, partition) for partition in filter(is_from_capture, gpu.partitions)
        ]
    devices.sort(key=lambda device: pci_order(device.address))
    slices: list[Mapping[str, object]] = []
    for vendor, profile in registry.vendor_profiles().items():
        slices += build_slices(node, profile, [device for device in devices if device.vendor == vendor])
    return slices
