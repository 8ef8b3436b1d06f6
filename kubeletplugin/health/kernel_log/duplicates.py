"""Matches the Xids in the kernel's log with those that the driver reports, so that each counts once."""

from dataclasses import dataclass

from gpuyard.domain.health import DriverEvent

MATCH_SECONDS = 30
"""One source may report an Xid this much later than the other. NVML stalls while a GPU's firmware hangs."""

_SAME_ERROR_SECONDS = 2
_MAX_KEYS = 1024


@dataclass
class _Sightings:
    surplus: int = 0
    """How many more the log has shown than the driver. It is negative if the driver is ahead."""
    expires: float = 0
    partition_ids: tuple[int, ...] = ()
    """The partition that the driver last named, and when."""
    reported_at: float = float("-inf")


class XidMatcher:
    """A burst counts as often as the source that saw more of it. Times are on the monotonic clock."""

    def __init__(self) -> None:
        self._sightings: dict[tuple[str, int], _Sightings] = {}

    def is_logged_duplicate(self, address: str, xid: int, now: float) -> bool:
        return self._is_duplicate(self._of(address, xid), 1, now)

    def is_reported_duplicate(
        self, address: str, xid: int, partition_ids: tuple[int, ...], now: float
    ) -> bool:
        sightings = self._of(address, xid)
        sightings.partition_ids, sightings.reported_at = partition_ids, now
        return self._is_duplicate(sightings, -1, now)

    def partition_ids(self, logged: DriverEvent, now: float) -> tuple[int, ...]:
        """Return the partition of a line's Xid. The driver's event may name one where the line does not."""
        sightings = self._sightings.get((logged.address, logged.xid or 0))
        if not sightings:
            return logged.partition_ids
        is_same_error = logged.is_duplicate or now - sightings.reported_at <= _SAME_ERROR_SECONDS
        is_more_exact = sightings.partition_ids[: len(logged.partition_ids)] == logged.partition_ids
        return sightings.partition_ids if is_same_error and is_more_exact else logged.partition_ids

    def _of(self, address: str, xid: int) -> _Sightings:
        if (address, xid) not in self._sightings and len(self._sightings) >= _MAX_KEYS:
            del self._sightings[next(iter(self._sightings))]
        return self._sightings.setdefault((address, xid), _Sightings())

    @staticmethod
    def _is_duplicate(sightings: _Sightings, step: int, now: float) -> bool:
        if now > sightings.expires:
            sightings.surplus = 0
        is_duplicate = sightings.surplus * step < 0
        sightings.surplus += step
        if not is_duplicate:
            sightings.expires = now + MATCH_SECONDS
        return is_duplicate
