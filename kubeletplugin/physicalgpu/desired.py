"""Builds the agent's part of each PhysicalGPU from the node's state. The controller writes the rest."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass

from gpuyard.api.gpuclass.names import MPS, SHARING_LABEL, TIME_SLICING
from gpuyard.api.health import MAX_EVIDENCE
from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.names import DOMAIN, INTEGRATED
from gpuyard.api.physicalgpu.names import NODE_KEY, PORT_ANNOTATION, ConditionType, object_name
from gpuyard.api.timestamps import timestamp
from gpuyard.domain import physicalgpu_status
from gpuyard.domain.gpu import Gpu, MachineInfo
from gpuyard.domain.health import HealthFault
from gpuyard.domain.labels import encode, label_value
from gpuyard.domain.partitions.layouts import DesiredLayout
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.domain.partitions.planner import PartitionPlan
from gpuyard.kube.conditions import make_condition
from gpuyard.kube.objects import GenericObject
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import externally_allocated_gpus
from gpuyard.kubeletplugin.discovery import identity_cache
from gpuyard.kubeletplugin.physicalgpu.conditions import gpu_conditions
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile

_MAX_MESSAGE_LENGTH = 1024
_VENDOR_LABEL = f"{DOMAIN}/vendor"
_MODEL_LABEL = f"{DOMAIN}/device"
# An object that has one of these when it should not is out of date.
_REMOVABLE_LABELS = (NODE_KEY, _VENDOR_LABEL, _MODEL_LABEL, SHARING_LABEL + TIME_SLICING)
_AGENT_CONDITIONS = set(ConditionType) - {ConditionType.MANAGED}

AGENT_LABELS = frozenset((*_REMOVABLE_LABELS, INTEGRATED, SHARING_LABEL + MPS, *MANAGED_BY))
"""Every label that the agent may write on a PhysicalGPU."""


@dataclass(frozen=True)
class DesiredPhysicalGpu:
    metadata: Json
    status: Json


def desired_physical_gpus(
    node_name: str,
    machine: MachineInfo,
    state: NodeState,
    profiles: Mapping[str, VendorProfile],
    existing: Mapping[str, GenericObject],
) -> dict[str, DesiredPhysicalGpu]:
    """Return the objects by name. A GPU that does not respond keeps what its object last said of it."""
    layouts: dict[str, DesiredLayout] = {}
    plans: dict[str, PartitionPlan] = {}
    for profile in profiles.values():
        layouts.update(variants.desired_layouts(state, profile))
        plans.update(variants.partition_plans(state, profile))

    gpus = {}
    for scanned in state.whole_gpus:
        name = object_name(node_name, scanned.address)
        last_known = physicalgpu_status.from_status(existing.get(name, {}).get("status", {}))
        gpu = identity_cache.with_last_known(scanned, last_known)
        gpu = identity_cache.without_outdated(gpu, state.whole_gpus)
        gpus[name] = variants.as_reported(state, profiles[gpu.vendor], gpu, layouts.get(gpu.address))
    statuses = {
        name: physicalgpu_status.to_status(gpu, profiles[gpu.vendor].compute_api)
        for name, gpu in gpus.items()
    }
    revision = _revision(statuses, [gpu.on_bus for gpu in gpus.values()])
    node_info = _node_info(node_name, machine, state, len(gpus), revision)

    in_use = addresses_in_use(state, profiles)
    desired = {}
    for name, gpu in gpus.items():
        profile = profiles[gpu.vendor]
        status = statuses[name]
        _add_partition_state(status, state, profile, gpu, layouts.get(gpu.address))
        status["nodeInfo"] = node_info
        conditions = gpu_conditions(state, gpu, plans.get(gpu.address), in_use=gpu.address in in_use)
        status["conditions"] = [
            make_condition(
                existing.get(name, {}), type_, value.status, value.reason, value.message[:_MAX_MESSAGE_LENGTH]
            )
            for type_, value in conditions.items()
        ]
        faults = state.faults_of(gpu)
        if faults:
            status["faults"] = list(map(_fault_status, faults))
        warnings = state.warnings_of(gpu)
        if warnings:
            status["warnings"] = list(map(_fault_status, warnings))
        desired[name] = DesiredPhysicalGpu(_metadata(node_name, profile, gpu, state.host_port), status)
    return desired


def has_metadata(item: GenericObject, desired: DesiredPhysicalGpu) -> bool:
    """Return whether the object has the agent's labels and annotations. Those of others do not count."""
    comparisons = (
        (item["metadata"].get("labels", {}), desired.metadata["labels"], _REMOVABLE_LABELS),
        (item["metadata"].get("annotations", {}), desired.metadata["annotations"], (PORT_ANNOTATION,)),
    )
    return all(
        actual.get(key) == wanted.get(key)
        for actual, wanted, removable in comparisons
        for key in (*removable, *wanted)
    )


