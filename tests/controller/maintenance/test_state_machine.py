"""The maintenance state machine against a model of the API server, with kills and errors at every call."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpudriver.crd import UpgradePolicy
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, MaintenanceStep
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.disruption.budget import DisruptionBudget
from gpuyard.controller.disruption.drainer import DrainOptions
from gpuyard.controller.gpudriver.rollout import upgrade_strategy
from gpuyard.controller.maintenance.rollout import (
    MaintenanceFailed,
    MaintenancePostponed,
    NodeTask,
    Rollout,
    RolloutStrategy,
)
from gpuyard.controller.maintenance.snapshot import EMPTY_STATE
from gpuyard.controller.maintenance.state_machine import MaintenanceStateMachine
from gpuyard.kube.errors import ApiError
from tests.controller.maintenance.fake_cluster import merge_patch

NODES = "/api/v1/nodes/"
CORDONED_BY_HAND = {"unschedulable": True, "taints": [{"key": "theirs", "effect": "NoSchedule"}]}
STRATEGIES = {
    "driver/a": RolloutStrategy(canaries=2, max_parallel=3, keeps_failed=True, action_timeout=20),
    "firmware/b": RolloutStrategy(canaries=1, taint="flashing", gpu_drain=DrainOptions(30)),
    "recovery/c": RolloutStrategy(gpu_drain=DrainOptions(5), node_drain=DrainOptions(5)),
}


class Killed(Exception):
    """Nothing that the process does from here on has any effect."""


class World:
    """The API server, the nodes' side of each step, and the controller's process."""

    def __init__(self, seed, nodes, limit, failure_rate=0.0):
        self.random = random.Random(seed)
        self.limit = limit
        self.failure_rate = failure_rate
        self.names = [f"node-{number:03}" for number in range(nodes)]
        self.cordoned_by_hand = set(self.random.sample(self.names, nodes // 10))
        self.objects = {
            NODES + name: {
                "metadata": {"name": name, "resourceVersion": "0"},
                "spec": CORDONED_BY_HAND if name in self.cordoned_by_hand else {},
                "status": {"conditions": [{"type": "Ready", "status": "True"}]},
            }
            for name in self.names
        }
        self.cached = {name: NodeView.from_object(self.objects[NODES + name]) for name in self.names}
        self.now = 0.0
        self.failures = Counter()
        """By the step that was running, and by whether the process was killed."""
        self.running_step = None
        self.acted = set()
        self.step_blocker = lambda *_: None
        self.start_blockers = {}
        self.restart()

    def restart(self):
        self.is_dead = False
        self.budget = DisruptionBudget(self, "gpuyard")
        events = SimpleNamespace(normal=lambda *_: None, warning=lambda *_: None)
        self.machine = MaintenanceStateMachine(self, self.budget, events, self.update_cache, self.clock)

    def update_cache(self, node):
        self.cached[node["metadata"]["name"]] = NodeView.from_object(node)

    def clock(self):
        self.now += 0.001
        return self.now

    def run(self, strategies, reconciles=1, revision="1"):
        """Return the result of the last reconcile."""

        async def run_all():
            return [await self.reconcile(strategies, revision) for _ in range(reconciles)][-1]

        return asyncio.run(run_all())

    async def reconcile(self, strategies, revision):
        self.now += 1
        for name in self.names:  # The watch lags.
            if self.random.random() < 0.5:
                self.update_cache(self.objects[NODES + name])
        try:
            with suppress(GpuyardError):
                await self.machine.refresh(dict(self.cached))
                rollouts = [self.rollout(owner, revision, strategy) for owner, strategy in strategies.items()]
                return await self.machine.advance(rollouts, dict(self.cached), self.limit, self)
        except Killed:
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
            self.restart()

    def rollout(self, owner, revision, strategy):
        left = [
            name
            for name in self.names
            if not self.machine.states.get(name, EMPTY_STATE).outcome(owner, revision)
        ]
        return Rollout(
            owner, revision, "nvidia", strategy, dict.fromkeys(left, NodeTask(["slot"])), None, self.names
        )

    def annotation(self, name):
        return self.objects[NODES + name]["metadata"].get("annotations", {}).get(MAINTENANCE_ANNOTATION, "{}")

    def state(self, name):
        return json.loads(self.annotation(name))

    def active(self):
        return {name: self.state(name)["current"] for name in self.names if "current" in self.state(name)}

    def assert_nothing_is_left(self):
        for name in self.names:
            node = self.objects[NODES + name]
            assert node["spec"] == (CORDONED_BY_HAND if name in self.cordoned_by_hand else {})
            assert not node["metadata"].get("labels")
        assert not self.budget.disrupted

    # The API server

    async def maybe_fail(self):
        await asyncio.sleep(0)
        if self.is_dead:
            raise Killed
        draw = self.random.random()
        if draw < self.failure_rate:
            self.is_dead = draw < self.failure_rate / 3
            self.failures[self.running_step, self.is_dead] += 1
            raise Killed if self.is_dead else ApiError(503, "overloaded")

    async def get_or_none(self, path):
        await self.maybe_fail()
        return self.objects.get(path)

    async def patch(self, path, change):
        return await self.replace(path, merge_patch(self.objects[path], change))

    async def create(self, path, body):
        return await self.replace(f"{path}/{body['metadata']['name']}", body)

    async def replace(self, path, body):
        await self.maybe_fail()
        version = self.objects.get(path, {"metadata": {}})["metadata"].get("resourceVersion")
        if body["metadata"].get("resourceVersion") != version:
            raise ApiError(409, "it has changed")
        stored = merge_patch(body, {"metadata": {"resourceVersion": f"{int(version or 0) + 1}"}})
        self.objects[path] = stored
        assert sum('"current"' in self.annotation(name) for name in self.names) <= self.limit
        await self.maybe_fail()  # The write was stored, and its answer is lost.
        return stored

    # The steps

    async def run_step(self, node, active, rollout):
        self.running_step = active.step
        await self.maybe_fail()
        assert self.objects[NODES + node]["spec"].get("unschedulable", False) is rollout.strategy.cordons
        if node in self.start_blockers:
            raise MaintenancePostponed
        if active.step is MaintenanceStep.ACTING:
            self.acted.add((node, active.owner))
        return self.step_blocker(node, active)

    async def start_blocker(self, node, rollout):
        return self.start_blockers.get(node)

    async def unfinished_job(self, node):
        return None

    def expected_gpus(self, node, vendor):
        return ["slot"]

    def passed_validation(self, node, vendor):
        return True


@pytest.mark.parametrize("seed", [1, 2])
def test_no_kill_or_error_exceeds_the_budget_or_leaves_a_mark(seed):
    world = World(seed, 100, limit=6, failure_rate=0.02)

    def step_blocker(_, active):
        draw = world.random.random()
        if draw < 0.01:
            raise MaintenanceFailed("it broke")
        is_slow = active.owner == "recovery/c" and active.step is MaintenanceStep.EVICTING
        return "not yet" if draw < (0.9 if is_slow else 0.1) else None

    world.step_blocker = step_blocker
    world.run(STRATEGIES, 30, revision="abandoned")
    for _ in range(100):
        world.run(STRATEGIES, 20)
        if all(len(world.state(name).get("done", ())) == 3 for name in world.names) and not world.active():
            break
    world.failure_rate = 0
    world.run(STRATEGIES, 2)
    outcomes = {
        (name, owner): outcome for name in world.names for owner, outcome in world.state(name)["done"].items()
    }
    assert [outcome["revision"] for outcome in outcomes.values()] == ["1"] * 300
    assert {key for key, outcome in outcomes.items() if "failure" not in outcome} <= world.acted
    assert set(world.failures) >= {(step, killed) for step in MaintenanceStep for killed in (True, False)}
    world.assert_nothing_is_left()


@pytest.mark.parametrize("step", [step for step in MaintenanceStep if step is not MaintenanceStep.DRAINING])
def test_work_that_is_called_off_returns_its_nodes_from_any_step(step):
    world = World(0, 20, limit=20)
    world.step_blocker = lambda _, active: "stuck" if active.step is step else None
    world.run({"firmware/b": RolloutStrategy(taint="flashing")})
    assert [active["step"] for active in world.active().values()] == [step] * 20
    world.restart()
    world.run({})
    world.assert_nothing_is_left()


def test_a_failed_canary_stops_the_rest_until_the_spec_changes():
    world = World(0, 10, limit=5)
    strategies = {"driver/a": STRATEGIES["driver/a"]}
    world.step_blocker = lambda _, active: (
        "it crashes" if active.revision == "1" and active.step == "Acting" else None
    )
    assert set(world.run(strategies).waiting.values()) == {"the canaries come first: node-000, node-001"}
    assert set(world.run(strategies, 25).waiting.values()) == {"the canary node-000 has failed"}
    assert [active["blocker"] for active in world.active().values()] == [
        "after 20 s of Acting: it crashes"
    ] * 2
    assert world.run(strategies, 3, revision="2").waiting == {}
    world.assert_nothing_is_left()


def test_a_node_that_becomes_blocked_makes_room_for_the_others():
    world = World(0, 3, limit=1)
    strategies = {"firmware/b": RolloutStrategy()}
    world.step_blocker = lambda name, _: "its pods are terminating" if name == "node-000" else None
    world.run(strategies)
    assert list(world.active()) == ["node-000"]
    world.start_blockers = {"node-000": "default/notebook"}
    result = world.run(strategies, 6)
    assert result.waiting == result.blocked == {("firmware/b", "node-000"): "default/notebook"}
    assert {name for name, _ in world.acted} == {"node-001", "node-002"}
    world.assert_nothing_is_left()


def test_work_with_no_cordon_stops_at_a_failed_node_until_that_recovers():
    world = World(0, 3, limit=2)
    world.step_blocker = lambda *_: "it hangs"
    strategy = RolloutStrategy(
        steps=[MaintenanceStep.ACTING],
        cordons=False,
        action_timeout=2,
        keeps_failed=True,
        stops_at_failure=True,
    )
    world.run({"a": strategy}, 4)
    world.limit = 3
    assert world.run({"a": strategy}).waiting == {("a", "node-002"): "node-000 has failed"}
    assert not world.objects[f"{NODES}node-000"]["metadata"]["labels"]
    world.step_blocker = lambda _, active: (
        None if active.step is MaintenanceStep.ACTING else "it is not its step"
    )
    assert world.run({"a": strategy}, 3).waiting == {}
    world.assert_nothing_is_left()


def test_an_annotation_from_a_later_release_is_left_alone():
    world = World(0, 1, limit=1)
    world.objects[f"{NODES}node-000"]["metadata"]["annotations"] = {MAINTENANCE_ANNOTATION: '{"version": 2}'}
    (reason,) = world.run({"a": RolloutStrategy()}, 8).waiting.values()
    assert "not a record of version 1" in reason
    assert world.state("node-000") == {"version": 2}


def stuck_upgrade(stuck_steps, nodes=1, **upgrade_policy):
    """Run a GPUDriver's upgrade for ten seconds, and return the maintenance of each node that is in one."""
    world = World(0, nodes, limit=nodes)
    world.step_blocker = lambda _, active: "a pod" if active.step in stuck_steps else None
    world.run({"driver/a": upgrade_strategy(UpgradePolicy.model_validate(upgrade_policy), nodes)}, 10)
    return list(world.active().values())


