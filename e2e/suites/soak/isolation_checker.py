"""Looks into the running containers for who has which GPU. It trusts nothing that gpuyard keeps."""

import time
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from threading import Event, Thread
from typing import NamedTuple

from e2e.sandbox.process_usage import process_tree
from e2e.suites.soak.traffic import MARK


class GpuConsumer(NamedTuple):
    pod: str
    cards: frozenset
    instances: frozenset

    @property
    def kind(self):
        return self.pod.rpartition("-")[0]

    def clashes_with(self, other):
        kinds = {self.kind, other.kind}
        if self.pod == other.pod or "admin" in kinds or kinds == {"shared"} or not self.cards & other.cards:
            return False
        return not (self.instances and other.instances) or bool(self.instances & other.instances)


class IsolationChecker:
    def __init__(self, rigs):
        self.clashes, self.seen = set(), {}
        """The second has, for each pod, its node and when it was first seen with a GPU."""
        self._rigs, self._stop, self._thread = rigs, Event(), Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        assert self._thread.is_alive()
        self._stop.set()
        self._thread.join()

    def _run(self):
        while not self._stop.wait(0.4):
            for rig in self._rigs:
                found = dict(_holders(rig))
                for holder in (own for own in found.values() if own.cards and own.kind != "admin"):
                    self.seen.setdefault(holder.pod, (rig.node.name, time.time()))
                for pids in combinations(found, 2):
                    # Both must outlive the look at the other.
                    if found[pids[0]].clashes_with(found[pids[1]]) and all(map(_pod_of, pids)):
                        self.clashes.add(tuple(found[pid] for pid in pids))


def _holders(rig):
    for pid in process_tree(rig.node.space.pid):
        if pod := _pod_of(pid):
            with suppress(OSError):
                dev, minors = (
                    Path(f"/proc/{pid}/root/dev"),
                    {int(c.address[5:7], 16) << 8: c.minor for c in rig.cards},
                )
                cards = {path.name for pattern in ("nvidia[0-9]*", "dri/card*") for path in dev.glob(pattern)}
                cards |= {f"nvidia{minors[int(path.name)]}" for path in dev.glob("vfio/[0-9]*")}  # By group.
                yield (
                    pid,
                    GpuConsumer(
                        pod, frozenset(cards), frozenset(path.name for path in dev.glob("nvidia-caps/*"))
                    ),
                )


def _pod_of(pid):
    with suppress(OSError):
        last = Path(f"/proc/{pid}/cmdline").read_text().rstrip("\0").rpartition("\0")[2]
        return last.removeprefix(MARK) if last.startswith(MARK) else None
    return None
