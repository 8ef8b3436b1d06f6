"""Which pods the steps of a maintenance evict, wait for, or refuse to start under."""

import asyncio

import pytest

from gpuyard.api.gpudriver.crd import UpgradePolicy
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.disruption.drainer import DrainOptions
from gpuyard.controller.gpudriver.rollout import upgrade_strategy
from gpuyard.controller.maintenance.blocked_nodes import BlockedNodeCache
from gpuyard.controller.maintenance.rollout import MaintenancePostponed, NodeTask, Rollout, RolloutStrategy
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.maintenance.steps import NodeSteps
from gpuyard.domain.node_annotations import ActiveMaintenance
from tests.controller.disruption.test_drainer import IN_MEMORY, ON_DISK
from tests.controller.maintenance.fake_cluster import OWNED, FakeContext, pod

NEEDS_FORCE = "no controller would replace it, and drain.force is off"


class Node:
    """A node whose GPU is used by `gpu_pods`."""

    def __init__(self, *gpu_pods, others=()):
        self.context = FakeContext()
        self.context.add_gpu_pods(*gpu_pods)
        self.context.api.pods += others
        self.evicted = self.context.api.evicted
        self._steps = NodeSteps(self.context, FleetSnapshot.from_cache(self.context), BlockedNodeCache())

    def start_blocker(self, strategy):
        return asyncio.run(self._steps.start_blocker("node", self._rollout(strategy)))

    def run(self, step, strategy, *, failed=False):
        active = ActiveMaintenance(
            owner="a", revision="1", vendor="intel", step=step, started=0, since=0, slots=["s"], failed=failed
        )
        return asyncio.run(self._steps.run_step("node", active, self._rollout(strategy)))

    def _rollout(self, strategy):
        return Rollout("a", "1", "intel", strategy, {"node": NodeTask(["s"])}, None)


def driver_strategy(**upgrade_policy):
    return upgrade_strategy(UpgradePolicy.model_validate(upgrade_policy), 1)


@pytest.fixture
def with_bare_pod():
    return Node(pod("served", IN_MEMORY, **OWNED), pod("notebook"))


def test_one_blocking_pod_keeps_its_neighbours_from_being_evicted_for_nothing(with_bare_pod):
    strategy = RolloutStrategy(gpu_drain=DrainOptions(section="drain"))
    assert with_bare_pod.start_blocker(strategy) == f"default/notebook: {NEEDS_FORCE}"
    with pytest.raises(MaintenancePostponed):
        with_bare_pod.run(MaintenanceStep.EVICTING, strategy)
    assert with_bare_pod.evicted == []
    assert with_bare_pod.context.warnings == [
        ("GPUEvictionBlocked", f"default/notebook is not evicted (maintenance): {NEEDS_FORCE}")
    ]


def test_a_setting_that_allows_the_eviction_counts_at_once(with_bare_pod):
    assert with_bare_pod.start_blocker(RolloutStrategy())
    allowing = RolloutStrategy(gpu_drain=DrainOptions(force=True))
    assert with_bare_pod.start_blocker(allowing) is None
    with_bare_pod.run(MaintenanceStep.EVICTING, allowing)
    assert with_bare_pod.evicted == ["served", "notebook"]


@pytest.mark.parametrize(
    "strategy",
    [
        driver_strategy(waitForCompletion={"podSelector": "app=notebook"}),
        driver_strategy(drain={"enable": True, "force": True}),
        RolloutStrategy(gpu_drain=DrainOptions(evicts=False)),
        RolloutStrategy(gpu_drain=DrainOptions(skipped_namespaces=["default"])),
    ],
)
def test_work_that_was_told_to_wait_for_a_pod_starts_without_evicting_it(strategy):
    node = Node(pod("notebook", labels={"app": "notebook"}))
    assert node.start_blocker(strategy) is None
    assert node.run(MaintenanceStep.EVICTING, strategy).startswith("default/notebook: ")
    assert node.evicted == []


@pytest.mark.parametrize(
    ("selector", "blocker"), [("app=train", "waiting for default/train"), ("app=x", None), ("", None)]
)
def test_wait_for_completion_waits_for_only_the_pods_that_it_selects(selector, blocker):
    node = Node(pod("served", **OWNED), others=[pod("train", labels={"app": "train"})])
    strategy = driver_strategy(waitForCompletion={"podSelector": selector})
    assert node.run(MaintenanceStep.WAITING_FOR_JOBS, strategy) == blocker
    assert node.evicted == []


