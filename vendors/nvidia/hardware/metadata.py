"""Collects NVIDIA's part of `gpu_metadata.json`, from NVML's readings and what only `nvidia-smi` knows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.pci import pci_address
from gpuyard.vendors.backend import VendorMetadata
from gpuyard.vendors.hardware.host import Host, list_names
from gpuyard.vendors.nvidia.hardware.driver.installation import Driver
from gpuyard.vendors.nvidia.hardware.smi import output
from gpuyard.vendors.nvidia.hardware.smi.command import Smi
from gpuyard.vendors.nvidia.profile.readings import GpuReading

log = logging.getLogger(__name__)

_TOPOLOGY = "topo -m"
_LINKS = "nvlink -R"
# The deadline of nvidia-smi, as a multiple of the driver's timeout. It is long, because nvidia-smi has to
# start NVML.
_SMI_TIMEOUTS = 6
_RENAME_TRIES = 3

_GpuAndReading = tuple[Gpu, GpuReading]


class MetadataCollector:
    """`nvidia-smi` touches every GPU, so it is run only if it failed or its answer may have changed."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._last: tuple[object, VendorMetadata] | None = None
        self._command = Smi(host.driver_timeout * _SMI_TIMEOUTS)

    async def run(
        self, driver: Driver, gpus: Sequence[Gpu], readings: Mapping[str, GpuReading]
    ) -> VendorMetadata:
        entries = _numbered(gpus, readings)
        situation = [_unpartitioned(*reading) for reading in entries], self._nics()
        if not self._last or self._last[0] != situation or self._last[1].failed:
            self._last = situation, await self._collect(driver, entries)
        return self._last[1]

    async def _collect(self, driver: Driver, entries: Sequence[_GpuAndReading]) -> VendorMetadata:
        topology, addresses = await self._topology(driver, len(entries))
        switches = sorted(
            {link["remote_pci_address"] for _, reading in entries for link in _switch_links(reading, {})}
            - {""}
        )
        linked = any(link.to_switch for _, reading in entries for link in reading.links)
        links = await self._smi(driver, _LINKS) if linked else ""
        numa_nodes = topology.numa_nodes if topology else [None] * len(entries)
        nics = topology.nics if topology else {}
        fields: dict[str, Any] = {
            "driver_version": next((gpu.driver_version for gpu, _ in entries if gpu.driver_version), ""),
            "chassis_serial": entries[0][0].chassis_serial if entries else None,
            "gpus": [
                _entry(gpu, reading, numa_nodes[position], output.remote_links(links or ""))
                for position, (gpu, reading) in enumerate(entries)
            ],
            "nvswitches": switches,
        }
        optional = {
            "nic_topology": nics,
            "nic_topology_pci_addresses": {
                name: address for name, address in addresses.items() if name in nics
            },
        }
        failed = [command for command, result in ((_TOPOLOGY, topology), (_LINKS, links)) if result is None]
        return VendorMetadata(fields | {key: value for key, value in optional.items() if value}, failed)

    async def _topology(self, driver: Driver, rows: int) -> tuple[output.Topology | None, dict[str, str]]:
        """Return the topology and the NICs' PCI addresses.

        The addresses are left out if NICs keep being renamed.
        """
        for _ in range(_RENAME_TRIES):
            before = self._nics()
            found = output.topology(await self._smi(driver, _TOPOLOGY) or "")
            if not found or len(found.numa_nodes) != rows:
                return None, {}
            if self._nics() == before:
                return found, before
        return found, {}

    def _nics(self) -> dict[str, str]:
        folder = self._host.path("/sys/class/infiniband")
        devices = {name: (folder / name / "device").resolve().name for name in list_names(folder)}
        return {name: address for name, device in devices.items() if (address := pci_address(device))}

    async def _smi(self, driver: Driver, command: str) -> str | None:
        try:
            return await self._command.run(driver, *command.split())
        except GpuyardError as error:
            log.debug("%s", error)
            return None


def _numbered(gpus: Sequence[Gpu], readings: Mapping[str, GpuReading]) -> list[_GpuAndReading]:
    """Return the GPUs in NVML's order.

    A lost or hung GPU stays, as the file is used to look up its faults.
    """
    answering = [
        (gpu, readings[gpu.address]) for gpu in gpus if gpu.driver_version and gpu.address in readings
    ]
    kinds = UnavailableReason.LOST, UnavailableReason.HUNG, UnavailableReason.DRIVER_HUNG
    silent = [gpu for gpu in gpus if gpu.on_bus and gpu.problem and gpu.problem.kind in kinds]
    entries: dict[int, _GpuAndReading] = {}
    for gpu, reading in (*answering, *((gpu, readings.get(gpu.address, GpuReading())) for gpu in silent)):
        unused = next(number for number in count() if number not in entries)
        index = unused if reading.index is None or reading.index in entries else reading.index
        entries[index] = gpu, replace(reading, index=index)
    return [entries[index] for index in sorted(entries) if entries[index][0].uuid]


def _unpartitioned(gpu: Gpu, reading: GpuReading) -> _GpuAndReading:
    """Return the GPU without its partitions, which come and go with pods and do not affect the file."""
    return (
        replace(gpu, partitioning=None, problem=None if gpu.responsive else gpu.problem),
        replace(reading, mig_enabled=None, mig_pending=None, instances=()),
    )


def _entry(
    gpu: Gpu, reading: GpuReading, numa_node: int | None, remote: Mapping[tuple[int, int], int]
) -> dict[str, object]:
    entry = {
        "gpu_id": reading.index,
        "uuid": gpu.uuid,
        "pci_address": gpu.address,
        "serial_number": gpu.serial or "",
        "device_name": gpu.product_name or "",
        "numa_node": -1 if numa_node is None else numa_node,
        "minor_number": reading.minor,
        "slowdown_tlimit_c": reading.slowdown_margin,
        "nvlink_link_count": reading.links_answering,
        "nvlink_active_link_count": None if reading.links_answering is None else len(reading.links),
        "nvlink_present_link_count": reading.links_present,
        "nvlinks": _switch_links(
            reading, {link: far for (index, link), far in remote.items() if index == reading.index}
        ),
    }
    return {key: value for key, value in entry.items() if value is not None}


def _switch_links(reading: GpuReading, remote: Mapping[int, int]) -> list[dict[str, Any]]:
    return [
        {
            "link_id": link.number,
            "remote_pci_address": link.address or "",
            "remote_link_id": remote.get(link.number, -1),
        }
        for link in reading.links
        if link.to_switch
    ]
