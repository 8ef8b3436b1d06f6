"""The checkpoint and the CDI files stay consistent, whatever is damaged and wherever the agent dies."""

import json
import os
import shutil
import tempfile
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from gpuyard.domain.container_edits import ContainerEdits, DeviceNode
from gpuyard.kubeletplugin.allocations import PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.cdi import specs
from gpuyard.kubeletplugin.checkpoint.claim_store import ClaimStore
from gpuyard.kubeletplugin.storage import atomic
from tests.support import crash_injector

DRIVER = "gpu.nvidia.com"

VERSION_1 = """{"version": 1, "claims": [{"driver": "gpu.nvidia.com", "uid": "a", "namespace": "ns",
"name": "a", "devices": [{"name": "gpu-0", "admin": false, "uuid": "GPU-0"}]}]}"""


def claim(uid, *gpus, admin=False, driver=DRIVER):
    prepared = PreparedClaim(
        driver, uid, "ns", uid, tuple(PreparedDevice(f"gpu-{n}", admin, f"GPU-{n}") for n in gpus)
    )
    edits = [ContainerEdits((DeviceNode(f"/dev/nvidia{n}", 195, n),)) for n in gpus]
    return prepared, specs.render_claim_spec(
        prepared.key, ContainerEdits(), zip(prepared.devices, edits, strict=True)
    )


class Node:
    def __init__(self, folder):
        self.checkpoint = folder / "state/checkpoint.json"
        self.cdi = folder / "cdi"
        self.warnings = []
        self.kubelet_claims = []
        self.store = ClaimStore(folder / "state", self.cdi, lambda: self.kubelet_claims, self._warn)

    def occupied(self):
        return {prepared.uid: prepared.occupied for prepared in self.store.claims().values()}

    def specs(self):
        """Return the specs that the runtime would load, by claim."""
        return {path.stem.partition("_")[2]: json.loads(path.read_text()) for path in self.cdi.glob("*.json")}

    def _warn(self, reason, _message):
        self.warnings.append(reason)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def killed_during(action, lines):
    """Run `action` in a child that dies by SIGKILL after `lines` lines. Return False if it finished first."""
    pid = os.fork()
    if not pid:
        try:
            crash_injector.crash_after_lines(lines)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -9)
    return bool(status)


def test_a_prepared_gpu_is_refused_to_a_second_claim_but_not_to_an_administrator(node):
    refused = node.store.prepare(
        [claim("a", 0), claim("b", 1, 0), claim("c", 0, 1, admin=True), claim("d", 1)]
    )
    assert list(refused) == [(DRIVER, "b")]
    assert node.specs().keys() == {"a", "c", "d"}


