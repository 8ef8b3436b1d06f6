"""GPU-hours, from an agent's tally through its journal to the controller's sums."""

import json

import pytest
from hypothesis import given
from hypothesis import settings as budget
from hypothesis import strategies as st

from gpuyard.domain.journal import HOUR, EntryKind
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.inventory.history import journal_page, usage
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.time_shares import UsageState, divide_slot_time
from gpuyard.inventory.history.timeline import HistoryEntry
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kubeletplugin.journal.store import JournalStore
from gpuyard.kubeletplugin.journal.utilization import UtilizationTracker

CHECK = 60
CARDS = {slot: {"slot": slot, "model": "H100"} for slot in "ab"}


class Node:
    def __init__(self, folder):
        self.journal, self.scribe = (
            JournalStore(folder / "journal", "node"),
            HistoryWriter(Database(folder), "id", "east"),
        )
        self.scribe.register_cluster()
        self.now, self.tally = 0, UtilizationTracker(CHECK)

    def run(self, hours, holds=(), busy=None, faults=(), heard=True):
        """Each hold is a slot, a pod and its further data."""
        wanted = {
            EntryKind.PLACEMENT: CARDS,
            EntryKind.HOLD: {
                f"{slot} {pod}": CARDS[slot] | {"pod": pod, **more} for slot, pod, more in holds
            },
            EntryKind.FAULT: {slot: CARDS[slot] for slot in faults},
        }
        self.journal.record(wanted, self.now)
        for self.now in range(self.now + CHECK, self.now + round(hours * HOUR) + 1, CHECK):  # noqa: B020
            samples = {slot: Sample(self.now, {Measure.BUSY: own}) for slot, own in (busy or {}).items()}
            if self.tally.add_samples({hold[:2] for hold in holds}, samples, self.now):
                self.journal.upsert_ended(self.tally.take_entries(), self.now)
        self.tally.flush(self.now)
        self.journal.upsert_ended(self.tally.take_entries(), self.now)
        self.journal.record(wanted, self.now)
        if heard:
            self.pull(self.scribe.cursor("node"))

    def pull(self, start):
        read = journal_page.parse(json.dumps(self.journal.read(*start, self.now)).encode())
        self.scribe.ingest("node", self.scribe.cursor("node"), read, self.now)

    def usage(self, since=0, until=1e9, by=("pod",)):
        return usage.gpu_hours(self.scribe.database, since * HOUR, until * HOUR, by, self.now)

    def idle(self, hours):
        return {
            own["pod"]: own["verdict"]
            for own in usage.idle_gpus(self.scribe.database, hours * HOUR, 0.05, self.now)["gpus"]
        }


@pytest.fixture
def node(tmp_path):
    yield (node := Node(tmp_path))
    node.scribe.database.close()


def test_shares_are_fractions_and_a_restart_or_a_second_reading_counts_nothing_twice(node):
    together = {"device": "gpu", "claim": "one"}
    holds = [("a", "x/half", {"portion": 0.5}), ("b", "y/first", together), ("b", "y/second", together)]
    node.run(4, holds, busy={"a": 0.5})
    node.now, node.tally = node.now + HOUR, UtilizationTracker(CHECK)
    node.journal.resume(node.now, 1)
    node.run(1, holds[:1], busy={"a": 1}, faults="b")
    before = node.usage()
    node.pull(("", 0))
    assert node.usage() == before

    assert before["hours"] == {"allocated": 8, "free": 2.5, "out-of-service": 1, "unknown": 0.5, "fleet": 12}
    half, first, second = before["rows"][:3]
    assert (half["hours"], first["hours"], second["hours"], first["busyHours"]) == (3, 2.5, 2.5, None)
    assert (half["busyHours"], half["unmeasuredHours"]) == pytest.approx((1.5, 0.5), abs=0.03)
    parts = [node.usage(*window)["rows"] for window in ((0, 2.5), (2.5, 6))]
    busy = sum(row["busyHours"] for rows in parts for row in rows if row.get("pod") == "half")
    assert busy == pytest.approx(half["busyHours"])


def test_a_silent_node_is_unknown_and_so_is_a_gpu_with_no_telemetry(node):
    holds = [("a", "x/idle", {}), ("b", "x/mute", {})]
    node.run(1, holds, busy={"a": 0.9})
    node.run(3, holds, busy={"a": 0.01})
    assert (node.idle(2), node.idle(3.5), node.idle(5)) == (
        {"x/idle": "idle", "x/mute": "unknown"},
        {"x/mute": "unknown"},
        {},
    )
    node.run(2, holds, busy={"a": 0.01}, heard=False)
    assert set(node.idle(2).values()) == {"unknown"}
    assert node.usage()["hours"] == {
        "allocated": 8,
        "free": 0,
        "out-of-service": 0,
        "unknown": 4,
        "fleet": 12,
    }


TIMES = st.lists(st.integers(0, 30), min_size=2, max_size=2).map(sorted)
KINDS = st.sampled_from([EntryKind.HOLD, EntryKind.HOLD, EntryKind.FAULT, EntryKind.CORDON, EntryKind.GAP])


@budget(max_examples=100)
@given(st.lists(st.tuples(KINDS, TIMES, st.sampled_from([1, 0.5, 1 / 7])), max_size=8), TIMES)
def test_a_slots_parts_add_up_to_its_time_and_match_a_count_by_the_second(drawn, window):
    spans = [HistoryEntry("", "", kind, *times, {"portion": portion}) for kind, times, portion in drawn]
    gaps = [span for span in spans if span.kind == EntryKind.GAP]
    own = [
        HistoryEntry("", "", EntryKind.PLACEMENT, 0, None, {}),
        *(span for span in spans if span.kind != EntryKind.GAP),
    ]
    parts = list(divide_slot_time(own, gaps, *window))
    assert sum(part.seconds * part.portion for part in parts) == pytest.approx(window[1] - window[0])
    held = (
        min(
            1,
            sum(
                s.data["portion"] for s in spans if s.kind == EntryKind.HOLD and s.started <= second < s.ended
            ),
        )
        for second in range(*window)
    )
    assert sum(p.seconds * p.portion for p in parts if p.state is UsageState.ALLOCATED) == pytest.approx(
        sum(held)
    )
