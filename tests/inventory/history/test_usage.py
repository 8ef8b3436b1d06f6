"""GPU-hours, from an agent's samples through its journal to the controller's sums."""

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

CHECK_SECONDS = 60
GPUS = {slot: {"slot": slot, "model": "H100"} for slot in "ab"}


class Node:
    """A node with the GPUs `a` and `b`, and the history that a controller keeps of it."""

    def __init__(self, folder):
        self.journal = JournalStore(folder / "journal", "node")
        self.writer = HistoryWriter(Database(folder), "id", "east")
        self.writer.register_cluster()
        self.now = 0
        self.utilization = UtilizationTracker(CHECK_SECONDS)

    def run(self, hours, allocations=(), busy=None, faults=(), ingested=True):
        """Each allocation is a slot, a pod, and the rest of its entry's data."""
        wanted = {
            EntryKind.PLACEMENT: GPUS,
            EntryKind.HOLD: {
                f"{slot} {pod}": GPUS[slot] | {"pod": pod, **more} for slot, pod, more in allocations
            },
            EntryKind.FAULT: {slot: GPUS[slot] for slot in faults},
        }
        consumers = {(slot, pod) for slot, pod, _ in allocations}
        self.journal.record(wanted, self.now)
        for _ in range(hours * HOUR // CHECK_SECONDS):
            self.now += CHECK_SECONDS
            samples = {slot: Sample(self.now, {Measure.BUSY: ratio}) for slot, ratio in (busy or {}).items()}
            if self.utilization.add_samples(consumers, samples, self.now):
                self.journal.upsert_ended(self.utilization.take_entries(), self.now)
        self.utilization.flush(self.now)
        self.journal.upsert_ended(self.utilization.take_entries(), self.now)
        self.journal.record(wanted, self.now)
        if ingested:
            self.ingest(self.writer.cursor("node"))

    def ingest(self, cursor):
        page = journal_page.parse(json.dumps(self.journal.read(*cursor, self.now)).encode())
        self.writer.ingest("node", self.writer.cursor("node"), page, self.now)

    def usage(self, since=0, until=1e9):
        return usage.gpu_hours(self.writer.database, since * HOUR, until * HOUR, ["pod"], self.now)

    def idle(self, hours):
        gpus = usage.idle_gpus(self.writer.database, hours * HOUR, 0.05, self.now)["gpus"]
        return {gpu["pod"]: gpu["verdict"] for gpu in gpus}


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    """Four hours of shared GPUs, an hour without an agent, and an hour with one pod and one fault."""
    node = Node(tmp_path_factory.mktemp("node"))
    one_claim = {"device": "gpu", "claim": "one"}
    allocations = [
        ("a", "x/half", {"portion": 0.5}),
        ("b", "y/first", one_claim),
        ("b", "y/second", one_claim),
    ]
    node.run(4, allocations, busy={"a": 0.5})
    node.now += HOUR
    node.utilization = UtilizationTracker(CHECK_SECONDS)
    node.journal.resume(node.now, 1)
    node.run(1, allocations[:1], busy={"a": 1}, faults="b")
    yield node
    node.writer.database.close()


def test_the_states_add_up_to_the_fleets_hours(shared_node):
    hours = shared_node.usage()["hours"]
    assert hours == {"allocated": 8, "free": 2.5, "out-of-service": 1, "unknown": 0.5, "fleet": 12}


def test_a_share_of_a_gpu_counts_as_that_fraction(shared_node):
    half, first, second = shared_node.usage()["rows"][:3]
    assert half["hours"] == 3
    assert first["hours"] == 2.5
    assert second["hours"] == 2.5


def test_only_measured_time_counts_as_busy(shared_node):
    half, first = shared_node.usage()["rows"][:2]
    assert half["busyHours"] == pytest.approx(1.5, abs=0.03)
    assert half["unmeasuredHours"] == pytest.approx(0.5, abs=0.03)
    assert first["busyHours"] is None


def test_the_busy_hours_of_two_periods_add_up(shared_node):
    rows = [*shared_node.usage(0, 2.5)["rows"], *shared_node.usage(2.5, 6)["rows"]]
    busy = sum(row["busyHours"] for row in rows if row.get("pod") == "half")
    assert busy == pytest.approx(shared_node.usage()["rows"][0]["busyHours"])


def test_reading_a_journal_again_counts_nothing_twice(shared_node):
    before = shared_node.usage()
    shared_node.ingest(("", 0))
    assert shared_node.usage() == before


IDLE_ALLOCATIONS = [("a", "x/idle", {}), ("b", "x/mute", {})]


@pytest.fixture
def idle_node(tmp_path):
    """The GPU `a` was busy for an hour and then idle for three. The GPU `b` reports no utilization."""
    node = Node(tmp_path)
    node.run(1, IDLE_ALLOCATIONS, busy={"a": 0.9})
    node.run(3, IDLE_ALLOCATIONS, busy={"a": 0.01})
    yield node
    node.writer.database.close()


def test_a_gpu_is_idle_only_if_it_was_measured_idle_for_the_whole_period(idle_node):
    assert idle_node.idle(2) == {"x/idle": "idle", "x/mute": "unknown"}
    assert idle_node.idle(3.5) == {"x/mute": "unknown"}
    assert idle_node.idle(5) == {}


def test_the_time_since_a_node_went_silent_is_unknown(idle_node):
    idle_node.run(2, IDLE_ALLOCATIONS, busy={"a": 0.01}, ingested=False)
    assert set(idle_node.idle(2).values()) == {"unknown"}
    hours = idle_node.usage()["hours"]
    assert hours == {"allocated": 8, "free": 0, "out-of-service": 0, "unknown": 4, "fleet": 12}


PERIODS = st.lists(st.integers(0, 30), min_size=2, max_size=2).map(sorted)
KINDS = st.sampled_from([EntryKind.HOLD, EntryKind.HOLD, EntryKind.FAULT, EntryKind.CORDON, EntryKind.GAP])


@budget(max_examples=100)
@given(st.lists(st.tuples(KINDS, PERIODS, st.sampled_from([1, 0.5, 1 / 7])), max_size=8), PERIODS)
def test_a_slots_time_shares_match_a_count_by_the_second(drawn, window):
    entries = [HistoryEntry("", "", kind, *period, {"portion": portion}) for kind, period, portion in drawn]
    gaps = [entry for entry in entries if entry.kind == EntryKind.GAP]
    of_slot = [entry for entry in entries if entry.kind != EntryKind.GAP]
    placement = HistoryEntry("", "", EntryKind.PLACEMENT, 0, None, {})
    shares = list(divide_slot_time([placement, *of_slot], gaps, *window))
    assert sum(share.seconds * share.portion for share in shares) == pytest.approx(window[1] - window[0])

    allocations = [entry for entry in entries if entry.kind == EntryKind.HOLD]
    expected = 0
    for second in range(*window):
        portions = [entry.data["portion"] for entry in allocations if entry.started <= second < entry.ended]
        expected += min(1, sum(portions))
    allocated = [share for share in shares if share.state is UsageState.ALLOCATED]
    assert sum(share.seconds * share.portion for share in allocated) == pytest.approx(expected)
