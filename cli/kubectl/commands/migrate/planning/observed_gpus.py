"""Rebuilds a node's GPUs from its PhysicalGPUs as the agent's scan has them, and says when it cannot."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpuyard.api.health import FaultKind
from gpuyard.api.physicalgpu.names import PORT_ANNOTATION, ConditionType
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.health import HealthFault
from gpuyard.domain.inventory_completeness import is_complete
from gpuyard.domain.partitioning import PartitionChange
from gpuyard.domain.pci import pci_order
from gpuyard.domain.reported_faults import reported_faults
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.objects import Node, ResourceSlice

_PARTITIONED = Unavailability(UnavailableReason.PARTITIONED, "its partitions are advertised in its place")


def staleness(node: Node, gpus: Sequence[PhysicalGpu], *, has_agent_pod: bool) -> str | None:
    """Return why the node's PhysicalGPUs may not describe its GPUs as they are."""
    node_infos = [each.status.get("nodeInfo", {}) for each in gpus]
    if not is_complete(node_infos):
        return "its PhysicalGPUs are incomplete, or are being written"
    if not is_condition_true(node, "Ready"):
        return "it is not ready"
    if _is_from_earlier_boot(node, gpus[0]):
        return "its PhysicalGPUs are from before its last boot"
    # Only an agent that runs on the host, and not in a pod, notes its port.
    if not (has_agent_pod or PORT_ANNOTATION in gpus[0].body["metadata"].get("annotations", {})):
        return "its agent's pod is not ready"
    for each in gpus:
        driver = conditions_by_type(each.body).get(ConditionType.DRIVER_READY)
        if driver and driver["status"] == "False" and not each.gpu.pci.on_vfio:
            return f"its agent cannot read a GPU: {driver.get('message') or driver.get('reason')}"
    return None


def _is_from_earlier_boot(node: Node, physical: PhysicalGpu) -> bool:
    """A simulated host has a boot ID of its own, so another ID alone does not prove a reboot."""
    boots = physical.status["nodeInfo"].get("bootID"), node["status"].get("nodeInfo", {}).get("bootID")
    changes = (each.get("lastTransitionTime", "") for each in physical.status.get("conditions", ()))
    ready_since = conditions_by_type(node)["Ready"].get("lastTransitionTime", "")
    return all(boots) and boots[0] != boots[1] and max(changes, default="") < ready_since


def scanned_gpus(gpus: Sequence[PhysicalGpu], slices: Sequence[ResourceSlice]) -> list[Gpu]:
    """A PhysicalGPU lacks a few attributes, such as the brand. Those come from the node's present slices."""
    details: dict[str, dict[str, str]] = {}
    for device in (device for item in slices for device in item["spec"].get("devices") or ()):
        strings = {
            name: each["string"] for name, each in device.get("attributes", {}).items() if "string" in each
        }
        details[strings.get("parentUUID") or strings.get("uuid", "")] = strings
    found = []
    for each in sorted(gpus, key=lambda each: pci_order(each.gpu.address)):
        health = conditions_by_type(each.body).get(ConditionType.HEALTHY)
        gpu = replace(
            each.gpu,
            sharing=None,
            passthrough=False,
            plugin_config=None,
            details=details.get(each.gpu.uuid, {}) if each.gpu.uuid else {},
        )
        if gpu.on_bus and health and health.get("reason") in (UnavailableReason.LOST, UnavailableReason.HUNG):
            found.append(replace(gpu, problem=Unavailability(UnavailableReason(health["reason"]), "")))
        else:
            found += _with_functions(gpu) if gpu.on_bus else [gpu]
    return found


def faults_of(physical: PhysicalGpu) -> list[HealthFault]:
    """Only a fault's presence and its device decide what is advertised, so any kind stands for it."""
    kind = next(iter(FaultKind))
    faults = reported_faults(physical.status)
    return [HealthFault(each.id, kind, each.message, each.since, "", device=each.device) for each in faults]


def repartitioned(gpus: Sequence[Gpu], gpu: Gpu, change: PartitionChange) -> tuple[list[Gpu], str]:
    """Return `gpus` with the change made to one of them, and a phrase that describes it."""
    current = gpu.partitioning
    assert current
    if change.functions is not None:
        # The functions' real addresses are not known until they exist, and only have to differ.
        functions = [f"{gpu.address}{number:02x}" for number in range(change.functions)]
        changed = replace(current, enabled=bool(functions), functions=functions)
    else:
        created = [replace(each, uuid=f"MIG-{gpu.uuid}-{each.start}", ids=(0,)) for each in change.create]
        replaced = {each.key for each in (*change.destroy, *change.create)}
        kept = [each for each in current.partitions if each.key not in replaced]
        enabled = current.enabled if change.enabled is None else change.enabled
        changed = replace(current, enabled=enabled, changing=False, partitions=(*kept, *created))
    devices = _with_functions(replace(gpu, partitioning=changed))
    result = []
    for other in gpus:
        if other.parent != gpu.address:
            result += devices if other.address == gpu.address else [other]
    return result, f"from {_shape(gpu)} to {_shape(devices[0])}"


def _with_functions(gpu: Gpu) -> list[Gpu]:
    """Return the GPU, followed by its virtual functions."""
    partitioning = gpu.partitioning
    if not (partitioning and (partitioning.enabled or partitioning.functions)):
        return [replace(gpu, problem=None)]
    whole = replace(gpu, problem=None, partitioning=None, memory_mib=None, uuid=None)
    functions = [
        replace(whole, type="vf", parent=gpu.address, pci=replace(gpu.pci, address=address))
        for address in partitioning.functions
    ]
    return [replace(gpu, problem=_PARTITIONED), *functions]


def _shape(gpu: Gpu) -> str:
    partitioning = gpu.partitioning
    if partitioning and partitioning.functions:
        return f"{len(partitioning.functions)} virtual functions"
    if not (partitioning and partitioning.enabled):
        return "whole"
    counts = Counter(partition.name for partition in gpu.partitions)
    return " and ".join(f"{count} of {name}" for name, count in sorted(counts.items())) or "no instances"
