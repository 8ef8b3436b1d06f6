"""The records that exporters send: one for each GPU serial of a node, in gpuid's format."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

FIELDS = ("cluster", "node", "machine", "source", "chassis", "gpu", "time")


def rfc3339(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(frozen=True)
class SerialBatch:
    """The serials of one node at one time. The outbox stores these fields under their names."""

    cluster: str
    node: str
    machine: str
    source: str
    """The pod that was read, as `namespace/name`."""
    serials: Sequence[Sequence[str]]
    """For each GPU, the serial of its chassis and then the GPU's serial."""
    time: float

    @property
    def record_count(self) -> int:
        return len(self._distinct_serials())

    def records(self) -> list[dict[str, str]]:
        origin = (self.cluster, self.node, self.machine, self.source)
        time = rfc3339(self.time)
        return [
            dict(zip(FIELDS, (*origin, *pair, time), strict=True))
            for pair in sorted(self._distinct_serials())
        ]

    def _distinct_serials(self) -> set[tuple[str, str]]:
        """Two GPUs on one board share a serial and give one record. A GPU without a serial gives none."""
        return {
            ("unknown" if chassis in ("", "N/A") else chassis, gpu) for chassis, gpu in self.serials if gpu
        }
