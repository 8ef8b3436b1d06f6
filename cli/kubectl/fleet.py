"""The cluster's PhysicalGPUs, and which of them a name means."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from gpuyard.api.cordon.names import Target, targets
from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Gpu, pci_address
from gpuyard.api.physical import facts
from gpuyard.kube import credentials
from gpuyard.kube.client import Client, Json, Query
from gpuyard.kube.kinds import PHYSICAL_GPU, Kind

_NAMED = 5


@dataclass(frozen=True)
class Access:
    kubeconfig: str | None
    context: str | None
    timeout: float

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        load = partial(credentials.load, self.kubeconfig, self.context)
        async with aclosing(await Client.using(load, self.timeout)) as client:
            yield client


@dataclass(frozen=True)
class Placed:
    node: str
    gpu: Gpu
    item: Json

    @property
    def targets(self) -> list[Target]:
        return targets(self.node, self.gpu)

    def summary(self) -> Json:
        return facts.known(
            {"node": self.node, "slot": self.gpu.address, "serial": self.gpu.serial, "uuid": self.gpu.uuid}
        )

    def __str__(self) -> str:
        return f"{self.node}/{self.gpu.address}" + (f" (serial {self.gpu.serial})" if self.gpu.serial else "")


async def listed(client: Client, kind: Kind, query: Query | None = None) -> list[Json]:
    if (items := await client.items(kind.path(), query)) is None:
        raise GpuyardError(f"the cluster has no {kind.name}; is gpuyard installed, and are its CRDs current?")
    return items


async def gpus(client: Client, node: str | None = None) -> list[Placed]:
    query = {"fieldSelector": f"status.nodeInfo.nodeName={node}"} if node else None
    return [
        Placed(item["status"].get("nodeInfo", {}).get("nodeName", ""), gpu, item)
        for item in await listed(client, PHYSICAL_GPU, query)
        if (gpu := facts.from_status(item.get("status", {})))
    ]


def resolve(name: str, known: Sequence[Target]) -> Target:
    """`name` is a serial or a UUID, the start of just one, or `NODE/PCI_ADDRESS`."""
    node, _, slot = (term := name.strip().lower()).rpartition("/")
    if node and (address := pci_address(slot)):
        found = {target for target in known if target == Target("slot", f"{node}/{address}")}
    else:
        terms = {"serial": term, "uuid": term.removeprefix("gpu-")}
        starting = {t for t in known if terms.get(t.kind) and t.value.startswith(terms[t.kind])}
        found = {target for target in starting if target.value == terms[target.kind]} or starting
    if len(found) > 1:
        some = ", ".join(sorted(target.value for target in found)[:_NAMED]) + ", ..." * (len(found) > _NAMED)
        raise GpuyardError(f"{name} is the start of more than one GPU: {some}")
    if not found:
        raise GpuyardError(f"no node has the GPU {name}; to name one that is absent, use --serial or --uuid")
    return found.pop()
