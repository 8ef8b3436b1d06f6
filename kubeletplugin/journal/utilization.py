"""Adds up, hour by hour, how busy each pod's GPUs are, and keeps each card's last error counts."""

from collections.abc import Collection, Mapping

from gpuyard.api.json_types import Json
from gpuyard.domain.journal import HOUR, EntryKind
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.kubeletplugin.journal.store import EndedEntry

Holder = tuple[str, str]
"""A slot and a pod."""

_CHECKS_A_FLUSH = 30
# Of a longer time between two samples, nothing is known.
_MAX_CHECKS = 3
# An observer measures only twice a minute, however short the interval.
_MIN_GAP_SECONDS = 60
_MAX_ENDED = 128
_COUNTERS = [own for own in Measure if own.startswith(("ecc_", "rows_", "pages_", "remap_"))] + [
    *(Measure.PCIE_REPLAYS, Measure.LINK_FLIT_ERRORS, Measure.LINK_DATA_ERRORS),
    *(Measure.LINK_REPLAYS, Measure.LINK_RECOVERIES),
]


class UtilizationTracker:
    """Each span is written again as it grows, so a crash costs only what has not been flushed."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._sampled: dict[str, float] = {}
        self._holders: Collection[Holder] = ()
        self._seconds: dict[Holder, list[float]] = {}
        """Measured and busy."""
        self._began = self._flushed = 0.0
        self._wear: dict[str, tuple[Json, int]] = {}
        self._news: dict[tuple[EntryKind, str], EndedEntry] = {}

    def add_samples(self, holders: Collection[Holder], samples: Mapping[str, Sample], now: float) -> bool:
        """Whether it is time to take the news."""
        if now // HOUR != self._began // HOUR or len(self._seconds) > len(holders) + _MAX_ENDED:
            self.flush(min(now, (self._began // HOUR + 1) * HOUR))
            self._seconds = {}
        if not self._seconds:
            self._began = self._flushed = now
        for slot, pod in holders:
            if (sample := samples.get(slot)) and (busy := sample.values.get(Measure.BUSY)) is not None:
                seconds = sample.time - self._sampled.get(slot, sample.time)
                if 0 < seconds <= max(self._interval * _MAX_CHECKS, _MIN_GAP_SECONDS):
                    sums = self._seconds.setdefault((slot, pod), [0, 0])
                    sums[:] = sums[0] + seconds, sums[1] + seconds * busy
        self._sampled = {slot: sample.time for slot, sample in samples.items()}
        before, self._holders = self._holders, holders
        ended = any(holder not in holders for holder in before)
        return (ended or now - self._flushed > self._interval * _CHECKS_A_FLUSH) and self.flush(now)

    def note_error_counts(self, card: Json, sample: Sample, now: float) -> None:
        """Once a day even with no change, or the history would drop it as old."""
        counts = {name.value: int(sample.values[name]) for name in _COUNTERS if name in sample.values}
        key, state = card.get("uuid") or card["slot"], (card | {"counters": counts}, int(now // (24 * HOUR)))
        if self._wear.get(key) != state:
            self._wear[key] = state
            self._news[EntryKind.WEAR, key] = EndedEntry(EntryKind.WEAR, key, now, now, state[0])

    def flush(self, now: float) -> bool:
        if self._seconds:
            sums = [[*holder, *(round(n, 3) for n in own)] for holder, own in sorted(self._seconds.items())]
            key, self._flushed = str(self._began), now
            self._news[EntryKind.BUSY, key] = EndedEntry(
                EntryKind.BUSY, key, self._began, now, {"tallies": sums}
            )
        return bool(self._seconds)

    def restart(self) -> None:
        """Begin a new span at the next count, as the times of this one are from before the clock was set."""
        self._seconds, self._wear, self._news = {}, {}, {}

    def take_entries(self) -> list[EndedEntry]:
        news, self._news = list(self._news.values()), {}
        return news
