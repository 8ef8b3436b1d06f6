"""The one rule for which pods are evicted, and how the steps of a maintenance apply it."""

import asyncio
from types import SimpleNamespace

import pytest

from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.cli.kubectl.shared.drain_blockers import describe_blockers
from gpuyard.controller.disruption.drainer import Drainer
from gpuyard.controller.disruption.gpu_pods import GpuConsumer, Occupancy
from gpuyard.controller.maintenance.rollout import (
    DrainOptions,
    MaintenancePostponed,
    NodeTask,
    Rollout,
    RolloutStrategy,
)
from gpuyard.controller.maintenance.steps import NodeSteps
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.kube.pods import eviction_blocker, missing_eviction_settings, namespaced_name

ON_DISK, IN_MEMORY = {"emptyDir": {"sizeLimit": "1Gi"}}, {"emptyDir": {"medium": "Memory"}}
OWNED = {"ownerReferences": [{"kind": "ReplicaSet", "controller": True}]}


def pod(name, *volumes, **metadata):
    metadata = {"namespace": "default", "name": name, "uid": name} | metadata
    return {"metadata": metadata, "spec": {"volumes": list(volumes)}}


@pytest.mark.parametrize(
    ("body", "needs"),
    [
        (pod("a", **OWNED), []),
        (pod("a", IN_MEMORY, {"emptyDir": {"medium": "HugePages-2Mi"}}, {"secret": {}}, **OWNED), []),
        (pod("a", IN_MEMORY, ON_DISK, **OWNED), ["deleteEmptyDir"]),
        (pod("a", {"emptyDir": {"medium": ""}}, **OWNED), ["deleteEmptyDir"]),
        (pod("a", ownerReferences=[{"kind": "ConfigMap"}]), ["force"]),
        (pod("a", {"emptyDir": {}}), ["force", "deleteEmptyDir"]),
    ],
)
def test_a_pod_blocks_until_each_setting_that_it_needs_is_on(body, needs):
    assert missing_eviction_settings(body, force=False, delete_empty_dir=False) == needs
    for force in (False, True):
        for delete in (False, True):
            allowed = (force or "force" not in needs) and (delete or "deleteEmptyDir" not in needs)
            assert (eviction_blocker(body, force=force, delete_empty_dir=delete) is None) is allowed


def test_no_setting_allows_a_static_pod():
    static = pod("a", annotations={"kubernetes.io/config.mirror": "1"})
    assert "static pod" in eviction_blocker(static, force=True, delete_empty_dir=True)


def test_the_plugin_names_each_flag_with_its_pods():
    assert describe_blockers({"a/ending": []}) is None
    assert describe_blockers({"a/both": ["force", "deleteEmptyDir"], "a/bare": ["force"]}) == (
        "cannot evict pods that no controller would replace (give --force to allow it): a/bare, a/both; "
        "cannot evict pods that would lose an emptyDir on disk (give --delete-emptydir-data to allow it): "
        "a/both"
    )


class Node:
    """A node whose GPU has these pods. It stands in for the API server, the finder and the Events."""

    def __init__(self, *pods):
        self.pods, self.evicted, self.warnings = pods, [], []
        self.steps = NodeSteps(self, self, Drainer(self, self), None, None, {})
        self.steps.view = SimpleNamespace(slots={}, installation=SimpleNamespace(namespace="gpuyard"))

    async def find(self, *_):
        return Occupancy([GpuConsumer(namespaced_name(body), frozenset(), body) for body in self.pods], None)

    async def items(self, _, query):
        return [body for body in self.pods if query["labelSelector"] in ("", body["metadata"]["name"])]

    async def create(self, _, body, dry_run):
        self.evicted.append(body["metadata"]["name"])

    def note(self, *_):
        pass

    def warn(self, reason, message, _):
        self.warnings.append((reason, message))

    def blocker(self, manner):
        return asyncio.run(self.steps.blocker("node", self._rollout(manner)))

    def work(self, step, manner):
        current = ActiveMaintenance(
            owner="a", revision="1", vendor="intel", step=step, started=0, since=0, slots=["s"]
        )
        return asyncio.run(self.steps.work("node", current, self._rollout(manner)))

    def _rollout(self, manner):
        return Rollout("a", "1", "intel", manner, {"node": NodeTask(["s"])}, None)


def test_one_blocking_pod_keeps_its_neighbours_from_being_evicted_for_nothing():
    node = Node(pod("served", IN_MEMORY, **OWNED), pod("notebook"))
    refusal = "no controller would replace it, and drain.force is off"
    manner = RolloutStrategy(gpu_drain=DrainOptions(section="drain"))
    assert node.blocker(manner) == f"default/notebook: {refusal}"
    with pytest.raises(MaintenancePostponed):
        node.work(MaintenanceStep.EVICTING, manner)
    assert node.evicted == []
    assert node.warnings == [
        ("GPUEvictionBlocked", f"default/notebook is not evicted (maintenance): {refusal}")
    ]

    allowing = RolloutStrategy(gpu_drain=DrainOptions(force=True))
    assert node.blocker(allowing) is None
    node.work(MaintenanceStep.EVICTING, allowing)
    assert node.evicted == ["served", "notebook"]


@pytest.mark.parametrize(
    "manner",
    [
        RolloutStrategy(job_selector="notebook"),
        RolloutStrategy(node_drain=DrainOptions(force=True)),
        RolloutStrategy(gpu_drain=DrainOptions(evicts=False)),
        RolloutStrategy(gpu_drain=DrainOptions(skipped_namespaces=["default"])),
    ],
)
def test_work_that_was_told_to_wait_for_a_pod_starts_and_waits(manner):
    node = Node(pod("notebook"))
    assert node.blocker(manner) is None
    assert node.work(MaintenanceStep.EVICTING, manner).startswith("default/notebook: ")
    assert node.evicted == []


def test_a_drivers_drain_evicts_by_its_own_settings():
    node = Node(pod("notebook"), pod("cache", ON_DISK, **OWNED))
    manner = RolloutStrategy(
        gpu_drain=DrainOptions(delete_empty_dir=True), node_drain=DrainOptions(force=True)
    )
    assert "default/cache: it would lose an emptyDir on disk" in node.work(MaintenanceStep.DRAINING, manner)
    assert node.evicted == ["notebook"]


def test_neither_the_validator_nor_a_pod_that_is_ending_blocks():
    validator = pod("validate", namespace="gpuyard", labels={"gpuyard.dev/part": "validation"})
    assert Node(validator, pod("ending", deletionTimestamp="now")).blocker(RolloutStrategy()) is None


def test_work_that_needs_idle_gpus_does_not_start_under_any_pod():
    assert (
        Node(pod("served", **OWNED)).blocker(RolloutStrategy(needs_idle=True)).startswith("default/served: ")
    )
