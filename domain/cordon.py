"""Matches GPUCordons to GPUs. The agent uses this too, so it reads the resource without pydantic."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from gpuyard.api.gpuremediation.names import owning_remediation
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import pci_address


class CordonTarget(NamedTuple):
    """A serial, a UUID or a PCI slot, normalized so that two spellings of one GPU compare equal."""

    kind: str
    value: str

    @classmethod
    def by_serial(cls, serial: str | None) -> "CordonTarget | None":
        value = (serial or "").strip().lower()
        return cls("serial", value) if value else None

    @classmethod
    def by_uuid(cls, uuid: str | None) -> "CordonTarget | None":
        value = (uuid or "").strip().lower().removeprefix("gpu-")
        return cls("uuid", value) if value else None

    @classmethod
    def by_slot(cls, node: str, address: str) -> "CordonTarget":
        return cls("slot", f"{node}/{pci_address(address)}")

    @classmethod
    def all_for(cls, node: str, address: str, serial: str | None, uuid: str | None) -> "list[CordonTarget]":
        """Return every target that names the GPU with these identifiers."""
        targets = cls.by_serial(serial), cls.by_uuid(uuid), cls("slot", f"{node}/{address}")
        return [target for target in targets if target]


def cordon_targets(node: str, gpu: Gpu) -> list[CordonTarget]:
    """Return every target by which a GPUCordon can name this GPU."""
    return CordonTarget.all_for(node, gpu.address, gpu.serial, gpu.uuid)


@dataclass(frozen=True)
class Cordon:
    """The spec of a GPUCordon, with its name and creation time."""

    name: str
    target: CordonTarget
    reason: str
    drain: bool
    since: str
    force: bool = False
    delete_empty_dir: bool = False
    remediation: str | None = None
    """The GPURemediation whose hold this is. None if a person has made the cordon."""

    @classmethod
    def from_object(cls, body: Mapping[str, Any]) -> Self:
        spec = body["spec"]
        target = (
            CordonTarget.by_serial(spec.get("serial"))
            or CordonTarget.by_uuid(spec.get("uuid"))
            or CordonTarget.by_slot(spec.get("node", ""), spec.get("slot", ""))
        )
        return cls(
            name=body["metadata"]["name"],
            target=target,
            reason=spec["reason"],
            drain=spec.get("drain", False),
            since=body["metadata"]["creationTimestamp"],
            force=spec.get("force", False),
            delete_empty_dir=spec.get("deleteEmptyDir", False),
            remediation=owning_remediation(body),
        )