def test_each_driver_has_its_own_part_of_a_mixed_claim(node):
    node.store.prepare([claim("a", 0), claim("a", 0, driver="gpu.intel.com")])
    node.store.unprepare({(DRIVER, "a")})
    assert list(node.store.claims()) == [("gpu.intel.com", "a")]
    assert [spec["kind"] for spec in node.specs().values()] == ["gpuyard.gpu.intel.com/claim"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_of_the_checkpoint_opens(node, encoding):
    node.checkpoint.parent.mkdir()
    node.checkpoint.write_text(VERSION_1, encoding)
    assert list(node.store.claims().values()) == [claim("a", 0)[0]]
    assert node.warnings == []


def test_a_later_releases_fields_survive_our_writes(node):
    document = json.loads(VERSION_1)
    document["new"] = document["claims"][0]["new"] = document["claims"][0]["devices"][0]["new"] = [1]
    node.checkpoint.parent.mkdir()
    node.checkpoint.write_text(json.dumps(document))
    node.store.prepare([claim("a", 0), claim("b", 1)])
    node.store.unprepare({(DRIVER, "b")})
    assert json.loads(node.checkpoint.read_text()) == document
    assert node.warnings == []


@pytest.mark.parametrize(
    "damaged",
    [
        "",
        VERSION_1[:70],
        "[]",
        "\0" * 100,
        "[" * 100_000,
        VERSION_1.replace('"ns",', '"ns", "new": ' + "[" * 40 + "]" * 40 + ","),
        " " * (5 * 2**20),
        VERSION_1.replace('"version": 1', '"version": 2'),
        VERSION_1.replace("false", '"no"'),
        VERSION_1.replace('"uid": "a"', '"uid": "../a"'),
    ],
    ids=["empty", "cut", "list", "zeros", "nested", "deep", "huge", "newer", "mistyped", "path"],
)
def test_an_unreadable_checkpoint_is_rebuilt_from_the_cdi_files(node, damaged):
    node.store.prepare([claim("a", 0, 1), claim("monitor", 2, admin=True)])
    node.checkpoint.write_text(damaged)
    assert list(node.store.prepare([claim("b", 1), claim("c", 2)])) == [(DRIVER, "b")]
    assert node.occupied() == {"a": {"gpu-0", "gpu-1"}, "monitor": set(), "c": {"gpu-2"}}
    assert [path.read_text() for path in node.checkpoint.parent.glob("*.unreadable-*")] == [damaged]
    assert node.warnings == ["CheckpointRebuilt"]


def test_with_the_cdi_files_gone_too_the_kubelets_list_is_enough(node):
    node.store.prepare([claim("a", 0)])
    node.kubelet_claims = [claim("a", 0)[0]]
    node.checkpoint.unlink()
    shutil.rmtree(node.cdi)
    assert list(node.store.prepare([claim("b", 0)])) == [(DRIVER, "b")]


def test_restoring_changes_only_our_own_specs(node):
    prepared, spec = claim("a", 0)
    node.store.prepare([(prepared, spec)])
    next(node.cdi.iterdir()).rename(node.cdi / f"gpuyard.{DRIVER}-claim_orphan.json")
    (node.cdi / "k8s.gpu.nvidia.com-claim_theirs.json").write_text("{}")
    node.store.restore([(prepared, spec), claim("unprepared-meanwhile", 1)], {})
    assert node.specs() == {"a": json.loads(spec), "theirs": {}}


def test_a_spec_that_cannot_be_remade_stays_unless_its_node_is_now_another_gpus(node):
    prepared, spec = claim("a", 0)
    node.store.prepare([(prepared, spec)])
    node.store.restore([(prepared, None)], {"/dev/nvidia1": "gpu-1"})
    assert node.specs().keys() == {"a"}
    node.store.restore([(prepared, None)], {"/dev/nvidia0": "gpu-1"})
    assert node.specs() == {}
    assert node.occupied() == {"a": {"gpu-0"}}


def test_the_checkpoint_is_written_where_files_cannot_be_exchanged(node, monkeypatch):
    monkeypatch.setattr(atomic, "_renameat2", None)
    node.store.prepare([claim("a", 0)])
    node.store.prepare([claim("b", 1)])
    assert node.occupied().keys() == {"a", "b"}


@pytest.mark.parametrize("step", ["prepare", "unprepare"])
def test_no_line_exists_at_which_a_kill_leaves_a_spec_without_its_claim(tmp_path, step):
    for lines in count():
        node = Node(tmp_path / str(lines))
        node.store.prepare([claim("bystander", 1), *([claim("a", 0)] if step == "unprepare" else [])])
        argument = [claim("a", 0)] if step == "prepare" else {(DRIVER, "a")}
        if not killed_during(lambda: getattr(node.store, step)(argument), lines):  # noqa: B023
            break
        assert {"bystander"} <= node.specs().keys() <= node.occupied().keys()
        node.store.unprepare({(DRIVER, "a")})
        assert len(list(node.cdi.iterdir())) == 1
        assert node.occupied().keys() == {"bystander"}
        assert node.warnings == []
    assert lines > 50


class Crashes(RuleBasedStateMachine):
    """Claims that want the same GPUs come and go, and any call may die at any line."""

    WANTS = (("a", 0), ("b", 0), ("c", 1), ("d", 0, 1), ("e", 2), ("f", 1, 2))
    LINES_BEFORE_CRASH = st.none() | st.integers(0, 300)

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.node = Node(self.folder)
        self.running = {}
        self.unsettled = set()

    @rule(
        batch=st.lists(st.sampled_from(WANTS), min_size=1, max_size=3, unique=True), lines=LINES_BEFORE_CRASH
    )
    def prepare(self, batch, lines):
        claims = [claim(*wants) for wants in batch]
        self.unsettled |= {prepared.uid for prepared, _ in claims}
        if lines is not None:
            killed_during(lambda: self.node.store.prepare(claims), lines)
        else:
            refused = self.node.store.prepare(claims)
            self.running |= {
                prepared.uid: prepared.occupied for prepared, _ in claims if prepared.key not in refused
            }

    @rule(wants=st.sampled_from(WANTS), lines=LINES_BEFORE_CRASH)
    def unprepare(self, wants, lines):
        uid = wants[0]
        self.running.pop(uid, None)
        if lines is not None:
            killed_during(lambda: self.node.store.unprepare({(DRIVER, uid)}), lines)
        else:
            self.node.store.unprepare({(DRIVER, uid)})
            self.unsettled.discard(uid)

    @invariant()
    def no_gpu_is_given_twice(self):
        granted = [
            device["name"].partition("_")[2] for s in self.node.specs().values() for device in s["devices"]
        ]
        assert len(granted) == len(set(granted))
        assert self.running.keys() <= self.node.specs().keys()
        assert self.running.items() <= self.node.occupied().items()

    @invariant()
    def nothing_leaks(self):
        named = {path.name.partition("_")[2].partition(".")[0] for path in self.node.cdi.glob("*")}
        assert named | self.node.occupied().keys() <= self.unsettled
        assert not self.node.warnings

    def teardown(self):
        shutil.rmtree(self.folder)


TestCrashes = Crashes.TestCase
TestCrashes.settings = settings(max_examples=25, stateful_step_count=25)