@pytest.mark.parametrize(("seconds", "step"), [(2, "Evicting"), (0, "WaitingForJobs")])
def test_wait_for_completion_goes_on_after_its_timeout(seconds, step):
    (active,) = stuck_upgrade(["WaitingForJobs", "Evicting"], waitForCompletion={"timeoutSeconds": seconds})
    assert active["step"] == step
    assert not active["failed"]


@pytest.mark.parametrize(
    ("drain", "step", "blocker"),
    [
        ({}, "Evicting", "after 2 s of Evicting: a pod"),
        ({"enable": True}, "Draining", "a pod"),
        ({"enable": True, "timeoutSeconds": 3}, "Draining", "after 3 s of Draining: a pod"),
    ],
)
def test_an_eviction_that_times_out_leads_to_a_drain_only_if_that_is_enabled(drain, step, blocker):
    (active,) = stuck_upgrade(["Evicting", "Draining"], podDeletion={"timeoutSeconds": 2}, drain=drain)
    assert active["step"] == step
    assert active["blocker"] == blocker


def test_a_node_whose_gpu_pods_end_in_time_is_not_drained():
    (active,) = stuck_upgrade(["Draining", "Acting"], drain={"enable": True})
    assert active["step"] == "Acting"


@pytest.mark.parametrize(("limit", "started"), [(2, 2), (0, 5)])
def test_max_parallel_upgrades_limits_the_nodes_in_progress(limit, started):
    active = stuck_upgrade(["Acting"], nodes=5, canaries=0, maxUnavailable="100%", maxParallelUpgrades=limit)
    assert len(active) == started
