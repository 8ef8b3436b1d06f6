"""A node's agent: the product's real health rules, between modelled readings and a modelled PhysicalGPU."""

from dataclasses import replace

from gpuyard.api.health import RESET_FAULTS_ANNOTATION, Action, FaultKind, Severity
from gpuyard.api.physicalgpu.names import NODE_KEY
from gpuyard.api.timestamps import timestamp
from gpuyard.domain import physicalgpu_status
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import RELEASED, Gpu, Unavailability, UnavailableReason
from gpuyard.domain.health import Finding
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.telemetry import Measure
from gpuyard.kubeletplugin.health import event_rules, rules
from gpuyard.kubeletplugin.health.gpu_health import CheckTime, for_gpu
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.nvidia.profile.xids import incident
from tests.controller.fleet_model.hardware import DOUBLE_BIT_ERROR, REMAP_FAILURE, Truth

_CONFIG = AgentConfig()
_LOST = Unavailability(UnavailableReason.LOST, "it has fallen off the bus")
_PORT_DOWN = Finding(Severity.WARNING, Action.INSPECT, "its InfiniBand port is down", "")


def receive_xid(slot, xid, now):
    at = CheckTime(now, slot.node.boot_id)
    health = for_gpu(slot.health, slot.card.uuid, at.epoch)
    slot.health = event_rules.after_driver_event(health, incident(slot.address, xid), _CONFIG, at)


def check(slot, api, card_faults, now, *, is_released):
    """Check the slot's GPU. Return it, with the faults that it has, including those from its record."""
    card = slot.card
    problem = RELEASED if is_released else _LOST if card.is_lost else None
    pci = PciDevice(slot.address, 0x10DE, 0x2330, driver="nvidia")
    gpu = Gpu("nvidia", pci, uuid=card.uuid, serial=card.uuid[4:], compute_capability="9.0", problem=problem)
    at = CheckTime(now, slot.node.boot_id)
    health = for_gpu(slot.health, card.uuid, at.epoch)
    if card.symptom or health.faults or health.warnings or slot.has_network_fault:
        values = {} if problem else _readings(card.symptom)
        network = {FaultKind.RDMA_PORT_DOWN: _PORT_DOWN if slot.has_network_fault else None}
        health = rules.after_check(health, gpu, values, {}, _CONFIG, at, further_findings=network)
        annotations = api.objects["physicalgpus"][slot.name]["metadata"]["annotations"]
        ended = rules.ended_by_reset(
            health, annotations.get(RESET_FAULTS_ANNOTATION, "").split(","), gpu, values
        )
        health = replace(health, faults=tuple(fault for fault in health.faults if fault not in ended))
    slot.health = health
    state = NodeState(
        _CONFIG, name=slot.node.name, faults={slot.address: health.faults}, card_faults=card_faults
    )
    return gpu, state.faults_of(gpu)


def publish(slot, api, gpu, faults, now, *, is_held):
    warnings = slot.health.warnings
    facts = gpu, faults, warnings, is_held, bool(slot.pod), slot.node.boot_id
    if facts == slot.published:
        return
    slot.published = facts
    stored = api.objects["physicalgpus"].get(slot.name)
    earlier = {(c["type"], c["reason"]): c for c in stored["status"]["conditions"]} if stored else {}
    conditions = [
        earlier.get((name, reason))
        or {"type": name, "status": value, "reason": reason, "lastTransitionTime": timestamp(now)}
        for name, (value, reason) in _conditions(gpu, faults, is_held=is_held, in_use=bool(slot.pod)).items()
    ]
    status = physicalgpu_status.to_status(gpu, "CUDA") | {
        "conditions": conditions,
        "faults": list(map(_entry, faults)),
        "warnings": list(map(_entry, warnings)),
        "nodeInfo": {"bootID": slot.node.boot_id, "gpuCount": len(slot.node.slots)},
    }
    metadata = (
        stored["metadata"] if stored else {"name": slot.name, "annotations": {NODE_KEY: slot.node.name}}
    )
    api.put("physicalgpus", {"metadata": metadata, "status": status})


def _readings(symptom):
    xid = symptom and symptom.xid
    return {
        Measure.RECOVERY_WANTED: int(bool(xid)),
        Measure.RESET_WANTED: int(bool(xid)),
        Measure.ECC_UNCORRECTED: int(xid == DOUBLE_BIT_ERROR),
        Measure.REMAP_FAILED: int(xid == REMAP_FAILURE),
        Measure.CORE_TEMPERATURE: 105 if symptom and symptom.truth is Truth.COOLING else 60,
    }


def _conditions(gpu, faults, *, is_held, in_use):
    is_released = gpu.problem == RELEASED
    if gpu.problem == _LOST:
        healthy = "False", "Lost"
    elif faults:
        healthy = "False", faults[0].kind.value
    else:
        healthy = ("Unknown", "DriverNotReady") if is_released else ("True", "Answering")
    return {
        "Present": ("True", "OnBus"),
        "Selected": ("True", "Selected"),
        "DriverReady": ("False", "Released") if is_released else ("True", "Bound"),
        "HardwareHealthy": healthy,
        "InUse": ("True", "Held") if in_use else ("False", "Free"),
        "Cordoned": ("True", "Cordoned") if is_held else ("False", "NoCordon"),
    }


def _entry(fault):
    return {
        "id": fault.id,
        "kind": fault.kind.value,
        "xid": fault.xid,
        "since": timestamp(fault.since),
        "action": fault.action.value,
        "message": fault.message,
        "origin": fault.origin,
    }
