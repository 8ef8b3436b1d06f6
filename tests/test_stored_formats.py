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
from gpuyard.api.gpuhealthrecord.status import HealthRecord
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, VALIDATION_ANNOTATION
from gpuyard.cli.kubectl.commands.migrate import saved_state
from gpuyard.controller.clusterpolicy.namespace_labels import label_patch
from gpuyard.controller.gpuremediation.breaker import parse_breaker
from gpuyard.controller.history.backup.location_list import BackupList
from gpuyard.domain import node_annotations
from gpuyard.inventory.history import queries, usage
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.outbox import Outbox
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kubeletplugin.checkpoint import file
from gpuyard.kubeletplugin.checkpoint.claim_store import ClaimStore
from gpuyard.kubeletplugin.discovery import identity_cache
from gpuyard.kubeletplugin.health.kernel_log import cursor
from gpuyard.kubeletplugin.journal.store import JournalStore
from gpuyard.kubeletplugin.physicalgpu import custom_labels
from gpuyard.kubeletplugin.pods.event_reporter import load_reported, save_reported
from gpuyard.kubeletplugin.storage.undo_log import UndoLog
from gpuyard.simulator.host import SimulatedHost
from gpuyard.vendors.nvidia.hardware.mps import supervisor
from tests.kubeletplugin.health.test_store import health_file
from tests.samples import SAMPLES

NODE, SERIAL, SAMPLE_TIME = "node-0", "0012345678901", 1_790_000_000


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
        (
            "health-with-warnings.json",
            lambda path: health_file(path, NODE).write(health_file(path, NODE).read()),
        ),
        ("kernel-log.json", lambda path: cursor.save(path, cursor.load(path))),
        ("pod-events.json", lambda path: save_reported(path, load_reported(path))),
    ],
)
def test_a_state_file_loses_nothing_when_it_is_rewritten(state, name, rewrite):
    rewrite(state / name)
    assert json.loads((state / name).read_text()) == json.loads((SAMPLES / "agent" / name).read_text())


def test_custom_labels_are_read_on_their_machine_under_any_name(state):
    path, machine = state / custom_labels.FILE_NAME, ["6f1c2a52-0b7e-4c1d-9a55-3e2f8d7b1c04"]
    wanted = {SLOTS[0]: {"gpuyard.dev/exclude": "true", "tier": "gold"}}
    assert custom_labels.load(path, NODE, []) == custom_labels.load(path, "renamed", machine) == wanted


def test_custom_labels_are_not_read_on_another_machine(state):
    assert custom_labels.load(state / custom_labels.FILE_NAME, "clone", ["another"]) == {}


def test_the_list_of_backups_names_each_place():
    async def get_config_map(_):
        return {"data": {"backups.json": (SAMPLES / "controller/backups.json").read_text()}}

    backups = BackupList(SimpleNamespace(get_or_none=get_config_map), "gpuyard")
    asyncio.run(backups.read())
    assert list(map(str, backups.locations)) == ["the node node-0", "the claim gpuyard-history-backup"]


def test_an_open_circuit_breaker_stays_open_with_its_cause():
    state = parse_breaker((SAMPLES / "controller/remediation-circuit-breaker.json").read_text())
    assert (state.cause, state.resumed) == ("GPUs failed on 2 of 2 nodes", SAMPLE_TIME)


def test_a_health_record_loses_nothing_when_it_is_rewritten():
    status = json.loads((SAMPLES / "resources/gpuhealthrecords.json").read_text())["status"]
    assert HealthRecord.model_validate(status).to_status() == status


def test_the_undo_log_has_each_kind_of_change(state):
    changes = [(change.kind, change.detail) for change in UndoLog(state, NVIDIA).all()]
    assert changes == [("tuned", "mode"), ("made", ""), ("rebound", "nvidia")]


def test_a_lost_checkpoint_is_rebuilt_from_a_cdi_file(state):
    (state / "checkpoint.json").unlink()
    (claim,) = ClaimStore(state, state / "cdi", list, lambda *_: None).claims().values()
    assert claim.uid == "uid-2"
    assert [(device.name, device.vfio) for device in claim.devices] == [(f"{GPU[2]}-vfio", 1)]


def test_the_journal_has_every_kind_of_span(state):
    page = JournalStore(restored(state / "journal.sql", state / "journal.db"), NODE).read("", 0, SAMPLE_TIME)
    assert sorted(span["kind"] for span in page["spans"]) == [
        *("busy", "census", "cordon", "fault", "gap", "hold", "placement", "wear")
    ]


