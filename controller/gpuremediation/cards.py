"""Finds a remediation's card wherever it is, and reads from its PhysicalGPU how it is."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from gpuyard.api.gpuremediation.crd import Card
from gpuyard.api.health import Action, FaultKind
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.reported_faults import ReportedFault
from gpuyard.kube.conditions import is_condition_true
from gpuyard.vendors.maintenance_lookup import reset_providers

REPAIR_ACTIONS = (Action.RESET, Action.REBOOT, Action.REPLACE)

_WITHOUT_DRIVER = (UnavailableReason.NO_DRIVER, UnavailableReason.DRIVER_UNUSABLE)
_NOT_CHECKED = (UnavailableReason.RELEASED, UnavailableReason.FABRIC_NOT_READY)


@dataclass(frozen=True)
class LocatedGpu:
    view: PhysicalGpuView
    gpu: Gpu
    node: NodeView

    @property
    def faults(self) -> tuple[ReportedFault, ...]:
        return self.view.reported_faults

    @property
    def needs_repair(self) -> bool:
        return any(fault.action in REPAIR_ACTIONS for fault in self.faults)

    @property
    def is_selected(self) -> bool:
        return is_condition_true(self.view.item, ConditionType.SELECTED)

    @property
    def boot_id(self) -> str:
        """The boot that the PhysicalGPU describes. An agent of an earlier release does not say."""
        return self.view.node_info.get("bootID") or self.node.boot_id

    @property
    def is_from_this_boot(self) -> bool:
        return self.boot_id == self.node.boot_id

    @property
    def is_checked(self) -> bool:
        """Whether the agent can check the GPU. If it cannot, the list of faults is out of date."""
        reason = self.view.reason(ConditionType.DRIVER_READY)
        if reason in _WITHOUT_DRIVER:
            return FaultKind.INIT_FAILED in self.view.faults
        return reason not in _NOT_CHECKED

    def is_known(self, *, after_reboot: bool) -> bool:
        """Return whether its faults are evidence of what the last reset or reboot has achieved."""
        return self.is_checked and (self.is_from_this_boot or not after_reboot)


class CardIndex:
    """Looks the given cards up in one pass over the fleet."""

    def __init__(self, snapshot: FleetSnapshot, cards: Collection[Card]) -> None:
        self._snapshot = snapshot
        self._by_id: dict[str | None, list[PhysicalGpuView]] = {}
        wanted = {card.uuid or card.serial for card in cards} - {None}
        for views in snapshot.gpus_by_node.values() if wanted else ():
            for view in views:
                if view.gpu and (view.gpu.uuid in wanted or view.gpu.serial in wanted):
                    for identifier in (view.gpu.uuid, view.gpu.serial):
                        self._by_id.setdefault(identifier, []).append(view)

    def sightings(self, card: Card) -> list[LocatedGpu]:
        """Return each PhysicalGPU of the card, the present one first. A slot remembers a card that left."""
        identifier = card.uuid or card.serial
        views = self._by_id.get(identifier) if identifier else None
        if not views:
            in_slot = self._snapshot.gpus_at(card.node, [card.slot])
            views = [view for view in in_slot if view.gpu and not is_another_card(card, view.gpu)]

        def rank(found: LocatedGpu) -> tuple[bool, bool, bool]:
            is_where_last_seen = (found.node.name, found.gpu.address) == (card.node, card.slot)
            return not found.gpu.on_bus, not found.node.ready, not is_where_last_seen

        return sorted(located(self._snapshot, views), key=rank)

    def locate(self, card: Card) -> LocatedGpu | None:
        return next(iter(self.sightings(card)), None)

    def is_contested(self, card: Card) -> bool:
        """Return whether the card also responds on another ready node, so that one report is false."""
        return any(
            found.node.name != card.node
            and found.node.ready
            and found.gpu.on_bus
            and not found.view.is_lost_or_hung
            for found in self.sightings(card)
        )


def located(snapshot: FleetSnapshot, views: Iterable[PhysicalGpuView]) -> list[LocatedGpu]:
    nodes = snapshot.nodes
    return [LocatedGpu(view, view.gpu, nodes[view.node]) for view in views if view.gpu and view.node in nodes]


def identify(snapshot: FleetSnapshot, found: LocatedGpu, earlier: Card | None = None) -> Card:
    """A serial that the two GPUs of one board share does not identify either, unless they have UUIDs too."""
    gpu = found.gpu
    uuid = gpu.uuid or (earlier.uuid if earlier else None)
    serial = gpu.serial or (earlier.serial if earlier else None)
    on_board = [
        view
        for view in snapshot.vendor_gpus(found.node.name, gpu.vendor)
        if view.gpu and view.gpu.serial == serial
    ]
    if not uuid and len(on_board) > 1:
        serial = None
    return Card(node=found.node.name, slot=gpu.address, uuid=uuid, serial=serial)


def reset_group(snapshot: FleetSnapshot, found: LocatedGpu) -> list[str]:
    """Return the PCI addresses of the GPUs that a reset of this one hits, or none if it cannot be reset."""
    gpu = found.gpu
    provider = reset_providers().get(gpu.vendor)
    if not provider or not gpu.on_bus:
        return []
    on_node = located(snapshot, snapshot.vendor_gpus(found.node.name, gpu.vendor))
    group = provider.reset_group(snapshot.spec, gpu, [other.gpu for other in on_node])
    members = [other for other in on_node if other.gpu.address in group]
    return group if all(other.is_selected and not other.gpu.pci.on_vfio for other in members) else []


def is_another_card(card: Card, gpu: Gpu) -> bool:
    pairs = (card.uuid, gpu.uuid), (card.serial, gpu.serial)
    return any(known and seen and known != seen for known, seen in pairs)
