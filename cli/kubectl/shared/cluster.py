"""The cluster's PhysicalGPUs, and which of them a name means."""

import asyncio
from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import Phase
from gpuyard.cli.kubectl.shared.output import some
from gpuyard.domain import physicalgpu_status
from gpuyard.domain.cordon import CordonTarget, cordon_targets
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import pci_address
from gpuyard.kube.client import Client, Query
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NODE, PHYSICAL_GPU, Kind

T = TypeVar("T")

_COLUMNS = ("Name", "Node", "Slot", "Vendor", "Model", "Serial", "UUID", "Phase", "State", "Message")
# Beyond that, one list of everything is quicker than a request for each.
_ONE_BY_ONE = 400


@dataclass(frozen=True)
class Card:
    """A row of `kubectl get pgpu -o wide`. A fleet's whole objects would take ten times as long."""

    cordoned: bool
    in_use: bool
    name: str
    node: str
    slot: str
    vendor: str
    model: str
    serial: str
    uuid: str
    phase: str
    management: str
    message: str

    @property
    def targets(self) -> list[CordonTarget]:
        return CordonTarget.every(self.node, self.slot, self.serial, self.uuid)

    @property
    def cause(self) -> str:
        """The message, without the slot and serial that it starts with."""
        return self.message.partition(": ")[2] or self.message

    @property
    def withheld(self) -> str | None:
        """Why it is out of service."""
        if self.phase in (Phase.FAILED, Phase.LOST):
            return "unhealthy"
        if self.cordoned:
            return "cordoned"
        return None if self.phase in (Phase.READY, Phase.PASSTHROUGH, "") else "not ready"


@dataclass(frozen=True)
class Placed:
    node: str
    gpu: Gpu
    item: Json

    @property
    def targets(self) -> list[CordonTarget]:
        return cordon_targets(self.node, self.gpu)

    @property
    def partitions_in_use(self) -> set[tuple[int, int]]:
        """Their keys."""
        instances = self.item["status"].get("currentState", {}).get("partition", {}).get("instances", [])
        used = {(own["profile"], own["start"]) for own in instances if own.get("inUse")}
        return {p.key for p in self.gpu.partitions if (p.profile.name, p.start) in used}

    def summary(self) -> Json:
        return physicalgpu_status.without_unknowns(
            {"node": self.node, "slot": self.gpu.address, "serial": self.gpu.serial, "uuid": self.gpu.uuid}
        )

    def __str__(self) -> str:
        return f"{self.node}/{self.gpu.address}" + (f" (serial {self.gpu.serial})" if self.gpu.serial else "")


async def list_required(client: Client, kind: Kind, query: Query | None = None) -> list[Json]:
    return _installed(kind, await client.list_or_none(kind.path(), query))


async def if_allowed(request: Awaitable[T]) -> T | None:
    try:
        return await request
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return None


async def cards(client: Client) -> list[Card]:
    return described(_installed(PHYSICAL_GPU, await client.list_table(PHYSICAL_GPU.path())))


def described(rows: Sequence[Json]) -> list[Card]:
    return [
        Card(row["Cordoned"] == "True", row["InUse"] == "True", *(row[name] or "" for name in _COLUMNS))
        for row in rows
        if row.get("Slot")
    ]


async def gpus(client: Client, node: str | None = None) -> list[Placed]:
    query = {"fieldSelector": f"status.nodeInfo.nodeName={node}"} if node else None
    return _placed(await list_required(client, PHYSICAL_GPU, query))


async def whole(client: Client, wanted: Collection[Card]) -> list[Placed]:
    names = sorted(card.name for card in wanted)
    if len(names) > _ONE_BY_ONE:
        among = set(names)
        return [placed for placed in await gpus(client) if placed.item["metadata"]["name"] in among]
    items = await asyncio.gather(*(client.get_or_none(PHYSICAL_GPU.path(name=name)) for name in names))
    return _placed([item for item in items if item])


async def node_states(client: Client, selector: str | None) -> dict[str, list[str]]:
    """The words of `kubectl get nodes`, such as `Ready` and `SchedulingDisabled`."""
    rows = await client.list_table(NODE.path(), {"labelSelector": selector or ""})
    return {row["Name"]: row["Status"].split(",") for row in rows or ()}


def resolve(name: str, known: Sequence[CordonTarget]) -> CordonTarget:
    """`name` is a serial or a UUID, the start of just one, or `NODE/PCI_ADDRESS`."""
    node, _, slot = (term := name.strip().lower()).rpartition("/")
    if node and (address := pci_address(slot)):
        found = {target for target in known if target == CordonTarget("slot", f"{node}/{address}")}
    else:
        terms = {"serial": term, "uuid": term.removeprefix("gpu-")}
        starting = {t for t in known if terms.get(t.kind) and t.value.startswith(terms[t.kind])}
        found = {target for target in starting if target.value == terms[target.kind]} or starting
    if len(found) > 1:
        raise GpuyardError(f"{name} is the start of more than one GPU: {some(own.value for own in found)}")
    if not found:
        raise GpuyardError(f"no node has the GPU {name}; to name one that is absent, use --serial or --uuid")
    return found.pop()


def _installed(kind: Kind, items: list[Json] | None) -> list[Json]:
    if items is None:
        raise GpuyardError(f"the cluster has no {kind.name}; is gpuyard installed, and are its CRDs current?")
    return items


def _placed(items: Sequence[Json]) -> list[Placed]:
    return [
        Placed(item["status"].get("nodeInfo", {}).get("nodeName", ""), gpu, item)
        for item in items
        if (gpu := physicalgpu_status.from_status(item.get("status", {})))
    ]
