"""Adds up, hour by hour, how busy each pod's GPUs are, and keeps each GPU's last error counts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gpuyard.api.json_types import Json
from gpuyard.domain.journal import HOUR, EntryKind
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.kubeletplugin.journal.store import EndedEntry

Consumer = tuple[str, str]
"""A GPU's PCI address, and a pod that uses the GPU."""

_CHECKS_PER_FLUSH = 30
# The time between two samples counts as measured only up to the longer of these two limits. The second
# is there because an agent in the mode `none` samples only twice a minute, however short the interval.
_MAX_CHECKS_BETWEEN_SAMPLES = 3
_MAX_SECONDS_BETWEEN_SAMPLES = 60
# A new entry begins once this many of the current entry's pods have ended, which bounds its size.
_MAX_ENDED_CONSUMERS = 128
_ERROR_COUNTERS = [
    *(measure for measure in Measure if measure.startswith(("ecc_", "rows_", "pages_", "remap_"))),
    Measure.PCIE_REPLAYS,
    Measure.LINK_FLIT_ERRORS,
    Measure.LINK_DATA_ERRORS,
    Measure.LINK_REPLAYS,
    Measure.LINK_RECOVERIES,
]


@dataclass
class _Seconds:
    measured: float = 0
    busy: float = 0


class UtilizationTracker:
    """The current hour's entry is written again as it grows, so a crash loses only the last few minutes."""

    def __init__(self, check_interval: float) -> None:
        self.partition_shares: Mapping[Consumer, Mapping[int, float]] = {}
        """For a pod on a partitioned GPU, the fraction of the GPU that it has in each partition."""
        self._check_interval = check_interval
        self._sample_times: dict[str, float] = {}
        self._consumers: Collection[Consumer] = ()
        self._seconds: dict[Consumer, _Seconds] = {}
        self._entry_started = 0.0
        self._flushed_at = 0.0
        self._last_error_counts: dict[str, tuple[Json, int]] = {}
        """By GPU, the data that was last written and the day on which it was."""
        self._unwritten: dict[tuple[EntryKind, str], EndedEntry] = {}

    def add_samples(self, consumers: Collection[Consumer], samples: Mapping[str, Sample], now: float) -> bool:
        """Count one health check, and return whether the entries should now be written."""
        hour = self._entry_started // HOUR
        if now // HOUR != hour or len(self._seconds) > len(consumers) + _MAX_ENDED_CONSUMERS:
            self.flush(min(now, (hour + 1) * HOUR))
            self._seconds = {}
        if not self._seconds:
            self._entry_started = self._flushed_at = now
        for consumer in consumers:
            self._add_sample(consumer, samples.get(consumer[0]))
        self._sample_times = {address: sample.time for address, sample in samples.items()}
        a_consumer_ended = any(consumer not in consumers for consumer in self._consumers)
        self._consumers = consumers
        if a_consumer_ended or now - self._flushed_at > self._check_interval * _CHECKS_PER_FLUSH:
            self.flush(now)
            return bool(self._seconds)
        return False

    def note_error_counts(self, gpu_fields: Json, sample: Sample, now: float) -> None:
        """Make an entry when the counts change, and once a day regardless, or the history would prune it."""
        counts = {name.value: int(sample.values[name]) for name in _ERROR_COUNTERS if name in sample.values}
        data = gpu_fields | {"counters": counts}
        key = gpu_fields.get("uuid") or gpu_fields["slot"]
        day = int(now // (24 * HOUR))
        if self._last_error_counts.get(key) != (data, day):
            self._last_error_counts[key] = (data, day)
            self._unwritten[EntryKind.WEAR, key] = EndedEntry(EntryKind.WEAR, key, now, now, data)

    def flush(self, now: float) -> None:
        """Put the sums so far among the entries that `take_entries` returns."""
        if not self._seconds:
            return
        tallies = [
            [address, pod, round(seconds.measured, 3), round(seconds.busy, 3)]
            for (address, pod), seconds in sorted(self._seconds.items())
        ]
        key = str(self._entry_started)
        self._unwritten[EntryKind.BUSY, key] = EndedEntry(
            EntryKind.BUSY, key, self._entry_started, now, {"tallies": tallies}
        )
        self._flushed_at = now

    def restart(self) -> None:
        """Drop the current entry, whose times are from before the journal's clock was corrected."""
        self._seconds = {}
        self._last_error_counts = {}
        self._unwritten = {}

    def take_entries(self) -> list[EndedEntry]:
        entries = list(self._unwritten.values())
        self._unwritten = {}
        return entries

    def _add_sample(self, consumer: Consumer, sample: Sample | None) -> None:
        if not sample:
            return
        shares = self.partition_shares.get(consumer)
        busy = sample.mean_activity(shares) if shares else sample.values.get(Measure.BUSY)
        if busy is None:
            return
        elapsed = sample.time - self._sample_times.get(consumer[0], sample.time)
        limit = max(self._check_interval * _MAX_CHECKS_BETWEEN_SAMPLES, _MAX_SECONDS_BETWEEN_SAMPLES)
        if 0 < elapsed <= limit:
            seconds = self._seconds.setdefault(consumer, _Seconds())
            seconds.measured += elapsed
            seconds.busy += elapsed * busy
