"""A node's validation as data: which GPUs its pod asks for, and what its ending says."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpuyard.api.attributes import STANDARD_DOMAIN
from gpuyard.api.gpu import Gpu, pci_address
from gpuyard.api.lifecycle.names import digest
from gpuyard.api.lifecycle.stages import DRIVER, INJECTION, MAX_MESSAGE, Result, Stage
from gpuyard.api.modes import MigStrategy, Mode, labelled_mode
from gpuyard.api.partitions.planner import Step
from gpuyard.api.physical.names import ConditionType
from gpuyard.controller.inventory.slots import Slot
from gpuyard.controller.lifecycle import fitness, pods
from gpuyard.controller.lifecycle.work import View
from gpuyard.kube.client import Json
from gpuyard.kube.conditions import conditions, is_true
from gpuyard.kube.pods import only_on
from gpuyard.vendors.registry import dialects

_MAX_REQUESTS = 32


def hardware(view: View, node: str) -> str:
    """Changes when a node should be validated again. That a card has a fault is no reason."""
    slots = sorted((slot for slot in view.slots.get(node, ()) if slot.gpu), key=lambda slot: slot.name)
    cards = [(slot.gpu.address, slot.gpu.uuid, slot.gpu.driver_version) for slot in slots if slot.gpu]
    return digest(
        view.nodes[node].boot, cards, [s.name for s in slots if fitness.is_expected(s) and fitness.flaw(s)]
    )


def driver_stages(view: View, node: str) -> Iterator[Stage]:
    """From what the agent sees."""
    for vendor in dialects():
        if not (cards := view.cards(node, vendor)):
            continue
        expected = list(filter(fitness.is_expected, cards))
        if flaws := [f"{s.gpu.address}: {why}" for s in expected if s.gpu and (why := fitness.flaw(s))]:
            yield Stage(vendor, DRIVER, Result.FAILED, "; ".join(flaws)[:MAX_MESSAGE])
        elif expected and (gpu := expected[0].gpu):
            yield Stage(
                vendor,
                DRIVER,
                Result.PASSED,
                f"{gpu.driver_version} serves {len(expected)} of {len(cards)} GPUs",
            )
        else:
            yield Stage(
                vendor, DRIVER, Result.SKIPPED, "each GPU is out of service, passed through or not ours"
            )


def free(view: View, node: str, stages: Sequence[Stage]) -> list[Gpu]:
    """A test must neither disturb a GPU's work, nor fail for it."""
    slots = [s for own in stages if own.result is Result.PASSED for s in view.cards(node, own.vendor)]
    idle = [
        s.gpu
        for s in slots
        if s.gpu and s.name not in view.busy and fitness.is_expected(s) and _is_at_rest(s)
    ]
    return [gpu for gpu in idle if not gpu.passthrough and _request(view, node, gpu)][:_MAX_REQUESTS]


def claim(view: View, node: str, gpus: Sequence[Gpu]) -> Json | None:
    """Its spec, in dra mode."""
    if _mode(view, node) is not Mode.DRA:
        return None
    requests = [
        {"name": f"gpu-{number}", "exactly": _request(view, node, gpu)} for number, gpu in enumerate(gpus)
    ]
    return {"devices": {"requests": requests}}


def pod(view: View, node: str, name: str, gpus: Sequence[Gpu]) -> Json:
    """Its spec. It gets its GPUs as any other pod does."""
    settings, linked = view.spec.validation, dict[str, list[str]]()
    for gpu in gpus:
        if gpu.link_group and not gpu.partitions and not gpu.sharing:
            linked.setdefault(gpu.link_group, []).append(gpu.address)
    flags = [f"--expect={vendor}={count}" for vendor, count in Counter(gpu.vendor for gpu in gpus).items()]
    flags += [f"--linked={','.join(group)}" for group in linked.values()]
    container = pods.ours(view, "validate", "validate", "--report=/dev/termination-log", *flags)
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
    return pods.base(view) | {
        "containers": [container],
        "resourceClaims": [{"name": "gpus", "resourceClaimName": name}] * by_claim,
        "affinity": only_on(node),
        "priorityClassName": "",  # It must preempt nobody.
        "terminationGracePeriodSeconds": 1,
    }


def completed(drivers: Sequence[Stage], found: Sequence[Stage], reason: str) -> list[Stage]:
    """Every stage of each vendor. Those that have not run are skipped for `reason`."""
    known = {(stage.vendor, stage.name): stage for stage in (*found, *drivers)}
    return [
        known.get((own.vendor, name)) or Stage(own.vendor, name, Result.SKIPPED, why[:MAX_MESSAGE])
        for own in drivers
        for why in [reason if own.result is Result.PASSED else f"{DRIVER} {own.result}"]
        for name in (DRIVER, INJECTION, *dialects()[own.vendor].stack.stages)
    ]


def _mode(view: View, node: str) -> Mode:
    return labelled_mode(view.nodes[node].labels) or view.spec.resource_registration


def _is_at_rest(slot: Slot) -> bool:
    refused = conditions(slot.item).get(ConditionType.CONFIGURED, {}).get("reason") == Step.IMPOSSIBLE
    return refused or is_true(slot.item, ConditionType.CONFIGURED)


def _request(view: View, node: str, gpu: Gpu) -> Json | None:
    """For one device of the card: in dra mode a request, and else its `resource`."""
    dialect, parts = dialects()[gpu.vendor], gpu.partitioning
    address, stack = parts.functions[0] if parts and parts.functions else gpu.address, dialect.stack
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
        own for own in stack.resources if len(stack.resources) == 1 or own.endswith(f"/{gpu.pci.driver}")
    ]
    if divided and view.spec.nvidia.mig_strategy is not MigStrategy.SINGLE:
        names = [f"{stack.partition_resources}{gpu.partitions[0].name.replace('+', '.')}"]
    return {"resource": names[0]} if names else None
