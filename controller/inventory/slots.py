"""What is kept of each PhysicalGPU, and of each claim."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpuyard.api.gpu import Gpu
from gpuyard.api.physical import facts
from gpuyard.api.physical.names import NODE_KEY, PORT_ANNOTATION
from gpuyard.controller.summaries import DRIVERS
from gpuyard.kube.client import Json
from gpuyard.vendors.registry import VENDORS, dialects

Device = tuple[str, str, str]
"""Driver, pool and name."""


@dataclass(frozen=True)
class Slot:
    name: str
    node: str
    gpu: Gpu | None
    """None until the agent has written the status."""
    node_info: Json
    host_port: int | None
    item: Json
    """The object, with only those parts that its phase and state follow from."""

    @classmethod
    def of(cls, body: Json) -> "Slot":
        metadata, status = body["metadata"], body.get("status", {})
        annotations, gpu = metadata.get("annotations", {}), facts.from_status(status)
        if gpu and gpu.partitioning:  # Thousands of copies of the profiles would be most of our memory.
            gpu = replace(gpu, partitioning=replace(gpu.partitioning, profiles=()))
        port = annotations.get(PORT_ANNOTATION, "")
        kept = {
            key: status[key] for key in ("conditions", "phase", "message", "driverBinding") if key in status
        }
        return cls(
            name=metadata["name"],
            node=annotations.get(NODE_KEY, ""),
            gpu=gpu if gpu and gpu.vendor in VENDORS else None,
            node_info=status.get("nodeInfo", {}),
            host_port=int(port) if port.isascii() and port.isdigit() and len(port) <= 5 else None,
            item={"metadata": {"generation": metadata["generation"]}, "status": kept},
        )

    @cached_property
    def device(self) -> Device | None:
        dialect = self.gpu and dialects()[self.gpu.vendor]
        return (dialect.driver, self.node, dialect.device_name(self.gpu)) if self.gpu and dialect else None


def by_node(slots: Iterable[Slot]) -> dict[str, list[Slot]]:
    found: dict[str, list[Slot]] = {}
    for slot in slots:
        found.setdefault(slot.node, []).append(slot)
    return found


def whole(slots: Sequence[Slot]) -> list[Gpu] | None:
    """None while the agent is part of the way through a change, or an object is missing."""
    written = [slot for slot in slots if slot.gpu]
    stamps = {(slot.node_info.get("gpuCount"), slot.node_info.get("revision")) for slot in written}
    agreed = len(stamps) == 1 and stamps.pop()[0] == len(written)
    return [slot.gpu for slot in written if slot.gpu] if agreed else None


@dataclass(frozen=True)
class Allocation:
    devices: Mapping[Device, frozenset[str]]
    """Those that a claim occupies, each with the taints that it tolerates, by key. An empty key is any."""
    pods: Mapping[str, str]
    """Their UIDs, by `namespace/name`."""

    @classmethod
    def of(cls, claim: Json) -> "Allocation | None":
        status, namespace = claim.get("status", {}), claim["metadata"]["namespace"]
        devices = {
            (r["driver"], r["pool"], r["device"]): frozenset(
                t.get("key", "") for t in r.get("tolerations", ())
            )
            for r in status.get("allocation", {}).get("devices", {}).get("results", ())
            if r["driver"] in DRIVERS and not r.get("adminAccess")
        }
        users = [user for user in status.get("reservedFor", ()) if user["resource"] == "pods"]
        pods = {f"{namespace}/{user['name']}": user["uid"] for user in users}
        return cls(devices, pods) if devices else None
