from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import pci_address


class CordonTarget(NamedTuple):
    """One way of naming GPUs, spelt so that equal means the same."""

    kind: str
    value: str

    @classmethod
    def by_serial(cls, serial: str | None) -> "CordonTarget | None":
        return cls("serial", value) if (value := (serial or "").strip().lower()) else None

    @classmethod
    def by_uuid(cls, uuid: str | None) -> "CordonTarget | None":
        return cls("uuid", value) if (value := (uuid or "").strip().lower().removeprefix("gpu-")) else None

    @classmethod
    def by_slot(cls, node: str, address: str) -> "CordonTarget":
        return cls("slot", f"{node}/{pci_address(address)}")

    @classmethod
    def every(cls, node: str, address: str, serial: str | None, uuid: str | None) -> "list[CordonTarget]":
        found = cls.by_serial(serial), cls.by_uuid(uuid), cls("slot", f"{node}/{address}")
        return [target for target in found if target]


def cordon_targets(node: str, gpu: Gpu) -> list[CordonTarget]:
    return CordonTarget.every(node, gpu.address, gpu.serial, gpu.uuid)


@dataclass(frozen=True)
class Cordon:
    name: str
    target: CordonTarget
    reason: str
    drain: bool
    since: str
    force: bool = False
    delete_empty_dir: bool = False

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Self:
        metadata, spec = body["metadata"], body["spec"]
        card = CordonTarget.by_serial(spec.get("serial")) or CordonTarget.by_uuid(spec.get("uuid"))
        target = card or CordonTarget.by_slot(spec.get("node", ""), spec.get("slot", ""))
        return cls(
            metadata["name"],
            target,
            spec["reason"],
            spec.get("drain", False),
            metadata["creationTimestamp"],
            spec.get("force", False),
            spec.get("deleteEmptyDir", False),
        )
