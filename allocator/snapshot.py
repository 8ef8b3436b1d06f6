"""Reads what the cluster has on offer, and how much of it is taken."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal

from gpuyard.allocator import device_plugins, taint_rules
from gpuyard.allocator.device import Counter, Device, amount, counters
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared import cluster
from gpuyard.cli.kubectl.shared.cluster import Card, Placed, if_allowed
from gpuyard.domain import gpuclass_membership, resourceslices
from gpuyard.domain.partitions import names
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import (
    DEVICE_CLASS,
    GPU_CLASS,
    NODE,
    PHYSICAL_GPU,
    RESOURCE_CLAIM,
    RESOURCE_SLICE,
    Kind,
)
from gpuyard.kube.taint_rules import TaintRuleListing
from gpuyard.kube.taint_rules import list_taint_rules as read_taint_rules
from gpuyard.vendors.registry import vendor_profiles

GUESS = "A GPU that is shared or has virtual functions counts as full once any pod has it."


@dataclass
class Snapshot:
    classes: Mapping[str, Json]
    nodes: Mapping[str, Json]
    devices: dict[str, list[Device]] = field(default_factory=dict)
    """By node, and under the empty name those that are tied to none."""
    capacity: dict[Counter, Decimal] = field(default_factory=dict)
    spent: dict[Counter, Decimal] = field(default_factory=dict)
    exact: bool = True
    """False if some of what is taken had to be guessed."""
    caveats: list[str] = field(default_factory=list)
    """A sentence for each DeviceTaintRule, or for all of them, that could not be taken into account."""

    def add(self, device: Device) -> None:
        self.devices.setdefault(device.node, []).append(device)

    def mark_allocated(self, device: Device, consumed: Mapping[str, str] | None = None) -> None:
        """With no amounts, all of it."""
        for counter, own in () if device.claims else device.counters.items():
            self.spent[counter] = self.spent.get(counter, 0) + own
        device.claims += 1
        everything = {name: own["value"] for name, own in device.body.get("capacity", {}).items()}
        for name, text in (consumed or everything).items() if device.is_shared else ():
            device.consumed[name] = device.consumed.get(name, 0) + amount(text)


async def read(client: Client, selector: str | None = None, *, needed: bool = True) -> Snapshot:
    """One who may not list every claim gets by on the PhysicalGPUs, which name nobody."""

    async def everything(kind: Kind, **query: str) -> list[Json]:
        # In one piece: each further page would wait for this side to have parsed the last.
        return list((await client.get_or_none(kind.path(), query) or {}).get("items", ()))

    rows, claims, published, nodes, classes, rules = await asyncio.gather(
        client.list_table(PHYSICAL_GPU.path()),
        if_allowed(everything(RESOURCE_CLAIM)),
        everything(RESOURCE_SLICE),
        everything(NODE, labelSelector=selector or ""),
        everything(DEVICE_CLASS),
        read_taint_rules(client),
    )
    if needed and rows is None and not published:
        raise GpuyardError("the cluster has neither PhysicalGPUs nor ResourceSlices; is gpuyard installed?")
    stock = Snapshot(_by_name(classes), _by_name(nodes))
    cards = [card for card in cluster.described(rows or ()) if card.node in stock.nodes]
    _add_published(stock, published, rules)
    if claims is None:
        await _take_by_cards(client, stock, cards)
    else:
        _take_by_claims(stock, claims)
    sliced = set(stock.devices)
    offered, exact = await device_plugins.devices(client, stock.nodes, cards, sliced)
    await _add_withdrawn(client, stock, cards, {device.node for device in offered} - sliced)
    for device in offered:
        stock.add(device)
    stock.exact &= exact
    return stock


async def published_devices(client: Client, nodes: Iterable[str], rules: TaintRuleListing) -> Snapshot:
    """Only the devices of those nodes' slices, with the rules that select them."""
    published, classes = await asyncio.gather(
        client.list_or_none(RESOURCE_SLICE.path()), client.list_or_none(DEVICE_CLASS.path())
    )
    stock = Snapshot(_by_name(classes or ()), {name: {} for name in nodes})
    _add_published(stock, published or (), rules)
    return stock


