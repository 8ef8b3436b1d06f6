"""How a validation pod gets its GPUs.

It asks for GPUs that are in service as any other pod would. For a GPU that is out of service, its claim names
a DeviceClass that does not exist, and the controller writes the allocation. So the GPU is never on offer, and
only those who may write a claim's status can get it. The agent prepares such a claim like any other, in the
mode `dp` too, and refuses it while another pod holds the GPU.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpuyard.api.json_types import Json
from gpuyard.api.modes import MigStrategy, Mode, labelled_mode
from gpuyard.api.names import STANDARD_DOMAIN
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.gpu import Gpu
from gpuyard.kube.claims import TOLERATE_EVERY_TAINT, local_allocation
from gpuyard.vendors.registry import vendor_profiles, vendor_settings
from gpuyard.vendors.resource_rules import reported_resources

_ABSENT_CLASS = "out-of-service.gpuyard.dev"


def uses_dra(snapshot: FleetSnapshot, node: str) -> bool:
    return (labelled_mode(snapshot.nodes[node].labels) or snapshot.spec.resource_registration) is Mode.DRA


def request_name(position: int) -> str:
    return f"gpu-{position}"


def claim_spec(gpus: Sequence[Gpu], *, out_of_service: bool) -> Json:
    direct = {"deviceClassName": _ABSENT_CLASS, "tolerations": TOLERATE_EVERY_TAINT}
    requests = [
        {"name": request_name(position), "exactly": direct if out_of_service else _device_request(gpu)}
        for position, gpu in enumerate(gpus)
    ]
    return {"devices": {"requests": requests}}


def allocation(node: str, gpu: Gpu) -> Json:
    """Return the allocation of a claim for one out-of-service GPU."""
    name = device_name(gpu)
    assert name, "the caller has checked that the GPU can be allocated"
    return local_allocation(request_name(0), vendor_profiles()[gpu.vendor].driver, node, name)


def device_name(gpu: Gpu) -> str | None:
    """Return the DRA name of the device through which the GPU is tested."""
    device = replace(gpu, pci=replace(gpu.pci, address=tested_address(gpu)))
    if is_partitioned(gpu):
        # The name of a compute instance has its ID, which a PhysicalGPU does not show.
        whole = [partition for partition in gpu.partitions if partition.uuid and not partition.slices_used]
        if not whole:
            return None
        device = replace(device, partition=whole[0])
    return vendor_profiles()[gpu.vendor].device_name(device)


def is_partitioned(gpu: Gpu) -> bool:
    """Return whether the GPU is advertised only as partitions, which have a DeviceClass of their own."""
    has_class = vendor_profiles()[gpu.vendor].upstream.partition_class is not None
    return has_class and gpu.partitioning is not None and bool(gpu.partitioning.enabled)


def tested_address(gpu: Gpu) -> str:
    """A GPU with virtual functions is tested through the first of them."""
    return gpu.partitioning.functions[0] if gpu.partitioning and gpu.partitioning.functions else gpu.address


def extended_resource(snapshot: FleetSnapshot, gpu: Gpu) -> str | None:
    """Return the device plugin's resource for one device of the GPU."""
    upstream = vendor_profiles()[gpu.vendor].upstream
    strategy = vendor_settings(snapshot.spec)[gpu.vendor].mig_strategy
    if gpu.plugin_config and strategy:
        return next(iter(reported_resources(gpu, strategy)), None)
    if is_partitioned(gpu) and strategy is not MigStrategy.SINGLE:
        return f"{upstream.partition_resource_prefix}{gpu.partitions[0].name.replace('+', '.')}"
    if len(upstream.gpu_resources) == 1:
        return upstream.gpu_resources[0]
    # A vendor with several resources names each after a kernel driver.
    return next((name for name in upstream.gpu_resources if name.endswith(f"/{gpu.pci.driver}")), None)


def _device_request(gpu: Gpu) -> Json:
    profile = vendor_profiles()[gpu.vendor]
    device_class = profile.driver
    if is_partitioned(gpu) and profile.upstream.partition_class:
        device_class, _ = profile.upstream.partition_class
    expression = f"device.attributes['{STANDARD_DOMAIN}'].pciBusID == '{tested_address(gpu)}'"
    return {"deviceClassName": device_class, "selectors": [{"cel": {"expression": expression}}]}
