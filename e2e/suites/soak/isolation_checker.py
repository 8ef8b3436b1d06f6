"""Looks into the running containers to see which has which GPU. It trusts none of gpuyard's own records."""

import time
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from threading import Event, Thread
from typing import NamedTuple

from e2e.sandbox.process_usage import process_tree
from e2e.suites.soak.traffic import POD_MARKER


class GpuConsumer(NamedTuple):
    pod: str
    gpus: frozenset
    mig_instances: frozenset

    @property
    def kind(self):
        return self.pod.rpartition("-")[0]

    def conflicts_with(self, other):
        """Say whether the two pods have a GPU or a MIG instance that they should not share."""
        kinds = {self.kind, other.kind}
        if self.pod == other.pod or "admin" in kinds or kinds == {"shared"} or not self.gpus & other.gpus:
            return False
        if self.mig_instances and other.mig_instances:
            return bool(self.mig_instances & other.mig_instances)
        return True


class IsolationChecker:
    """Checks the nodes in a thread, for as long as its `with` block lasts."""

    def __init__(self, nodes):
        self.conflicts = set()
        self.seen = {}
        """For each pod, its node and the time at which it was first seen with a GPU."""
        self._nodes = nodes
        # A GPU that is passed through shows as its IOMMU group, which the simulator derives from its bus.
        self._minors_by_group = {
            node.name: {int(card.address[5:7], 16) << 8: card.minor for card in node.host.machine.cards}
            for node in nodes
        }
        self._stop = Event()
        self._thread = Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        assert self._thread.is_alive()
        self._stop.set()
        self._thread.join()

    def _run(self):
        while not self._stop.wait(0.4):
            for node in self._nodes:
                self._check(node)

    def _check(self, node):
        consumers = dict(self._consumers_by_pid(node))
        for consumer in consumers.values():
            if consumer.gpus and consumer.kind != "admin":
                self.seen.setdefault(consumer.pod, (node.name, time.time()))
        for first, second in combinations(consumers, 2):
            # If both still run, then they have had the GPU at the same time.
            if consumers[first].conflicts_with(consumers[second]) and _pod_of(first) and _pod_of(second):
                self.conflicts.add((consumers[first], consumers[second]))

    def _consumers_by_pid(self, node):
        minors = self._minors_by_group[node.name]
        for pid in process_tree(node.sandbox.space.pid):
            pod = _pod_of(pid)
            if not pod:
                continue
            dev = Path(f"/proc/{pid}/root/dev")
            with suppress(OSError):  # The container may end at any time.
                gpus = {path.name for pattern in ("nvidia[0-9]*", "dri/card*") for path in dev.glob(pattern)}
                gpus |= {f"nvidia{minors[int(path.name)]}" for path in dev.glob("vfio/[0-9]*")}
                instances = {path.name for path in dev.glob("nvidia-caps/*")}
                yield pid, GpuConsumer(pod, frozenset(gpus), frozenset(instances))


def _pod_of(pid):
    """Return the name of the pod whose main process this is, or None."""
    try:
        last_argument = Path(f"/proc/{pid}/cmdline").read_text().rstrip("\0").rpartition("\0")[2]
    except OSError:
        return None
    return last_argument.removeprefix(POD_MARKER) if last_argument.startswith(POD_MARKER) else None