def _by_name(items: Sequence[Json]) -> dict[str, Json]:
    return {item["metadata"]["name"]: item for item in items}


def _add_published(stock: Snapshot, items: Sequence[Json], rules: TaintRuleListing) -> None:
    specs = sorted((item["spec"] for item in items), key=lambda spec: spec["pool"].get("generation", 0))
    newest = {(spec["driver"], spec["pool"]["name"]): spec["pool"].get("generation", 0) for spec in specs}
    for spec in specs:
        pool, node = (spec["driver"], spec["pool"]["name"]), spec.get("nodeName", "")
        if spec["pool"].get("generation", 0) == newest[pool] and (node in stock.nodes or not node):
            stock.capacity.update(counters(*pool, spec.get("sharedCounters", ()), "name"))
            for body in spec.get("devices") or ():
                stock.add(Device(*pool, node, body))
    devices = (device for on_node in stock.devices.values() for device in on_node)
    stock.caveats += taint_rules.apply(rules, devices, stock.classes)


def _take_by_claims(stock: Snapshot, claims: Sequence[Json]) -> None:
    known = {(d.driver, d.pool, d.body["name"]): d for own in stock.devices.values() for d in own}
    for claim in claims:
        for result in claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ()):
            device = known.get((result["driver"], result["pool"], result["device"]))
            if device and not result.get("adminAccess"):
                stock.mark_allocated(device, result.get("consumedCapacity"))


async def _take_by_cards(client: Client, stock: Snapshot, cards: Sequence[Card]) -> None:
    """They tell which cards and MIG instances pods have, but not which shares or virtual functions."""
    busy = {(card.node, card.slot): card for card in cards if card.in_use}
    slots = {(card.node, card.slot) for card in cards}
    divided = {
        node
        for node, own in stock.devices.items()
        if any(names.mig_placement(device.body["name"]) or (node, device.slot) not in slots for device in own)
    }
    detailed = await cluster.whole(client, [card for card in busy.values() if card.node in divided])
    instances = {(own.node, own.gpu.address): own.partitions_in_use for own in detailed}
    functions = {
        (own.node, at) for own in detailed if own.gpu.partitioning for at in own.gpu.partitioning.functions
    }
    for device in (device for own in stock.devices.values() for device in own):
        name, where = device.body["name"], (device.node, device.slot)
        place, used = names.mig_placement(name), instances.get(where, ())
        if (place.key in used) if place else where in functions or (where in busy and not used):
            stock.mark_allocated(device)
            stock.exact &= not (where in functions or device.is_shared or "-share-" in name)


async def _add_withdrawn(client: Client, stock: Snapshot, cards: Sequence[Card], by_plugin: set[str]) -> None:
    """A GPU that is out of service is in no slice if it does not answer, or the cluster keeps no taints."""
    absent = {
        card.name: card
        for card in cards
        if card.node not in by_plugin
        and (card.withheld or stock.nodes[card.node]["spec"].get("unschedulable"))
        if all(device.slot != card.slot for device in stock.devices.get(card.node, ()))
    }
    pools = await if_allowed(client.list_or_none(GPU_CLASS.path())) if absent else None
    for placed in await cluster.whole(client, absent.values()):
        reason = absent[placed.item["metadata"]["name"]].withheld or "cordoned"
        for driver, body in _as_it_would_be(placed, [*map(gpuclass_membership.GpuClass.of, pools or ())]):
            stock.add(Device(driver, placed.node, placed.node, body, reason))


def _as_it_would_be(
    placed: Placed, pools: Sequence[gpuclass_membership.GpuClass]
) -> Iterator[tuple[str, Json]]:
    token = gpuclass_membership.membership_token(
        gpuclass_membership.classes_selecting(pools, placed.item["metadata"].get("labels", {}))
    )
    card = replace(placed.gpu, problem=None, classes=token, replica=0 if placed.gpu.sharing else None)
    forms = [replace(card, partition=own) for own in card.partitions] or [card]
    if dialect := vendor_profiles().get(card.vendor):
        for item in resourceslices.build_slices(placed.node, dialect, forms):
            yield from ((dialect.driver, body) for body in item["spec"]["devices"])
