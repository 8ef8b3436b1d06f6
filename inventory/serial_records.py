"""What is exported: one record for each serial of a node."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

FIELDS = ("cluster", "node", "machine", "source", "chassis", "gpu", "time")


def rfc3339(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(frozen=True)
class SerialBatch:
    """One reading of one node."""

    cluster: str
    node: str
    machine: str
    source: str
    """The pod that was read, as `namespace/name`."""
    serials: Sequence[Sequence[str]]
    """Each GPU's chassis serial and its own."""
    time: float

    def records(self) -> list[dict[str, str]]:
        pairs = {
            ("unknown" if chassis in ("", "N/A") else chassis, gpu) for chassis, gpu in self.serials if gpu
        }
        where, time = (self.cluster, self.node, self.machine, self.source), rfc3339(self.time)
        return [dict(zip(FIELDS, (*where, *pair, time), strict=True)) for pair in sorted(pairs)]