def test_a_drivers_drain_evicts_by_its_own_settings():
    node = Node(pod("notebook"), pod("cache", ON_DISK, **OWNED))
    strategy = driver_strategy(podDeletion={"deleteEmptyDir": True}, drain={"enable": True, "force": True})
    assert "default/cache: it would lose an emptyDir on disk" in node.run(MaintenanceStep.DRAINING, strategy)
    assert node.evicted == ["notebook"]


def test_only_the_step_draining_evicts_the_pods_that_use_no_gpu():
    node = Node(pod("train", **OWNED), others=[pod("web", **OWNED)])
    strategy = driver_strategy(drain={"enable": True})
    node.run(MaintenanceStep.EVICTING, strategy)
    assert node.evicted == ["train"]
    node.run(MaintenanceStep.DRAINING, strategy)
    assert node.evicted == ["train", "train", "web"]


@pytest.mark.parametrize(
    "metadata",
    [
        {"ownerReferences": [{"kind": "DaemonSet", "controller": True}]},
        {"ownerReferences": [{"kind": "Node", "controller": True}]},
        {"namespace": "gpuyard"},
        {"labels": {"nvidia.com/gpu-driver-upgrade-drain.skip": "true"}},
    ],
)
def test_a_drain_of_the_node_neither_evicts_nor_waits_for_an_exempt_pod(metadata):
    node = Node(others=[pod("exempt", **metadata)])
    assert node.run(MaintenanceStep.DRAINING, driver_strategy(drain={"enable": True, "force": True})) is None
    assert node.evicted == []


def test_a_drains_pod_selector_limits_only_the_pods_that_use_no_gpu():
    others = [pod("web", labels={"tier": "web"}, **OWNED), pod("database", **OWNED)]
    node = Node(pod("train", **OWNED), others=others)
    node.run(MaintenanceStep.DRAINING, driver_strategy(drain={"enable": True, "podSelector": "tier=web"}))
    assert node.evicted == ["train", "web"]


def test_a_drain_names_the_setting_that_another_pod_needs():
    node = Node(others=[pod("notebook")])
    blocker = node.run(MaintenanceStep.DRAINING, driver_strategy(drain={"enable": True}))
    assert blocker == "default/notebook: no controller would replace it, and upgradePolicy.drain.force is off"
    assert node.evicted == []


def test_a_drain_that_has_timed_out_evicts_nothing_more():
    node = Node(pod("train", **OWNED), others=[pod("web", **OWNED)])
    blocker = node.run(MaintenanceStep.DRAINING, driver_strategy(drain={"enable": True}), failed=True)
    assert blocker == "default/train: it is still there; default/web: it is still there"
    assert node.evicted == []


def test_neither_a_validation_pod_nor_a_terminating_pod_blocks():
    validation = pod("validate", namespace="gpuyard", labels={"gpuyard.dev/part": "validation"})
    assert Node(validation, pod("ending", deletionTimestamp="now")).start_blocker(RolloutStrategy()) is None


def test_work_that_needs_idle_gpus_does_not_start_under_any_pod():
    blocker = Node(pod("served", **OWNED)).start_blocker(RolloutStrategy(needs_idle=True))
    assert blocker.startswith("default/served: ")


def test_a_drain_of_the_whole_node_does_not_start_under_a_blocking_pod_that_has_no_gpu():
    node = Node(pod("served", **OWNED), others=[pod("notebook")])
    strategy = RolloutStrategy(gpu_drain=DrainOptions(section="drain"), drains_node=True)
    assert node.start_blocker(strategy) == f"default/notebook: {NEEDS_FORCE}"


def test_a_drain_of_the_whole_node_spares_our_own_pods_and_does_not_wait_for_a_stuck_one():
    stuck = pod("stuck", deletionTimestamp="2020-01-01T00:00:00Z")
    node = Node(stuck, others=[pod("web", **OWNED), pod("controller", namespace="gpuyard", **OWNED)])
    assert (
        node.run(MaintenanceStep.EVICTING, RolloutStrategy(drains_node=True)) == "default/web is terminating"
    )
    assert node.evicted == ["web"]
