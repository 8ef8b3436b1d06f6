"""`kubectl gpu status`: the fleet in one line, and then only the exceptions."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence

from gpuyard.api.physical.names import ManagementState, Phase
from gpuyard.cli.kubectl import fleet
from gpuyard.cli.kubectl.answers import Alarm, Answer, Cell, Table, counted
from gpuyard.cli.kubectl.fleet import Card
from gpuyard.kube.client import Client, Json
from gpuyard.kube.conditions import conditions
from gpuyard.kube.kinds import POLICY

_READY, _CORDONED, _UNREACHABLE = "ready", "cordoned", "unreachable"
_USUAL = (_READY, "passthrough", "excluded")
_BAD = ("failed", "lost", _UNREACHABLE)
_COLUMNS: dict[str, Cell] = {
    "NODE": "node",
    "SLOT": "slot",
    "SERIAL": "serial",
    "+UUID": "uuid",
    "+MODEL": "model",
    "STATE": lambda own: Alarm(own["state"]) if own["state"] in _BAD else own["state"],
    "WHY": "why",
}


async def status(client: Client, selector: str | None) -> Answer:
    every, nodes, policies = await asyncio.gather(
        fleet.cards(client), fleet.node_states(client, selector), fleet.listed(client, POLICY)
    )
    cards = [card for card in every if card.node in nodes]
    states = [state_of(card) if "Ready" in nodes[card.node] else _UNREACHABLE for card in cards]
    counts, in_use = Counter(states), sum(card.in_use for card in cards)
    gpu_nodes = Counter(card.node for card in cards)
    odd = [
        (card, state)
        for card, state in zip(cards, states, strict=True)
        if state not in (*_USUAL, _UNREACHABLE)
    ]
    reasons = await _cordon_reasons(client, [card for card, state in odd if state == _CORDONED])
    exceptions = [_exception(card, state, reasons.get(card.name)) for card, state in odd]
    exceptions += [own for node, count in gpu_nodes.items() for own in _about_node(node, nodes[node], count)]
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
    return Answer(
        data | {"exceptions": exceptions, "problems": problems},
        [line, *problems, Table(exceptions, _COLUMNS)],
        bool(problems or counts.keys() & _BAD),
    )


def state_of(card: Card) -> str:
    if card.phase not in (Phase.FAILED, Phase.LOST):
        if card.cordoned:
            return _CORDONED
        if card.management in (ManagementState.ORPHANED, ManagementState.EXCLUDED):
            return card.management.lower()
    return (card.phase or Phase.PENDING).lower()


def _exception(card: Card, state: str, reason: str | None) -> Json:
    why = reason or card.message.partition(": ")[2] or card.message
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
        placed.item["metadata"]["name"]: conditions(placed.item).get("Cordoned", {}).get("message", "")
        for placed in await fleet.whole(client, cards)
    }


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
        name, ready = policy["metadata"]["name"], conditions(policy).get("Ready")
        if not ready:
            yield f"policy {name}: no controller has seen it"
        elif ready["reason"] != "Ignored":
            said = [ready["message"]] * (ready["status"] != "True") + policy["status"].get("errors", [])
            yield from (f"policy {name}: {text.splitlines()[0]}" for text in dict.fromkeys(said) if text)
