"""What one check remembers about one GPU: baselines, which are stored, and recent readings, which are not."""

from collections import defaultdict, deque
from collections.abc import Iterable
from enum import Enum, auto

from gpuyard.api.health import FaultKind
from gpuyard.domain.health import Finding

_MAX_RISES = 256


class Undecided(Enum):
    UNDECIDED = auto()


UNDECIDED = Undecided.UNDECIDED
Verdict = Finding | Undecided | None
"""None means that the readings show that the GPU does not have the finding."""


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the first finding of several causes. It is absent only if each cause is."""
    result: Verdict = None
    for verdict in verdicts:
        if verdict is not None and not isinstance(result, Finding):
            result = verdict
    return result


class Counter:
    """The recent rises of a counter. Its first value, and a fall after a reset, are no rise."""

    def __init__(self) -> None:
        self.last_rise = 0.0
        """The rise between the last two readings."""
        self._time = float("-inf")
        self._value: float | None = None
        self._rises: list[tuple[float, float, float]] = []

    def record(self, time: float, value: float) -> None:
        if time <= self._time:
            return
        self.last_rise = 0 if self._value is None else max(value - self._value, 0)
        if self.last_rise:
            self._rises = [*self._rises[1 - _MAX_RISES :], (self._time, time, self.last_rise)]
        self._time, self._value = time, value

    def rise_within(self, seconds: float) -> float:
        """Return the rise in the last `seconds`. One between readings that are further apart is prorated."""
        if not self._rises:
            return 0
        start = self._time - seconds
        self._rises = [rise for rise in self._rises if rise[1] > start]
        return sum(rise * min((end - start) / (end - began), 1) for began, end, rise in self._rises)


class CheckState:
    def __init__(self, kind: FaultKind) -> None:
        self.baselines: dict[str, float] = {}
        """The stored values of all of the GPU's checks. This check's names begin with `prefix`."""
        self.prefix = f"{kind}/"
        self.accepting = False
        """Whether a person has just cleared the finding."""
        self.counters: defaultdict[str, Counter] = defaultdict(Counter)
        self.times: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=16))
        """When things happened lately, oldest first."""
        self._held: dict[str, tuple[float, Finding | Undecided]] = {}
        self._changes: dict[str, tuple[bool, bool | None, float]] = {}

    def names(self, beginning: str) -> list[str]:
        """Return the rest of each baseline's name that has this beginning."""
        prefix = self.prefix + beginning
        return [name.removeprefix(prefix) for name in self.baselines if name.startswith(prefix)]

    def highest(self, name: str, value: float) -> float:
        """Return the highest value since the card came into its slot, or since the finding was cleared."""
        key = self.prefix + name
        self.baselines[key] = max(value, self.baselines.get(key, value))
        return self.baselines[key]

    def exceeds_accepted(self, name: str, level: float, *, accepts_first: bool = False) -> bool:
        """Return whether the level is above 0, or above that at which a person cleared the finding.

        The accepted level follows the level down, so that new errors after a reset count again.
        """
        key = f"{self.prefix}accepted/{name}"
        accepted = (
            level if self.accepting else min(level, self.baselines.get(key, level if accepts_first else 0))
        )
        if accepted or accepts_first:
            self.baselines[key] = accepted
        else:
            self.baselines.pop(key, None)
        return level > accepted

    def duration(self, name: str, condition: bool, time: float) -> tuple[float, bool]:
        """Return for how long the condition has been as it is, and whether a reading showed it change."""
        current, before, since = self._changes.get(name, (None, None, time))
        if condition != current:
            before, since = current, time
            self._changes[name] = condition, before, since
        return time - since, before is not None

    def forget_duration(self, name: str) -> None:
        self._changes.pop(name, None)

    def is_open(self, cause: str) -> bool:
        """Return whether `hold` has a finding for this cause, which an earlier agent may have raised."""
        return f"{self.prefix}open/{cause}" in self.baselines

    def hold(self, cause: str, finding: Finding | None, time: float, seconds: float) -> Verdict:
        """Keep a finding until its cause has been absent for `seconds`. A new agent starts that wait anew."""
        key = f"{self.prefix}open/{cause}"
        if finding:
            self.baselines[key] = 1
            self._held[cause] = time, finding
            return finding
        if key not in self.baselines:
            return None
        last_seen, held = self._held.setdefault(cause, (time, UNDECIDED))
        if time - last_seen < seconds:
            return held
        del self.baselines[key], self._held[cause]
        return None