def has_status(item: GenericObject, desired: DesiredPhysicalGpu) -> bool:
    return _agent_fields(item.get("status", {})) == _agent_fields(desired.status)


def addresses_in_use(state: NodeState, profiles: Mapping[str, VendorProfile]) -> set[str]:
    """Return the PCI addresses of the whole GPUs of which a pod has any part."""
    claimed = {(claim.driver, gpu_name_of(name)) for claim in state.claims for name in claim.occupied}
    in_use = []
    for vendor, profile in profiles.items():
        in_use += [
            gpu for gpu in state.gpus.get(vendor, ()) if (profile.driver, profile.device_name(gpu)) in claimed
        ]
        in_use += [gpu for gpu, _ in externally_allocated_gpus(state, profile)]
    return {gpu.parent or gpu.address for gpu in in_use}


def _agent_fields(status: Json) -> Json:
    """Blank out the fields of a status that the controller writes, so that two can be compared."""
    binding = {
        key: value for key, value in status.get("driverBinding", {}).items() if key != "managementState"
    }
    conditions = {
        condition["type"]: condition
        for condition in status.get("conditions", ())
        if condition["type"] in _AGENT_CONDITIONS
    }
    return status | {"phase": None, "message": None, "driverBinding": binding, "conditions": conditions}


def _node_info(node_name: str, machine: MachineInfo, state: NodeState, gpu_count: int, revision: str) -> Json:
    notices = [
        {"reason": reason, "message": message[:_MAX_MESSAGE_LENGTH]}
        for reason, message in sorted(state.capability_warnings.items())
    ]
    return physicalgpu_status.without_unknowns(
        {
            "nodeName": node_name,
            "bareMetal": machine.bare_metal,
            "machine": machine.product_name,
            "os": machine.os,
            "kernel": machine.kernel,
            "bootID": state.boot_id,
            "notices": notices,
            "gpuCount": gpu_count,
            "revision": revision,
        }
    )


def _add_partition_state(
    status: Json, state: NodeState, profile: VendorProfile, gpu: Gpu, layout: DesiredLayout | None
) -> None:
    """Add which partitions are in use, and which layout the GPU follows."""
    partition_state = status.get("currentState", {}).get("partition", {})
    in_use = variants.parts_in_use(state, profile, gpu)
    for instance, partition in zip(partition_state.get("instances", ()), gpu.partitions, strict=False):
        instance["inUse"] = in_use.whole or partition.key in in_use.placements
    if not layout:
        return
    # A GPU that is bound to VFIO does not respond, so only a layout that leaves it whole is known to hold.
    is_whole_on_vfio = gpu.pci.on_vfio and not (layout.technology or layout.sharing)
    if gpu.responsive or is_whole_on_vfio:
        source = {
            "layout": layout.source[: physicalgpu_status.MAX_TEXT],
            "layoutGeneration": layout.generation,
        }
        status.setdefault("currentState", {})["partition"] = partition_state | source


def _fault_status(fault: HealthFault) -> Json:
    status = physicalgpu_status.without_unknowns(
        {
            "id": fault.id,
            "kind": fault.kind.value,
            "xid": fault.xid,
            "device": fault.device,
            "since": timestamp(fault.since),
            "action": fault.action.value,
        }
    )
    # These may be longer than the texts that `without_unknowns` allows.
    texts = {"evidence": fault.evidence[:MAX_EVIDENCE], "origin": fault.origin}
    status["message"] = fault.message[:_MAX_MESSAGE_LENGTH]
    return status | {key: text for key, text in texts.items() if text}


def _revision(*content: object) -> str:
    """All of a node's objects get one revision, so a reader can tell when it has seen a whole update."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def _metadata(node_name: str, profile: VendorProfile, gpu: Gpu, host_port: int | None) -> Json:
    labels = {
        NODE_KEY: node_name if label_value(node_name) == node_name else None,
        _VENDOR_LABEL: gpu.vendor,
        _MODEL_LABEL: gpu.product_name and "-".join(gpu.product_name.lower().split()),
        INTEGRATED: "true" if gpu.integrated else None,
        SHARING_LABEL + TIME_SLICING: "true" if gpu.sharing else None,
        SHARING_LABEL + MPS: "true" if profile.upstream.mps_configs else None,
    }
    annotations = {NODE_KEY: node_name}
    if host_port:
        annotations[PORT_ANNOTATION] = str(host_port)
    return {"labels": encode(labels) | MANAGED_BY, "annotations": annotations}
