"""The journal's file: its entries, its cursor, and what happens when it is corrupt."""

import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard.api.errors import GpuyardError
from gpuyard.domain import journal as api
from gpuyard.domain.journal import EntryKind, machine_id
from gpuyard.kubeletplugin.journal.store import JournalStore

HOLD = EntryKind.HOLD


def entries(journal):
    return [(s["started"], s["ended"], s["data"]) for s in journal.read("", 0, 0)["spans"]]


def test_an_entry_stays_open_while_no_known_value_changes(tmp_path):
    journal = JournalStore(tmp_path / "journal", "node")
    uids = (None, "first", None, "first", "second")
    changes = [journal.record({HOLD: {"pod": {"uid": uid}}}, now) for now, uid in enumerate(uids)]
    assert changes == [True, True, False, False, True]
    assert entries(journal) == [(0, 4, {"uid": "first"}), (4, None, {"uid": "second"})]


def test_a_pause_is_a_gap_unless_it_was_a_handover(tmp_path):
    journal = JournalStore(tmp_path / "journal", "node")
    journal.record({}, 10)
    assert [journal.resume(now, 1) for now in (10.5, 60, 5)] == [(10, 0), (10.5, 1), (5, 1)]
    assert entries(journal) == [(10.5, 60, {"reason": "the agent was not running"})]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sets(st.sampled_from("abcd")), st.booleans()), max_size=12))
def test_a_reader_that_follows_its_cursor_always_learns_what_is_open(tmp_path_factory, steps):
    journal, known, place = (
        JournalStore(tmp_path_factory.mktemp("j") / "journal", "node", limit=2),
        {},
        ("", 0),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "PAGE_SIZE", 1)
        for now, (pods, reads) in enumerate(steps):
            journal.record({HOLD: {pod: {"pod": pod} for pod in pods}}, now)
            while reads and ((page := journal.read(*place, now))["spans"] or page["restarted"]):
                known = ({} if page["restarted"] else known) | {span["id"]: span for span in page["spans"]}
                place = page["id"], page["cursor"]
            if reads:
                assert sorted(s["data"]["pod"] for s in known.values() if s["ended"] is None) == sorted(pods)
                assert page["cursor"] == place[1]
    assert sum(ended is not None for _, ended, _ in entries(journal)) <= 2


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (None, "not a database"),
        ("PRAGMA user_version = 2", "its format is version 2"),
        ("UPDATE about SET node = 'image'", "that of the node image"),
        ("DROP TABLE spans", "no such table"),
        ("UPDATE spans SET data = '{'", "cannot be used"),
        ("UPDATE spans SET data = CAST(x'ff' AS TEXT)", "Could not decode"),
    ],
)
def test_a_file_that_cannot_be_used_is_set_aside_for_a_new_one(tmp_path, damage, complaint):
    journal = JournalStore(path := tmp_path / "journal", "node")
    journal.record({HOLD: {"": {}}}, 1)
    if damage:
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.execute(damage)
    else:
        path.write_bytes(b"x" * 5000)
    damaged = path.read_bytes()
    with pytest.raises(GpuyardError, match=complaint):
        entries(journal)
    assert entries(journal) == []
    assert [kept.read_bytes() for kept in tmp_path.glob("*.unreadable-*")] == [damaged]


@pytest.mark.parametrize(
    ("provider", "machine"),
    [
        ("aws:///us-east-1a/i-0abc", "i-0abc"),
        ("azure:///subscriptions/S/virtualMachineScaleSets/pool/virtualMachines/3", "3"),
        ("kind://docker/kind/kind-worker", "kind-worker"),
        ("oci://ocid1.instance", "ocid1.instance"),
        *((odd, None) for odd in (None, "", "plain/name", "gce://project/zone/")),
    ],
)
def test_the_machine_is_the_end_of_the_provider_id(provider, machine):
    assert machine_id(provider) == machine
