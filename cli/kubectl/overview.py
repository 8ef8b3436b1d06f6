"""`kubectl gpu status`: the fleet in one line, and then only the exceptions."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence

from gpuyard.allocator.device import TAINTED, Device
from gpuyard.allocator.taint_rules import FORBIDDEN
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ManagementState, Phase
from gpuyard.cli.kubectl.shared import cluster, validations
from gpuyard.cli.kubectl.shared.cluster import Card
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, RedText, Table, counted, some
from gpuyard.domain.validation_stages import ValidationStage
from gpuyard.kube import taint_rules
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import CLUSTER_POLICY

_READY, _CORDONED, _UNREACHABLE = "ready", "cordoned", "unreachable"
_UNVALIDATED = "unvalidated"
_USUAL = (_READY, "passthrough", "excluded")
_BAD = ("failed", "lost", _UNREACHABLE, _UNVALIDATED)
_COLUMNS: dict[str, Cell] = {
    "NODE": "node",
    "SLOT": "slot",
    "SERIAL": "serial",
    "+UUID": "uuid",
    "+MODEL": "model",
    "STATE": lambda own: RedText(own["state"]) if own["state"] in _BAD else own["state"],
    "WHY": "why",
}


async def status(client: Client, selector: str | None) -> CommandResult:
    every, nodes, policies, rules, failures = await asyncio.gather(
        cluster.cards(client),
        cluster.node_states(client, selector),
        cluster.list_required(client, CLUSTER_POLICY),
        taint_rules.list_taint_rules(client),
        validations.failures(client, selector),
    )
    cards = [card for card in every if card.node in nodes]
    states = [state_of(card) if "Ready" in nodes[card.node] else _UNREACHABLE for card in cards]
    tainted, caveats = await _tainted_by_rules(client, cards, rules)
    states = [
        TAINTED if state in (_READY, "passthrough") and card.name in tainted else state
        for card, state in zip(cards, states, strict=True)
    ]
    states = [
        _UNVALIDATED if state == _READY and _has_failed(card, failures.get(card.node, ())) else state
        for card, state in zip(cards, states, strict=True)
    ]
    counts, in_use = Counter(states), sum(card.in_use for card in cards)
    gpu_nodes = Counter(card.node for card in cards)
    odd = [
        (card, state)
        for card, state in zip(cards, states, strict=True)
        if state not in (*_USUAL, _UNREACHABLE, _UNVALIDATED)
    ]
    reasons = await _cordon_reasons(client, [card for card, state in odd if state == _CORDONED])
    reasons |= {card.name: tainted[card.name] for card, state in odd if state == TAINTED}
    exceptions = [_exception(card, state, reasons.get(card.name)) for card, state in odd]
    exceptions += [own for node, count in gpu_nodes.items() for own in _about_node(node, nodes[node], count)]
    exceptions += [
        {"node": node, "state": _UNVALIDATED, "why": f"its last validation: {stages[0]}"}
        for node, stages in failures.items()
        if node in gpu_nodes
    ]
    exceptions.sort(key=lambda own: (own["state"] not in _BAD, own["node"], own.get("slot", "")))
    problems = list(_problems(policies))
    parts = ", ".join(
        f"{counts[state]:,} {state}" for state in sorted(counts, key=lambda s: (s != _READY, s))
    )
    line = (
        f"{counted(len(gpu_nodes), 'node')}; {counted(len(cards), 'GPU')}"
        + f": {parts}; {in_use:,} in use" * bool(cards)
    )
    data = {"nodes": len(gpu_nodes), "gpus": len(cards), "states": counts, "inUse": in_use}
    return CommandResult(
        data | {"exceptions": exceptions, "problems": problems, "caveats": caveats},
        [line, *problems, Table(exceptions, _COLUMNS), *caveats],
        bool(problems or counts.keys() & _BAD or failures.keys() & gpu_nodes.keys()),
    )


def state_of(card: Card) -> str:
    if card.phase not in (Phase.FAILED, Phase.LOST):
        if card.cordoned:
            return _CORDONED
        if card.management in (ManagementState.ORPHANED, ManagementState.EXCLUDED):
            return card.management.lower()
    return (card.phase or Phase.PENDING).lower()


def _has_failed(card: Card, stages: Sequence[ValidationStage]) -> bool:
    return any(stage.vendor.lower() == card.vendor.lower() for stage in stages)


def _exception(card: Card, state: str, reason: str | None) -> Json:
    why = reason or card.cause
    about = {
        "node": card.node,
        "slot": card.slot,
        "serial": card.serial,
        "uuid": card.uuid,
        "model": card.model,
    }
    return about | {"state": state, "why": why + " (cordoned)" * (card.cordoned and state != _CORDONED)}


async def _cordon_reasons(client: Client, cards: Sequence[Card]) -> dict[str, str]:
    return {
        placed.item["metadata"]["name"]: conditions_by_type(placed.item)
        .get("Cordoned", {})
        .get("message", "")
        for placed in await cluster.whole(client, cards)
    }


async def _tainted_by_rules(
    client: Client, cards: Sequence[Card], rules: taint_rules.TaintRuleListing
) -> tuple[dict[str, str], list[str]]:
    """Why each tainted card is tainted, by its name, and what could not be taken into account."""
    if not rules.rules:  # A fleet's slices take longer to list than everything else here.
        return {}, [FORBIDDEN] if rules.forbidden else []
    from gpuyard.allocator import snapshot

    found = await snapshot.published_devices(client, {card.node for card in cards}, rules)
    by_slot: dict[tuple[str, str], list[Device]] = {}
    for node, devices in found.devices.items():
        for device in devices:
            by_slot.setdefault((node, device.slot), []).append(device)
    reasons = {}
    for card in cards:
        devices = by_slot.get((card.node, card.slot), [])
        if tainted := [device for device in devices if device.rules]:
            names = sorted({rule.name for device in tainted for rule in device.rules})
            what = "it" if len(tainted) == len(devices) else f"{len(tainted)} of its {len(devices)} devices"
            reasons[card.name] = f"the DeviceTaintRule {some(names)} keeps new pods off {what}"
    return reasons, found.caveats


def _about_node(name: str, words: Sequence[str], count: int) -> Iterator[Json]:
    if "Ready" not in words:
        why = f"the node is not ready, so what is known of its {counted(count, 'GPU')} is stale"
        yield {"node": name, "state": _UNREACHABLE, "why": why}
    elif "SchedulingDisabled" in words:
        yield {
            "node": name,
            "state": "unschedulable",
            "why": "the node is cordoned, by hand or for maintenance",
        }


def _problems(policies: Sequence[Json]) -> Iterator[str]:
    if not policies:
        yield "There is no ClusterPolicy, so nothing keeps this up to date."
    for policy in policies:
        name, ready = policy["metadata"]["name"], conditions_by_type(policy).get("Ready")
        if not ready:
            yield f"policy {name}: no controller has seen it"
        elif ready["reason"] != "Ignored":
            said = [ready["message"]] * (ready["status"] != "True") + policy["status"].get("errors", [])
            yield from (f"policy {name}: {text.splitlines()[0]}" for text in dict.fromkeys(said) if text)
