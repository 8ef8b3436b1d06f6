"""The agent's part of each PhysicalGPU, as data."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gpuyard.api.gpuclass.names import MPS, SHARING_LABEL, TIME_SLICING
from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.modes import Mode
from gpuyard.api.names import DOMAIN, INTEGRATED
from gpuyard.api.physicalgpu.names import EXCLUDE_LABEL, NODE_KEY, PORT_ANNOTATION, ConditionType, object_name
from gpuyard.domain import physicalgpu_status
from gpuyard.domain.gpu import Gpu, MachineInfo, UnavailableReason
from gpuyard.domain.health import HealthFault
from gpuyard.domain.labels import encode, label_value
from gpuyard.domain.partitions.layouts import DesiredLayout
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.domain.partitions.planner import FAILING, MODE_CHANGE_PENDING, LayoutPhase, PartitionPlan
from gpuyard.kube.client import timestamp
from gpuyard.kube.conditions import make_condition
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import externally_allocated_gpus
from gpuyard.kubeletplugin.discovery import identity_cache
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile

_MAX_MESSAGE = 1024
_DRIVER_TROUBLES = (
    *(UnavailableReason.NO_DRIVER, UnavailableReason.DRIVER_UNUSABLE, UnavailableReason.DRIVER_HUNG),
    *(UnavailableReason.RELEASED, UnavailableReason.FABRIC_NOT_READY),
)
_KEYS = {
    "labels": [f"{DOMAIN}/{name}" for name in ("node", "vendor", "device", f"sharing.{TIME_SLICING}")],
    "annotations": [PORT_ANNOTATION],
}


@dataclass(frozen=True)
class DesiredPhysicalGpu:
    metadata: Json
    status: Json


def desired_physical_gpus(
    node: str,
    machine: MachineInfo,
    state: NodeState,
    dialects: Mapping[str, VendorProfile],
    stored: Mapping[str, Json],
) -> dict[str, DesiredPhysicalGpu]:
    """By name. A card that does not answer keeps what its object last said of it."""
    gpus = {}
    for gpu in state.whole_gpus:
        name = object_name(node, gpu.address)
        gpus[name] = identity_cache.with_last_known(
            gpu, physicalgpu_status.from_status(stored.get(name, {}).get("status", {}))
        )
    gpus = {name: identity_cache.without_outdated(gpu, state.whole_gpus) for name, gpu in gpus.items()}
    shapes = {
        at: own
        for dialect in dialects.values()
        for at, own in variants.desired_layouts(state, dialect).items()
    }
    gpus = {name: _declared(gpu, shapes.get(gpu.address)) for name, gpu in gpus.items()}
    statuses = {
        name: physicalgpu_status.to_status(gpu, dialects[gpu.vendor].compute_api)
        for name, gpu in gpus.items()
    }
    info = {
        "nodeName": node,
        "bareMetal": machine.bare_metal,
        "machine": machine.product_name,
        "os": machine.os,
        "kernel": machine.kernel,
        "notices": [
            {"reason": key, "message": text[:_MAX_MESSAGE]}
            for key, text in sorted(state.capability_warnings.items())
        ],
        "gpuCount": len(gpus),
        "revision": _revision(statuses, [gpu.on_bus for gpu in gpus.values()]),
    }
    used, parts = addresses_in_use(state, dialects), {}
    plans = {
        at: plan
        for dialect in dialects.values()
        for at, plan in variants.partition_plans(state, dialect).items()
    }
    for name, gpu in gpus.items():
        _add_layout(statuses[name], state, dialects[gpu.vendor], gpu, shapes.get(gpu.address))
        verdicts = _verdicts(state, gpu, plans.get(gpu.address), used=gpu.address in used)
        conditions = [make_condition(stored.get(name, {}), *verdict) for verdict in verdicts]
        status = statuses[name] | {
            "nodeInfo": physicalgpu_status.without_unknowns(info),
            "conditions": conditions,
        }
        if faults := state.faults_of(gpu):
            status["faults"] = list(map(_fault, faults))
        parts[name] = DesiredPhysicalGpu(_metadata(node, dialects[gpu.vendor], gpu, state.host_port), status)
    return parts


def has_metadata(item: Json, part: DesiredPhysicalGpu) -> bool:
    return all(
        item["metadata"].get(field, {}).get(key) == part.metadata[field].get(key)
        for field, keys in _KEYS.items()
        for key in (*keys, *part.metadata[field])
    )


def has_status(item: Json, part: DesiredPhysicalGpu) -> bool:
    return _ours(item.get("status", {})) == _ours(part.status)


def addresses_in_use(state: NodeState, dialects: Mapping[str, VendorProfile]) -> set[str]:
    """The addresses of the GPUs that a pod has."""
    claimed = {(hold.driver, gpu_name_of(name)) for hold in state.claims for name in hold.occupied}
    gpus = [gpu for own in state.gpus.values() for gpu in own]
    held = [gpu for gpu in gpus if ((d := dialects[gpu.vendor]).driver, d.device_name(gpu)) in claimed]
    held += [gpu for dialect in dialects.values() for gpu, _ in externally_allocated_gpus(state, dialect)]
    return {gpu.parent or gpu.address for gpu in held}


def _ours(status: Json) -> Json:
    binding = {
        key: value for key, value in status.get("driverBinding", {}).items() if key != "managementState"
    }
    conditions = {c["type"]: c for c in status.get("conditions", ()) if c["type"] in _OWN_CONDITIONS}
    return status | {"phase": None, "message": None, "driverBinding": binding, "conditions": conditions}


_OWN_CONDITIONS = set(ConditionType) - {ConditionType.MANAGED}


def _declared(gpu: Gpu, shape: DesiredLayout | None) -> Gpu:
    return (
        replace(gpu, sharing=shape.sharing, passthrough=shape.passthrough)
        if shape and not shape.error
        else gpu
    )


def _add_layout(
    status: Json, state: NodeState, dialect: VendorProfile, gpu: Gpu, shape: DesiredLayout | None
) -> None:
    partition, busy = (
        status.get("currentState", {}).get("partition", {}),
        variants.parts_in_use(state, dialect, gpu),
    )
    for instance, own in zip(partition.get("instances", ()), gpu.partitions, strict=False):
        instance["inUse"] = busy.whole or own.key in busy.placements
    if shape and (gpu.responsive or (gpu.pci.on_vfio and not (shape.technology or shape.sharing))):
        source = {"layout": shape.source[: physicalgpu_status.MAX_TEXT], "layoutGeneration": shape.generation}
        status.setdefault("currentState", {})["partition"] = partition | source


def _fault(fault: HealthFault) -> Json:
    words = {"kind": fault.kind.value, "xid": fault.xid, "message": fault.message[:_MAX_MESSAGE]}
    return physicalgpu_status.without_unknowns(
        {"id": fault.id, **words, "device": fault.device, "since": timestamp(fault.since)}
    )


def _revision(*content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def _metadata(node: str, dialect: VendorProfile, gpu: Gpu, port: int | None) -> Json:
    labels = {
        NODE_KEY: node if label_value(node) == node else None,
        f"{DOMAIN}/vendor": gpu.vendor,
        f"{DOMAIN}/device": gpu.product_name and "-".join(gpu.product_name.lower().split()),
        INTEGRATED: "true" if gpu.integrated else None,
        SHARING_LABEL + TIME_SLICING: "true" if gpu.sharing else None,
        SHARING_LABEL + MPS: "true" if dialect.upstream.mps_configs else None,
    }
    annotations = {NODE_KEY: node} | ({PORT_ANNOTATION: str(port)} if port else {})
    return {"labels": encode(labels) | MANAGED_BY, "annotations": annotations}


def _verdicts(
    state: NodeState, gpu: Gpu, plan: PartitionPlan | None, *, used: bool
) -> Iterator[tuple[str, str, str, str]]:
    """Type, status, reason and message."""
    kind, why = (gpu.problem.kind, gpu.problem.message[:_MAX_MESSAGE]) if gpu.problem else (None, "")
    yield ConditionType.PRESENT, *(("True", "OnBus", "") if gpu.on_bus else ("False", "NotOnBus", why))
    unready = kind in _DRIVER_TROUBLES
    if unready:
        yield ConditionType.DRIVER_READY, "False", str(kind), why
    else:
        yield (
            ConditionType.DRIVER_READY,
            *(("True", "Bound", "") if gpu.on_bus else ("Unknown", "NotOnBus", "")),
        )
    if (faults := state.faults_of(gpu)) or kind in (UnavailableReason.LOST, UnavailableReason.HUNG):
        reason = kind if kind in (UnavailableReason.LOST, UnavailableReason.HUNG) else faults[0].kind
        yield (
            ConditionType.HEALTHY,
            "False",
            str(reason),
            "; ".join(state.health_problems(gpu).values())[:_MAX_MESSAGE],
        )
    else:
        yield (
            ConditionType.HEALTHY,
            *(("Unknown", "DriverNotReady", "") if unready else ("True", "Answering", "")),
        )
    if (
        plan
        and plan.phase is LayoutPhase.PARTITIONING
        and (refusal := state.partition_failures.get(gpu.address))
    ):
        yield ConditionType.CONFIGURED, "False", FAILING, refusal[:_MAX_MESSAGE]
    elif plan and plan.phase is LayoutPhase.RESETTING and (failure := state.reset_failures.get(gpu.address)):
        message = f"reboot needed, unless a later reset works: the reset to change its mode failed: {failure}"
        yield ConditionType.CONFIGURED, "False", MODE_CHANGE_PENDING, message[:_MAX_MESSAGE]
    elif plan and plan.phase is not LayoutPhase.SETTLED:
        yield ConditionType.CONFIGURED, "False", plan.phase.value, plan.message[:_MAX_MESSAGE]
    elif gpu.partitioning and gpu.partitioning.changing:
        waiting = (
            f"reboot needed: a change of {gpu.partitioning.technology} mode waits for the GPU to be reset"
        )
        yield ConditionType.CONFIGURED, "False", MODE_CHANGE_PENDING, waiting
    else:
        yield ConditionType.CONFIGURED, "True", "Settled", ""
    if state.mode is Mode.NONE:
        yield ConditionType.SELECTED, "False", "ObservedOnly", "the node's mode is none"
    elif not state.config.allows(gpu):
        yield ConditionType.SELECTED, "False", "FilteredOut", "its PCI device ID is not allowed"
    elif not state.allows(gpu):
        yield ConditionType.SELECTED, "False", "OptedOut", f"it has the label {EXCLUDE_LABEL}=true"
    else:
        yield ConditionType.SELECTED, "True", "Selected", ""
    yield ConditionType.IN_USE, *(("True", "Held", "") if used else ("False", "Free", ""))
    yield ConditionType.CORDONED, *_cordoned(state, gpu)


def _cordoned(state: NodeState, gpu: Gpu) -> tuple[str, str, str]:
    if not (cordons := state.cordons_on(gpu)):
        return "False", "NoCordon", ""
    if state.mode is Mode.NONE:
        return "False", "ObservedOnly", "the node's mode is none, so another stack hands it out"
    offers = state.published.get(gpu.vendor)
    if state.mode is Mode.DRA and (
        offers is None or any(o.gpu_address == gpu.address and not o.tainted for o in offers)
    ):
        return "False", "StillOnOffer", "the node's slice has not been changed yet"
    return "True", "Cordoned", "; ".join(f"{c.name}: {c.reason}" for c in cordons)[:_MAX_MESSAGE]
