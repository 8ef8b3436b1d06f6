"""A node's validation as data: which GPUs its pod asks for, and what its ending says."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpuyard.api.json_types import Json
from gpuyard.api.modes import MigStrategy, Mode, labelled_mode
from gpuyard.api.names import STANDARD_DOMAIN
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.maintenance import gpu_readiness, job_pod
from gpuyard.controller.maintenance.rollout import FleetSnapshot
from gpuyard.domain.digest import digest
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.planner import LayoutPhase
from gpuyard.domain.pci import pci_address
from gpuyard.domain.validation_stages import (
    DRIVER_STAGE,
    INJECTION_STAGE,
    MAX_MESSAGE,
    StageResult,
    ValidationStage,
)
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.pods import affinity_for_node
from gpuyard.vendors.registry import vendor_profiles

_MAX_REQUESTS = 32


def hardware(view: FleetSnapshot, node: str) -> str:
    """Changes when a node should be validated again. That a card has a fault is no reason."""
    slots = sorted((slot for slot in view.gpus_by_node.get(node, ()) if slot.gpu), key=lambda slot: slot.name)
    cards = [(slot.gpu.address, slot.gpu.uuid, slot.gpu.driver_version) for slot in slots if slot.gpu]
    return digest(
        view.nodes[node].boot_id,
        cards,
        [s.name for s in slots if gpu_readiness.is_expected_to_work(s) and gpu_readiness.unready_reason(s)],
    )


def driver_stages(view: FleetSnapshot, node: str) -> Iterator[ValidationStage]:
    """From what the agent sees."""
    for vendor in vendor_profiles():
        if not (cards := view.vendor_gpus(node, vendor)):
            continue
        expected = list(filter(gpu_readiness.is_expected_to_work, cards))
        if flaws := [
            f"{s.gpu.address}: {why}" for s in expected if s.gpu and (why := gpu_readiness.unready_reason(s))
        ]:
            yield ValidationStage(vendor, DRIVER_STAGE, StageResult.FAILED, "; ".join(flaws)[:MAX_MESSAGE])
        elif expected and (gpu := expected[0].gpu):
            yield ValidationStage(
                vendor,
                DRIVER_STAGE,
                StageResult.PASSED,
                f"{gpu.driver_version} serves {len(expected)} of {len(cards)} GPUs",
            )
        else:
            yield ValidationStage(
                vendor,
                DRIVER_STAGE,
                StageResult.SKIPPED,
                "each GPU is out of service, passed through or not ours",
            )


def free(view: FleetSnapshot, node: str, stages: Sequence[ValidationStage]) -> list[Gpu]:
    """A test must neither disturb a GPU's work, nor fail for it."""
    slots = [
        s for own in stages if own.result is StageResult.PASSED for s in view.vendor_gpus(node, own.vendor)
    ]
    idle = [
        s.gpu
        for s in slots
        if s.gpu
        and s.name not in view.gpus_in_use
        and gpu_readiness.is_expected_to_work(s)
        and _is_at_rest(s)
    ]
    return [gpu for gpu in idle if not gpu.passthrough and _request(view, node, gpu)][:_MAX_REQUESTS]


def claim(view: FleetSnapshot, node: str, gpus: Sequence[Gpu]) -> Json | None:
    """Its spec, in dra mode."""
    if _mode(view, node) is not Mode.DRA:
        return None
    requests = [
        {"name": f"gpu-{number}", "exactly": _request(view, node, gpu)} for number, gpu in enumerate(gpus)
    ]
    return {"devices": {"requests": requests}}


def pod(view: FleetSnapshot, node: str, name: str, gpus: Sequence[Gpu]) -> Json:
    """Its spec. It gets its GPUs as any other pod does."""
    settings, linked = view.spec.validation, dict[str, list[str]]()
    for gpu in gpus:
        if gpu.link_group and not gpu.partitions and not gpu.sharing:
            linked.setdefault(gpu.link_group, []).append(gpu.address)
    flags = [f"--expect={vendor}={count}" for vendor, count in Counter(gpu.vendor for gpu in gpus).items()]
    flags += [f"--linked={','.join(group)}" for group in linked.values()]
    container = job_pod.ours(view, "validate", "validate", "--report=/dev/termination-log", *flags)
    container["image"] = settings.image or container["image"]
    by_claim = _mode(view, node) is Mode.DRA
    limits = Counter([] if by_claim else [str((_request(view, node, gpu) or {})["resource"]) for gpu in gpus])
    if settings.rdma_resource and settings.rdma_resource in view.nodes[node].resources:
        limits[settings.rdma_resource] = 1
        # Memory that a NIC maps counts as locked.
        container["securityContext"] = {
            "runAsUser": 0,
            "capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK"]},
        }
    container["resources"] = {"limits": dict(limits), "claims": [{"name": "gpus"}] * by_claim}
    return job_pod.base(view) | {
        "containers": [container],
        "resourceClaims": [{"name": "gpus", "resourceClaimName": name}] * by_claim,
        "affinity": affinity_for_node(node),
        "priorityClassName": "",  # It must preempt nobody.
        "terminationGracePeriodSeconds": 1,
    }


def completed(
    drivers: Sequence[ValidationStage], found: Sequence[ValidationStage], reason: str
) -> list[ValidationStage]:
    """Every stage of each vendor. Those that have not run are skipped for `reason`."""
    known = {(stage.vendor, stage.name): stage for stage in (*found, *drivers)}
    return [
        known.get((own.vendor, name))
        or ValidationStage(own.vendor, name, StageResult.SKIPPED, why[:MAX_MESSAGE])
        for own in drivers
        for why in [reason if own.result is StageResult.PASSED else f"{DRIVER_STAGE} {own.result}"]
        for name in (DRIVER_STAGE, INJECTION_STAGE, *vendor_profiles()[own.vendor].upstream.validation_stages)
    ]


def _mode(view: FleetSnapshot, node: str) -> Mode:
    return labelled_mode(view.nodes[node].labels) or view.spec.resource_registration


def _is_at_rest(slot: PhysicalGpuView) -> bool:
    refused = (
        conditions_by_type(slot.item).get(ConditionType.CONFIGURED, {}).get("reason")
        == LayoutPhase.IMPOSSIBLE
    )
    return refused or is_condition_true(slot.item, ConditionType.CONFIGURED)


def _request(view: FleetSnapshot, node: str, gpu: Gpu) -> Json | None:
    """For one device of the card: in dra mode a request, and else its `resource`."""
    dialect, parts = vendor_profiles()[gpu.vendor], gpu.partitioning
    address, stack = parts.functions[0] if parts and parts.functions else gpu.address, dialect.upstream
    divided = bool(parts and parts.enabled and stack.partition_class)
    if (divided and not any(partition.uuid for partition in gpu.partitions)) or pci_address(
        address
    ) != address:
        return None
    if _mode(view, node) is Mode.DRA:
        selector = {"cel": {"expression": f"device.attributes['{STANDARD_DOMAIN}'].pciBusID == '{address}'"}}
        name = stack.partition_class[0] if divided and stack.partition_class else dialect.driver
        return {"deviceClassName": name, "selectors": [selector]}
    names = [
        own
        for own in stack.gpu_resources
        if len(stack.gpu_resources) == 1 or own.endswith(f"/{gpu.pci.driver}")
    ]
    if divided and view.spec.nvidia.mig_strategy is not MigStrategy.SINGLE:
        names = [f"{stack.partition_resource_prefix}{gpu.partitions[0].name.replace('+', '.')}"]
    return {"resource": names[0]} if names else None
