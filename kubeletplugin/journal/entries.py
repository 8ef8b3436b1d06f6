"""Works out, from the node's state, which entries of the journal should be open."""

from collections.abc import Iterator, Mapping

from gpuyard.api.health import FaultKind
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import agent_maintenance_mode
from gpuyard.api.physicalgpu.names import BindingMode
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.health import GpuProcess
from gpuyard.domain.journal import NO_USABLE_DRIVER, UNKNOWN_MACHINE, EntryKind
from gpuyard.domain.pci import pci_id
from gpuyard.domain.physicalgpu_status import binding_mode
from gpuyard.kubeletplugin.allocatable.variants import desired_layouts
from gpuyard.kubeletplugin.allocations import PodInfo
from gpuyard.kubeletplugin.journal.gpu_share import claim_names, share_of_gpu
from gpuyard.kubeletplugin.journal.store import Fallback, OpenEntries
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution
from gpuyard.kubeletplugin.state import NodeState

BlamedProcesses = Mapping[tuple[str, FaultKind, int | None, str | None], GpuProcess]
"""The process that the driver blamed for each fault, by the GPU's address and the fault's key."""

_NO_DRIVER_REASONS = (UnavailableReason.NO_DRIVER, UnavailableReason.DRIVER_UNUSABLE)
# These are not the GPU's fault, but its time is not free either, so they are recorded as cordons.
_CORDON_REASONS = {
    UnavailableReason.DRIVER_HUNG: "the driver hangs",
    UnavailableReason.FABRIC_NOT_READY: "its fabric is not up",
}
_NOT_FAULTS = (UnavailableReason.PARTITIONED, UnavailableReason.RELEASED, *_CORDON_REASONS)


def open_entries(
    state: NodeState,
    attribution: GpuAttribution,
    source: str,
    run: int,
    processes: BlamedProcesses | None = None,
) -> dict[EntryKind, OpenEntries]:
    """Return the entries by kind. A kind that the state cannot tell yet is left out, and so left as it is."""
    gaps = {} if state.usage else {"kubelet": {"reason": "the kubelet did not list its pods"}}
    entries: dict[EntryKind, OpenEntries] = {EntryKind.GAP: gaps}
    if not state.scanned:
        return entries
    present = [gpu for gpu in state.whole_gpus if gpu.on_bus]
    # `run` makes a placement begin anew after a gap, in which the GPU may have been in another node.
    entries[EntryKind.PLACEMENT] = {
        gpu.address: gpu_fields(state, gpu) | {"run": run if was_identified_by_driver(gpu) else None}
        for gpu in present
    }
    entries[EntryKind.FAULT] = dict(_faults(state, processes or {}))
    if state.cordons is not None:
        entries[EntryKind.CORDON] = dict(_cordons(state))
    if state.usage:
        entries[EntryKind.HOLD] = dict(_allocations(state, attribution))
    if state.uid:
        serials = sorted({(gpu.chassis_serial or "", gpu.serial) for gpu in present if gpu.serial})
        census = {
            "machine": state.machine or UNKNOWN_MACHINE,
            "source": source,
            "serials": list(map(list, serials)),
        }
        entries[EntryKind.CENSUS] = {"": census} if serials else {}
    return entries


def gpu_fields(state: NodeState, gpu: Gpu) -> Json:
    """Return the fields by which an entry says which GPU it is about."""
    return {
        "slot": gpu.address,
        "machine": state.machine,
        "uuid": gpu.uuid,
        "serial": gpu.serial,
        "chassis": gpu.chassis_serial,
        "model": gpu.product_name,
        "deviceID": pci_id(gpu.pci.device_id),
    }


def error_details(evidence: str, process: GpuProcess | None) -> Json:
    """Return the known ones of the fields that say what a driver logged, and which process it blamed."""
    details = {"evidence": evidence, "process": process and process.name, "pid": process and process.pid}
    return {name: value for name, value in details.items() if value}


def was_identified_by_driver(gpu: Gpu) -> bool:
    """Without a driver, a GPU's identity is only remembered, and the GPU may have been swapped."""
    return not (gpu.problem and gpu.problem.kind in _NO_DRIVER_REASONS)


def _faults(state: NodeState, processes: BlamedProcesses) -> Iterator[tuple[str, Json]]:
    for gpu in state.whole_gpus:
        if (
            gpu.problem
            and gpu.problem.kind not in _NOT_FAULTS
            and not _lacks_driver(state, gpu)
            and binding_mode(gpu) is not BindingMode.PASSTHROUGH
        ):
            details: Json = {"fault": gpu.problem.kind.value, "message": gpu.problem.message}
            yield gpu.address, gpu_fields(state, gpu) | details
    for gpu in state.whole_gpus:
        for fault in state.faults_of(gpu):
            logged = error_details(fault.evidence, processes.get((gpu.address, *fault.key)))
            details = {
                "fault": fault.kind.value,
                "xid": fault.xid,
                "device": fault.device,
                "message": fault.message,
                # A change would end the entry and begin another, so the first that is known stays.
                **{name: Fallback(value) for name, value in logged.items()},
            }
            yield f"{gpu.address} {fault.id}", gpu_fields(state, gpu) | details


def _cordons(state: NodeState) -> Iterator[tuple[str, Json]]:
    for gpu in state.whole_gpus:
        reason = _cordon_reason(state, gpu)
        if reason:
            yield gpu.address, gpu_fields(state, gpu) | {"reason": reason}


def _cordon_reason(state: NodeState, gpu: Gpu) -> str | None:
    cordons = state.cordons_on(gpu)
    if cordons:
        return cordons[0].reason
    if gpu.problem and gpu.problem.kind in _CORDON_REASONS:
        return _CORDON_REASONS[gpu.problem.kind]
    if agent_maintenance_mode(state.labels, gpu.vendor):
        return "maintenance"
    return NO_USABLE_DRIVER if _lacks_driver(state, gpu) else None


def _lacks_driver(state: NodeState, gpu: Gpu) -> bool:
    """A driver that is unusable for this GPU but works for another is this GPU's fault, and not a lack."""
    if not gpu.problem or was_identified_by_driver(gpu) or binding_mode(gpu) is BindingMode.PASSTHROUGH:
        return False
    works_for_another = any(other.responsive for other in state.whole_gpus if other.vendor == gpu.vendor)
    return gpu.problem.kind is UnavailableReason.NO_DRIVER or not works_for_another


def _allocations(state: NodeState, attribution: GpuAttribution) -> Iterator[tuple[str, Json]]:
    whole_gpus = {gpu.address: gpu for gpu in state.whole_gpus}
    profiles = {profile.vendor: profile for profile in attribution.profiles}
    layouts = {}
    for profile in attribution.profiles:
        layouts.update(desired_layouts(state, profile))
    for pod_device, gpu in attribution.gpus_in_use(state):
        pod = state.pods.get(pod_device.pod, PodInfo())
        whole_gpu = whole_gpus.get(gpu.parent or "", gpu)
        layout = layouts.get(whole_gpu.address)
        details = {
            "pod": pod_device.pod,
            "podUID": pod.uid,
            "workload": pod.workload,
            "resource": pod_device.resource,
            "device": pod_device.device,
            "claim": min(claim_names(state, pod_device), default=None),
            "portion": share_of_gpu(state, profiles[gpu.vendor], pod_device, gpu, whole_gpu, layout),
        }
        yield f"{gpu.address} {pod_device.pod} {pod_device.device}", gpu_fields(state, whole_gpu) | details
