"""`gpuyard discover`."""

import json
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.api.attributes import link_group
from gpuyard.api.gpu import Gpu, pci_id, pci_order
from gpuyard.cli import options
from gpuyard.cli.options import option
from gpuyard.kubeletplugin import slices
from gpuyard.kubeletplugin.partitions import forms
from gpuyard.vendors import registry
from gpuyard.vendors.host import Host
from gpuyard.vendors.labels import node_labels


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
        str, option("--node-name", "The node's name in `-o slices`.", callback=options.node_name)
    ] = "this-node",
    driver_root: options.DriverRoot = None,
    driver_timeout: options.DriverTimeout = 10,
) -> None:
    """Show this host's GPUs and what the agent would publish. Needs no cluster."""
    if capture and host_root != Path("/"):
        raise typer.BadParameter("give --host-root or --nvidia-smi-xml, not both")
    if capture:
        from gpuyard.vendors.nvidia.capture import read_capture

        gpus, machine = read_capture(capture).gpus(), None
    else:
        host = Host(host_root.resolve(), None, driver_root, driver_timeout)
        gpus, machine = _scan(host), host.machine().product_name
    gpus.sort(key=lambda gpu: pci_order(gpu.address))
    match output:
        case Output.TABLE:
            from gpuyard.cli.table import print_gpus

            print_gpus(gpus)
        case Output.JSON:
            print(json.dumps({"gpus": [_record(gpu) for gpu in gpus]}, indent=2))
        case Output.SLICES:
            print(
                json.dumps({"apiVersion": "v1", "kind": "List", "items": _slices(node_name, gpus)}, indent=2)
            )
        case Output.LABELS:
            print(json.dumps(node_labels(gpus, machine), indent=2))


def _scan(host: Host) -> list[Gpu]:
    import asyncio

    async def scan_all() -> list[Gpu]:
        adapters = registry.adapters(host).values()
        try:
            return [gpu for found in await asyncio.gather(*(a.scan() for a in adapters)) for gpu in found]
        finally:
            await asyncio.gather(*(adapter.close() for adapter in adapters))

    return asyncio.run(scan_all())


def _record(gpu: Gpu) -> dict[str, object]:
    return {
        "vendor": gpu.vendor,
        "type": gpu.type,
        "name": registry.dialects()[gpu.vendor].device_name(gpu),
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
        "kernelDriver": gpu.pci.driver,
        "driverVersion": gpu.driver_version,
        "computeCapability": gpu.compute_capability,
        "computeAPIVersion": gpu.compute_api_version,
        "linkGroup": link_group(gpu),
        "fabricClique": gpu.fabric_clique,
        "firmware": gpu.firmware,
        "deviceNodes": gpu.nodes,
        "partitions": [{"profile": p.name, "start": p.start, "uuid": p.uuid} for p in gpu.partitions],
        "usable": not gpu.problem,
        "problem": gpu.problem and {"kind": gpu.problem.kind, "message": gpu.problem.message},
    }


def _slices(node: str, gpus: Sequence[Gpu]) -> list[slices.Json]:
    return [
        item
        for vendor, dialect in registry.dialects().items()
        for item in slices.desired(
            node, dialect, [own for gpu in gpus if gpu.vendor == vendor for own in forms.existing(gpu)]
        )
    ]
