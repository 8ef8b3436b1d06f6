"""What the PhysicalGPUs say about cards, and which of them to believe when several have the same card."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from gpuyard.api.gpuhealthrecord.names import record_name
from gpuyard.api.gpuhealthrecord.status import Card, Location, Workload
from gpuyard.domain.healthrecord.errors import is_of_the_card
from gpuyard.domain.reported_faults import ReportedFault


@dataclass(frozen=True)
class Observation:
    """One PhysicalGPU."""

    node: str
    slot: str
    card: Card
    faults: Sequence[ReportedFault] = ()
    node_gpus: int = 1
    on_bus: bool = True
    """A slot remembers a card that has vanished from it."""
    responds: bool = True
    """Whether the driver answers for the card. Otherwise its identity may only be remembered."""
    node_ready: bool = True
    """The PhysicalGPUs of a node that is powered off stay as they were."""
    validated_faults: Collection[str] = ()
    """The IDs of the faults that the slot showed when it began a validation that it then passed."""
    clear_requests: Collection[str] = ()
    """The fault IDs in the PhysicalGPU's annotation."""
    workloads: Sequence[Workload] | None = None
    """The workloads that have the card, if those are known already."""

    @property
    def name(self) -> str:
        return record_name(self.card.uuid, self.card.serial, self.node, self.slot)

    @property
    def is_confirmed(self) -> bool:
        """Whether the card is known to be in this slot now."""
        return self.responds and self.node_ready

    @property
    def own_faults(self) -> list[ReportedFault]:
        """The card's faults that began in this slot, oldest first."""
        own = (fault for fault in self.faults if not fault.origin and is_of_the_card(fault.kind, fault.xid))
        return sorted(own, key=lambda fault: fault.since)

    @property
    def last_fault_at(self) -> float:
        return max((fault.since for fault in self.own_faults), default=0)

    def is_at(self, location: Location) -> bool:
        return (self.node, self.slot) == (location.node, location.slot)


def is_identified(card: Card) -> bool:
    return bool(card.uuid or card.serial)


def without_shared_serials(observations: Iterable[Observation]) -> list[Observation]:
    """Two GPUs of one board that have no UUID cannot be told apart, so each is known only by its slot."""
    observations = list(observations)
    counts = Counter((seen.node, seen.card.serial) for seen in observations if seen.on_bus)
    return [
        replace(seen, card=seen.card.model_copy(update={"serial": None}))
        if not seen.card.uuid and counts[seen.node, seen.card.serial] > 1
        else seen
        for seen in observations
    ]


def most_credible(observations: Iterable[Observation], location: Location | None) -> Observation | None:
    """Choose among the PhysicalGPUs that have one card, since the slot that it left may still show it."""

    def credibility(seen: Observation) -> tuple[object, ...]:
        return (
            seen.is_confirmed,
            # A node stays Ready for a while after it has stopped. These two are signs of a running agent.
            seen.is_confirmed and any(fault.origin for fault in seen.faults),
            seen.is_confirmed and location is not None and seen.last_fault_at > location.since,
            location is not None and seen.is_at(location),
            seen.on_bus,
            seen.last_fault_at,
            seen.node,
            seen.slot,
        )

    return max(observations, key=credibility, default=None)