class TestHistory:
    NOW = SAMPLE_TIME + 7200

    @pytest.fixture
    def database(self, tmp_path):
        restored(SAMPLES / "controller/history.sql", tmp_path / "history.db")
        with closing(Database(tmp_path)) as database:
            yield database

    def test_it_has_its_cursor(self, database):
        assert HistoryWriter(database, "cluster-1", "east").cursor(NODE)[1] == 9

    def test_it_has_its_timeline(self, database):
        entries = queries.history(database, "gpu", SERIAL, 0, self.NOW)["entries"]
        assert {entry["kind"] for entry in entries} == {"placement", "hold", "fault", "cordon", "gap"}

    def test_it_has_its_hours(self, database):
        used = usage.gpu_hours(database, 0, self.NOW, ["workload"], self.NOW)["rows"][0]
        assert used["workload"] == "Job/train"
        assert used["hours"] == 0.5
        assert used["busyHours"] == 0.25

    def test_it_has_its_outbox(self, database):
        (batch,) = Outbox(database, "cluster-1", "log").oldest(9).values()
        assert [(record["machine"], record["gpu"]) for record in batch.records()] == [("i-0abc", SERIAL)]


def test_the_annotations_lose_nothing():
    annotations = json.loads((SAMPLES / "controller/annotations.json").read_text())
    node = {"metadata": {"annotations": annotations, "labels": {"a": "b"}, "resourceVersion": "1"}}
    written = {
        MAINTENANCE_ANNOTATION: node_annotations.to_annotation(
            node_annotations.parse_maintenance_state(annotations[MAINTENANCE_ANNOTATION])
        ),
        VALIDATION_ANNOTATION: node_annotations.to_annotation(
            node_annotations.parse_validation(annotations[VALIDATION_ANNOTATION])
        ),
    }
    assert {key: json.loads(text) for key, text in written.items()} == {
        key: json.loads(annotations[key]) for key in written
    }
    assert label_patch(node, {})["metadata"]["labels"] == {"a": None}


def saved_migration(folder):
    annotations = json.loads((folder / "controller/annotations.json").read_text())
    return annotations, saved_state.SavedState.of({"metadata": {"name": NODE, "annotations": annotations}})


def test_a_migration_of_version_1_keeps_its_labels_and_its_time_and_goes_on_to_dra():
    annotations, saved = saved_migration(SAMPLES)
    stored = json.loads(annotations[saved_state.ANNOTATION])
    rewritten = json.loads(saved_state.annotation_patch(saved)[saved_state.ANNOTATION])
    assert rewritten.items() >= (stored | {"version": 2, "target": "dra", "step": "starting"}).items()


def test_a_migration_of_version_2_loses_nothing_when_it_is_rewritten():
    annotations, saved = saved_migration(SAMPLES.with_name("v2"))
    rewritten = saved_state.annotation_patch(saved)[saved_state.ANNOTATION]
    assert json.loads(rewritten) == json.loads(annotations[saved_state.ANNOTATION])


@pytest.fixture
def host(tmp_path):
    (folder := tmp_path / "old/.simulator").mkdir(parents=True)
    shutil.copy(SAMPLES / "node/machine.json", folder)
    return SimulatedHost.create(tmp_path / "new", SimulatedHost(folder.parent).machine)


def test_a_simulated_host_of_version_2_keeps_its_faults(tmp_path):
    (folder := tmp_path / "old/.simulator").mkdir(parents=True)
    sample = shutil.copy(SAMPLES.with_name("v2") / "node/machine.json", folder)
    host = SimulatedHost.create(tmp_path / "new", SimulatedHost(folder.parent).machine)
    assert json.loads((host.root / ".simulator/machine.json").read_text()) == json.loads(
        Path(sample).read_text()
    )


def test_a_simulated_host_is_built_again(host):
    assert [(card.address, card.driver) for card in host.machine.cards] == [
        (SLOTS[0], "nvidia"),
        (SLOTS[1], "i915"),
    ]


def test_an_mps_order_is_carried_out(host, tmp_path):
    (pipe := tmp_path / "group/pipe").mkdir(parents=True)
    shutil.copy(SAMPLES / "node/order.json", pipe.parent)
    daemon = supervisor._Daemon(pipe.parent, Path(host.root, "usr/bin"), 60)
    daemon.start_or_check()
    assert "set_default_active_thread_percentage 50" in (pipe / "control").read_text()
    daemon.stop()
