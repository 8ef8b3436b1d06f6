"""What a release has stored opens whole. A sample is never edited: a new format gets a folder of its own."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import GPU, NVIDIA, SLOTS
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, VALIDATION_ANNOTATION
from gpuyard.cli.kubectl.commands.migrate import saved_state
from gpuyard.controller.clusterpolicy.namespace_labels import label_patch
from gpuyard.controller.history.backup.location_list import BackupList
from gpuyard.domain import node_annotations
from gpuyard.inventory.history import queries, usage
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.outbox import Outbox
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kubeletplugin.checkpoint import file
from gpuyard.kubeletplugin.checkpoint.claim_store import ClaimStore
from gpuyard.kubeletplugin.discovery import identity_cache
from gpuyard.kubeletplugin.journal.store import JournalStore
from gpuyard.kubeletplugin.physicalgpu import custom_labels
from gpuyard.kubeletplugin.storage.undo_log import UndoLog
from gpuyard.simulator.host import SimulatedHost
from gpuyard.vendors.nvidia.hardware.mps import supervisor
from tests.kubeletplugin.health.test_rules import health_file
from tests.samples import SAMPLES

NODE, SERIAL, THEN = "node-0", "0012345678901", 1_790_000_000


@pytest.fixture
def state(tmp_path):
    return shutil.copytree(SAMPLES / "agent", tmp_path / "state")


def restored(dump, path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(dump.read_text())
    return path


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("checkpoint.json", lambda path: file.save(path, file.load(path))),
        ("cards.json", lambda path: identity_cache.save(path, NODE, identity_cache.load(path, NODE))),
        ("health.json", lambda path: health_file(path, NODE).write(health_file(path, NODE).read())),
    ],
)
def test_a_state_file_loses_nothing_when_it_is_read_and_written(state, name, rewrite):
    rewrite(state / name)
    assert json.loads((state / name).read_text()) == json.loads((SAMPLES / "agent" / name).read_text())


def test_custom_labels_are_read_on_their_machine_under_any_name_and_not_on_another(state):
    path, machine = state / custom_labels.FILE_NAME, ["6f1c2a52-0b7e-4c1d-9a55-3e2f8d7b1c04"]
    wanted = {SLOTS[0]: {"gpuyard.dev/exclude": "true", "tier": "gold"}}
    assert custom_labels.load(path, NODE, []) == custom_labels.load(path, "renamed", machine) == wanted
    assert custom_labels.load(path, "clone", ["another"]) == {}


def test_the_list_of_backups_names_each_place():
    async def find(_):
        return {"data": {"backups.json": (SAMPLES / "controller/backups.json").read_text()}}

    backups = BackupList(SimpleNamespace(find=find), "gpuyard")
    asyncio.run(backups.read())
    assert list(map(str, backups.locations)) == ["the node node-0", "the claim gpuyard-history-backup"]


def test_the_alterations_and_a_cdi_file_still_say_who_has_what(state):
    assert [(own.kind, own.detail) for own in UndoLog(state, NVIDIA).all()] == [
        *(("tuned", "mode"), ("made", ""), ("rebound", "nvidia"))
    ]
    (state / "checkpoint.json").unlink()
    (hold,) = ClaimStore(state, state / "cdi", list, lambda *_: None).claims().values()
    assert (hold.uid, [(own.name, own.vfio) for own in hold.devices]) == ("uid-2", [(f"{GPU[2]}-vfio", 1)])


def test_the_journal_has_every_kind_of_span(state):
    page = JournalStore(restored(state / "journal.sql", state / "journal.db"), NODE).read("", 0, THEN)
    assert sorted(span["kind"] for span in page["spans"]) == [
        *("busy", "census", "cordon", "fault", "gap", "hold", "placement", "wear")
    ]


def test_the_history_has_its_cursor_timeline_hours_and_outbox(tmp_path):
    restored(SAMPLES / "controller/history.sql", tmp_path / "history.db")
    with closing(Database(tmp_path)) as database:
        now = THEN + 7200
        assert HistoryWriter(database, "cluster-1", "east").cursor(NODE)[1] == 9
        entries = queries.history(database, "gpu", SERIAL, 0, now)["entries"]
        assert {entry["kind"] for entry in entries} == {"placement", "hold", "fault", "cordon", "gap"}
        used = usage.gpu_hours(database, 0, now, ["workload"], now)["rows"][0]
        assert (used["workload"], used["hours"], used["busyHours"]) == ("Job/train", 0.5, 0.25)
        (batch,) = Outbox(database, "cluster-1", "log").oldest(9).values()
        assert [(own["machine"], own["gpu"]) for own in batch.records()] == [("i-0abc", SERIAL)]


def test_the_annotations_lose_nothing():
    notes = json.loads((SAMPLES / "controller/annotations.json").read_text())
    holder = {"metadata": {"annotations": notes, "labels": {"a": "b"}, "resourceVersion": "1"}}
    written = {
        MAINTENANCE_ANNOTATION: node_annotations.to_annotation(
            node_annotations.parse_maintenance_state(notes[MAINTENANCE_ANNOTATION])
        ),
        VALIDATION_ANNOTATION: node_annotations.to_annotation(
            node_annotations.parse_validation(notes[VALIDATION_ANNOTATION])
        ),
        **saved_state.annotation_patch(saved_state.SavedState.of(holder)),
    }
    assert {key: json.loads(text) for key, text in written.items()} == {
        key: json.loads(notes[key]) for key in written
    }
    assert label_patch(holder, {})["metadata"]["labels"] == {"a": None}


def test_a_simulated_host_is_built_again_and_an_mps_order_is_carried_out(tmp_path):
    (folder := tmp_path / "old/.simulator").mkdir(parents=True)
    shutil.copy(SAMPLES / "node/machine.json", folder)
    host = SimulatedHost.create(tmp_path / "new", SimulatedHost(folder.parent).machine)
    assert [(card.address, card.driver) for card in host.machine.cards] == [
        (SLOTS[0], "nvidia"),
        (SLOTS[1], "i915"),
    ]

    (pipe := tmp_path / "group/pipe").mkdir(parents=True)
    shutil.copy(SAMPLES / "node/order.json", pipe.parent)
    daemon = supervisor._Daemon(pipe.parent, Path(host.root, "usr/bin"), 60)
    daemon.tend()
    assert "set_default_active_thread_percentage 50" in (pipe / "control").read_text()
    daemon.stop()
