"""Reads the cluster's PhysicalGPUs, either as table rows or as whole objects."""

import asyncio
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from gpuyard.allocator.device import CORDONED, NOT_READY, UNHEALTHY
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import Phase
from gpuyard.cli.kubectl.shared.cluster import not_installed
from gpuyard.domain import physicalgpu_status
from gpuyard.domain.cordon import CordonTarget, cordon_targets
from gpuyard.domain.gpu import Gpu
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import PHYSICAL_GPU
from gpuyard.kube.objects import GenericObject

# For more objects than this, one list of all of them is quicker than a request for each.
_MAX_SINGLE_GETS = 400


@dataclass(frozen=True)
class PhysicalGpuRow:
    """A row of `kubectl get pgpu -o wide`. Listing a fleet's whole objects would take ten times as long."""

    name: str
    node: str
    slot: str
    vendor: str
    model: str
    serial: str
    uuid: str
    phase: str
    management_state: str
    message: str
    cordoned: bool
    in_use: bool
    has_warning: bool = False

    @property
    def cordon_targets(self) -> list[CordonTarget]:
        return CordonTarget.all_for(self.node, self.slot, self.serial, self.uuid)

    @property
    def short_message(self) -> str:
        """The status message, without the slot and the serial that it starts with."""
        return self.message.partition(": ")[2] or self.message

    @property
    def out_of_service_reason(self) -> str | None:
        if self.phase in (Phase.FAILED, Phase.LOST):
            return UNHEALTHY
        if self.cordoned:
            return CORDONED
        return None if self.phase in (Phase.READY, Phase.PASSTHROUGH, "") else NOT_READY


@dataclass(frozen=True)
class PhysicalGpu:
    """A whole PhysicalGPU object, with the GPU that its status describes."""

    node: str
    gpu: Gpu
    body: GenericObject

    @property
    def name(self) -> str:
        return self.body["metadata"]["name"]

    @property
    def status(self) -> Json:
        return self.body["status"]

    @property
    def cordon_targets(self) -> list[CordonTarget]:
        return cordon_targets(self.node, self.gpu)

    @property
    def partitions_in_use(self) -> set[tuple[int, int]]:
        """The keys of the MIG instances that pods use."""
        instances = self.status.get("currentState", {}).get("partition", {}).get("instances", [])
        in_use = {(instance["profile"], instance["start"]) for instance in instances if instance.get("inUse")}
        return {
            partition.key
            for partition in self.gpu.partitions
            if (partition.profile.name, partition.start) in in_use
        }

    def identity(self) -> Json:
        """Return the fields by which JSON output names the GPU."""
        return physicalgpu_status.without_unknowns(
            {"node": self.node, "slot": self.gpu.address, "serial": self.gpu.serial, "uuid": self.gpu.uuid}
        )

    def __str__(self) -> str:
        place = f"{self.node}/{self.gpu.address}"
        return f"{place} (serial {self.gpu.serial})" if self.gpu.serial else place


async def list_gpu_rows(client: Client) -> list[PhysicalGpuRow]:
    """List every GPU, and fail with advice if gpuyard is not installed."""
    rows = await list_gpu_rows_or_none(client)
    if rows is None:
        raise not_installed(PHYSICAL_GPU.name)
    return rows


async def list_gpu_rows_or_none(client: Client) -> list[PhysicalGpuRow] | None:
    table = await client.list_table(PHYSICAL_GPU.path())
    if table is None:
        return None
    # A row has no slot until the agent has written the object's status.
    return [_parse_row(row) for row in table if row.get("Slot")]


async def list_gpus(client: Client, node: str | None = None) -> list[PhysicalGpu]:
    """List the GPUs, and fail with advice if gpuyard is not installed."""
    gpus = await list_gpus_or_none(client, node)
    if gpus is None:
        raise not_installed(PHYSICAL_GPU.name)
    return gpus


async def list_gpus_or_none(client: Client, node: str | None = None) -> list[PhysicalGpu] | None:
    query = {"fieldSelector": f"status.nodeInfo.nodeName={node}"} if node else None
    items = await client.list_or_none(PHYSICAL_GPU.path(), query)
    return None if items is None else _parse_objects(items)


async def fetch_gpus(client: Client, rows: Collection[PhysicalGpuRow]) -> list[PhysicalGpu]:
    """Fetch the whole objects of these rows. Any that has been deleted meanwhile is left out."""
    names = {row.name for row in rows}
    if len(names) > _MAX_SINGLE_GETS:
        return [physical for physical in await list_gpus(client) if physical.name in names]
    items = await asyncio.gather(
        *(client.get_or_none(PHYSICAL_GPU.path(name=name)) for name in sorted(names))
    )
    return _parse_objects(item for item in items if item)


def _parse_row(row: Json) -> PhysicalGpuRow:
    return PhysicalGpuRow(
        name=row["Name"],
        node=row["Node"] or "",
        slot=row["Slot"],
        vendor=row["Vendor"] or "",
        model=row["Model"] or "",
        serial=row["Serial"] or "",
        uuid=row["UUID"] or "",
        phase=row["Phase"] or "",
        management_state=row["State"] or "",
        message=row["Message"] or "",
        cordoned=row["Cordoned"] == "True",
        in_use=row["InUse"] == "True",
        has_warning=bool(row.get("Warning")),  # The CRD of an earlier release lacks the column.
    )


def _parse_objects(items: Iterable[GenericObject]) -> list[PhysicalGpu]:
    gpus = []
    for item in items:
        status = item.get("status", {})
        if gpu := physicalgpu_status.from_status(status):
            gpus.append(PhysicalGpu(status.get("nodeInfo", {}).get("nodeName", ""), gpu, item))
    return gpus
