"""What device plugins offer, as devices like any other."""

import asyncio
from collections.abc import Collection, Mapping, Sequence

from gpuyard.allocator.device import Device, amount
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.cli.kubectl.shared.cluster import Card, if_allowed
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import POD
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR, extended_resources
from gpuyard.vendors.registry import vendor_profiles


def vendor_of(resource: str) -> str | None:
    """Whose plugin may offer GPUs under that name."""
    return next(
        (vendor for vendor, own in vendor_profiles().items() if own.upstream.is_gpu_resource(resource)), None
    )


def offered(node: Json, part: str = "allocatable") -> dict[str, int]:
    """With those of which it shows none."""
    listed = node.get("status", {}).get(part, {})
    return {name: int(amount(own)) for name, own in listed.items() if "/" in name and vendor_of(name)}


async def devices(
    client: Client, nodes: Mapping[str, Json], cards: Sequence[Card], sliced: Collection[str]
) -> tuple[list[Device], bool]:
    """And whether it is known how many are taken."""
    by_node: dict[tuple[str, str | None], list[Card]] = {}
    for card in cards:
        by_node.setdefault((card.node, card.vendor), []).append(card)
    found, divided = list[Device](), list[tuple[str, str, int, int, list[Card]]]()
    for name, node in nodes.items():
        for resource, count in offered(node, "capacity").items():
            healthy, own = offered(node).get(resource, 0), by_node.get((name, vendor_of(resource)), [])
            if not count or (name in sliced and not healthy):  # Its plugin has stopped.
                continue
            if count == len(own) and healthy == sum(not card.withheld for card in own):
                found += [_device(resource, name, card.model, card.withheld, card.in_use) for card in own]
            else:
                divided.append((name, resource, count, healthy, own))
    names = sorted({name for name, *_ in divided})
    queries = ({"fieldSelector": f"spec.nodeName={name},{UNFINISHED_PODS_SELECTOR}"} for name in names)
    listed = await asyncio.gather(*(if_allowed(client.list_or_none(POD.path(), query)) for query in queries))
    pods = dict(zip(names, listed, strict=True))
    for name, resource, count, healthy, own in divided:
        taken = sum(extended_resources(pod["spec"]).get(resource, 0) for pod in pods[name] or ())
        if pods[name] is None:
            taken = healthy * (not own or any(card.in_use for card in own))
        model = "" if len({card.model for card in own}) != 1 else own[0].model
        reason = next((card.withheld for card in own if card.withheld), "unhealthy")
        found += [
            _device(resource, name, model, None if n < healthy else reason, n < taken) for n in range(count)
        ]
    return found, None not in listed


def _device(resource: str, node: str, model: str, withheld: str | None, taken: bool) -> Device:
    body = {"name": resource, "attributes": {f"{DOMAIN}/model": {"string": model}}}
    return Device(resource, node, node, body, withheld, int(taken))
