"""Adds the readings of each GPU's PCIe link and RDMA ports to its sample."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.links import PcieReading, RdmaReading
from gpuyard.domain.telemetry import Sample
from gpuyard.runtime.threads import start_daemon_thread
from gpuyard.vendors.hardware import pci, pcie, rdma_ports
from gpuyard.vendors.hardware.host import Host

log = logging.getLogger(__name__)

T = TypeVar("T")

# These files change slowly and are many, so they are read at every sixth check, though at least twice a
# minute if the checks are that frequent.
_CHECKS_BETWEEN_READS = 6
_LONGEST_SECONDS = 30
_NO_SAMPLE = Sample(0, {})


class _Card(NamedTuple):
    """The card in a slot. A reading that was taken of an earlier card or binding is not used."""

    address: str
    """The PCI address of the physical GPU, whose link its virtual functions share."""
    binding: int | None
    uuid: str | None
    is_virtual: bool
    responsive: bool

    @classmethod
    def of(cls, gpu: Gpu) -> "_Card":
        return cls(gpu.parent or gpu.address, gpu.pci.binding, gpu.uuid, bool(gpu.virtual), gpu.responsive)


class _BackgroundRead(Generic[T]):
    """Repeats a read in a thread that no scan waits for. While one read hangs, no other is started."""

    def __init__(self, read: Callable[[Sequence[_Card]], Mapping[_Card, T]]) -> None:
        self._read = read
        self._running: Future[Mapping[_Card, T]] | None = None
        self._started_at = float("-inf")
        self._cards: Sequence[_Card] = ()
        self._latest: Mapping[_Card, T] = {}

    def latest(self, cards: Sequence[_Card], interval: float) -> Mapping[_Card, T]:
        """Return the result of the last read that has ended, and start the next one if it is due."""
        if self._running and self._running.done():
            ended, self._running = self._running, None
            if error := ended.exception():
                log.error("cannot read the GPUs' links", exc_info=error)
            else:
                self._latest = ended.result()
        now = time.monotonic()
        if not self._running and (cards != self._cards or now >= self._started_at + interval):
            self._started_at, self._cards = now, cards
            self._running = start_daemon_thread(self._read, cards)
        return self._latest


class LinkSensors:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._is_guest: bool | None = None
        self._links: dict[str, tuple[_Card, pcie.PcieLink]] = {}
        self._routes: dict[str, Sequence[str]] = {}
        # Each has a thread of its own, so that a NIC whose firmware hangs hides no PCIe error.
        self._pcie = _BackgroundRead(self._read_pcie)
        self._rdma = _BackgroundRead(self._read_rdma)

    def add_to(
        self, samples: Mapping[str, Sample], gpus: Sequence[Gpu], check_interval: float
    ) -> dict[str, Sample]:
        """Return a sample for each GPU, with the latest readings of its links. This call never blocks."""
        if not gpus:
            return {}
        interval = max(check_interval, min(check_interval * _CHECKS_BETWEEN_READS, _LONGEST_SECONDS))
        cards = list(map(_Card.of, gpus))
        links = self._pcie.latest(cards, interval)
        ports = self._rdma.latest(cards, interval)
        extended = {}
        for gpu, card in zip(gpus, cards, strict=True):
            sample = samples.get(gpu.address, _NO_SAMPLE)
            extended[gpu.address] = Sample(
                sample.time,
                sample.values,
                sample.details,
                links.get(card),
                ports.get(card),
                sample.partitions,
            )
        return extended

    def _read_pcie(self, cards: Sequence[_Card]) -> dict[_Card, PcieReading]:
        if self._is_guest is None:
            self._is_guest = self._host.machine().bare_metal is False
        readings: dict[str, PcieReading] = {}
        for card in cards:
            if card.address in readings:
                continue
            known, link = self._links.get(card.address, (None, None))
            # The way to a card that has left the bus cannot be found again, so it keeps its link.
            if not link or (card != known and pci.folder(self._host, card.address).exists()):
                link = pcie.PcieLink(self._host, card.address, is_virtual=self._is_guest or card.is_virtual)
                self._links[card.address] = card, link
            readings[card.address] = link.read()
        return {card: readings[card.address] for card in cards}

    def _read_rdma(self, cards: Sequence[_Card]) -> dict[_Card, RdmaReading]:
        for address in {card.address for card in cards}:
            # A card that has left the bus keeps its last route.
            if route := pcie.route(pci.folder(self._host, address)):
                self._routes[address] = route
        readings = rdma_ports.read_ports(self._host, self._routes)
        return {card: readings[card.address] for card in cards if card.address in readings}
