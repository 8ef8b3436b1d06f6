"""The format of `health.json`."""

import json

import pytest

from gpuyard.kubeletplugin.health import store


def health_file(path, node):
    return store.HealthStore(path.parent, path.parent, node, ())


FAULT = {"id": "ab", "kind": "Xid", "message": "Xid 79", "since": 1.5, "epoch": "boot/7", "xid": 79}
SLOT = {
    "card": "GPU-1",
    "faults": [FAULT],
    "accepted": {"ResetRequired": 1},
    "awaitsRecovery": True,
    "wasLost": False,
    "linkErrorsAt": 0,
    "xids": {"79": 2},
    "clearedAt": 0,
}
VERSION_1 = {"version": 1, "node": "a", "slots": {"s": SLOT}}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "health.json"
    path.write_text(json.dumps(VERSION_1))
    return path


def test_version_1_is_written_back_unchanged(path):
    loaded = health_file(path, "a").read()
    health_file(path, "a").write(loaded)
    assert [fault.kind for fault in loaded.slots["s"].faults] == ["Xid"]
    assert json.loads(path.read_text()) == VERSION_1


def test_another_nodes_faults_are_not_read(path):
    assert health_file(path, "b").read().slots == {}


@pytest.mark.parametrize(
    "text", ["{", '{"version": 2}', '{"version": 1, "slots": {"s": {"faults": [{"since": NaN}]}}}']
)
def test_an_unreadable_file_is_kept_under_another_name(path, text):
    path.write_text(text)
    assert health_file(path, "a").read().slots == {}
    assert [kept.read_text() for kept in path.parent.glob("*.unreadable-*")] == [text]
